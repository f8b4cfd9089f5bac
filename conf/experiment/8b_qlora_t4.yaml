# @package _global_
# An 8B model on one GPU of 16 GB. docs/scale.md has its estimate.
defaults:
  - override /adapter: lora
  - override /backend: single

model:
  name: Qwen/Qwen3-8B
  quantize: nf4                      # the layers take 3.6 GB
train:
  seq_len: 1024
  batch_size: 8
  lr: 2.0e-4
  activation_checkpointing: true
  checkpoint_every: 50               # such machines are often taken away
