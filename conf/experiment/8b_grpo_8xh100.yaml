# @package _global_
# GRPO on an 8B model and eight GPUs of 80 GB, each with its own vLLM. docs/rewards.md has its estimate.
defaults:
  - override /objective: grpo
  - override /mixture: none
  - override /adapter: lora
  - override /backend: ddp

model:
  name: Qwen/Qwen3-8B
objective:
  engine: vllm
  vllm: {gpu_memory_utilization: 0.4}
  max_new_tokens: 4096
backend:
  processes: 8
train:
  seq_len: 5120
  batch_size: 64
  lr: 4.0e-5
  activation_checkpointing: true
