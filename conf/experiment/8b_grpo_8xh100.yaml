# @package _global_
# GRPO on an 8B model and eight GPUs of 80 GB, each with its own vLLM. docs/rewards.md has its estimate.
defaults:
  - override /objective: grpo
  - override /adapter: lora
  - override /backend: ddp

model:
  name: Qwen/Qwen3-8B
  chat_template_args: {enable_thinking: false}
objective:
  engine: vllm
  vllm: {gpu_memory_utilization: 0.4}
  max_new_tokens: 1024
backend:
  processes: 8
train:
  batch_size: 64
  activation_checkpointing: true
