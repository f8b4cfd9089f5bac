# @package _global_
# GRPO on two of the demo's sources, sized for a laptop's CPU. docs/rewards.md has its result.
defaults:
  - override /objective: grpo
  - override /mixture: none

mixture:
  sources:
    tickets:
      path: ${mixtune.sample:tickets.csv}
      prompt: "Ticket: {ticket}\nIs this about billing, delivery or account? Answer in one word."
      label: team
      weight: 1
    sums:
      path: ${mixtune.sample:sums.jsonl}
      prompt: "{question} Answer in one short sentence."
      label: answer
      weight: 1
objective:
  max_new_tokens: 24
train:
  steps: 40
