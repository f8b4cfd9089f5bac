# Fine-tuning, DPO, GRPO and a GGUF file, on the demo's data and sized for a laptop's CPU.
stages:
  sft:
    mixture: sample
  dpo:
    objective: dpo
    mixture.sources.tickets:
      path: ${mixtune.sample:tickets.csv}
      transform: mixtune.sample.preferences.with_wrong_team
      system: &route "Route the ticket: answer billing, delivery or account."
      prompt: "{ticket}"
      chosen: "{team}"
      rejected: "{wrong_team}"
    inference.data: &test
      path: ${mixtune.sample:tickets_test.csv}
      system: *route
      prompt: "{ticket}"
      label: team
    train.epochs: 1
    train.lr: 3.0e-6  # replies of one word drift at a higher rate
  grpo:
    objective: grpo
    mixture.sources:
      tickets: {path: "${mixtune.sample:tickets.csv}", system: *route, prompt: "{ticket}", label: team}
      sums: {path: "${mixtune.sample:sums.jsonl}", prompt: "{question}", label: answer, reward: {last_number: true}}
    inference.data: *test
    objective.max_new_tokens: 24
    train.steps: 20
  ship:
    task: export
    export.format: gguf
    export.dtype: q8_0
