# @package _global_
# Ray's dolly-v2-7b example, for 16 GPUs of 16 GB. docs/scale.md compares its steps with the example's.
defaults:
  - override /mixture: shakespeare   # the spoken lines
  - override /model: dolly_v2_7b     # 6.9 billion parameters
  - override /backend: fsdp          # no one GPU holds it
  - override /launcher: ray          # one worker per GPU

backend:
  processes: 16                      # workers
train:
  seq_len: 256                       # tokens a row
  batch_size: 160                    # 10 rows a worker
  epochs: 1                          # as in the example
  lr: 2.0e-5                         # and its rate
  micro_batch_size: 10               # in one pass
  precision: fp16                    # a T4 has no bf16
  activation_checkpointing: true     # to save memory
  schedule: constant                 # the run is too short for a decay
  warmup: 0                          # or for a warm-up
inference:
  max_new_tokens: 20                 # about a line
  data:
    path: ${mixtune.sample:openings.txt}  # the first words of a few lines
    raw: true                        # continue them as text
