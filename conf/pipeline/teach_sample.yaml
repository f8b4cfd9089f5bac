# A larger model answers the demo's sums, and a smaller one is trained on the answers that are right.
stages:
  write:
    task: infer
    inference.model: HuggingFaceTB/SmolLM2-360M-Instruct
    inference.data: &sums {path: "${mixtune.sample:sums.jsonl}", prompt: "{question}", label: answer}
    inference.scoring.last_number: true
    inference.samples: 2
    inference.temperature: 0.7
    inference.max_new_tokens: 96
  learn:
    mixture.sources.replies:
      path: ${stage:write}/predictions.jsonl
      filter.correct: true
    train.epochs: 2
    inference.data: *sums  # those that it trained on are scored apart
    inference.scoring.last_number: true
    inference.max_new_tokens: 96
