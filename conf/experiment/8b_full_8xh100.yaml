# @package _global_
# Every weight of an 8B model, on eight GPUs of 80 GB. docs/scale.md has its estimate.
defaults:
  - override /backend: fsdp

model:
  name: Qwen/Qwen3-8B
backend:
  processes: 8
train:
  seq_len: 4096
  batch_size: 32
  lr: 1.0e-5
