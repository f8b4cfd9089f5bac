# @package _global_
# An 8B model on one GPU of 80 GB. docs/scale.md has its estimate.
defaults:
  - override /adapter: lora
  - override /backend: single

model:
  name: Qwen/Qwen3-8B
train:
  seq_len: 4096
  batch_size: 8
  lr: 2.0e-4
