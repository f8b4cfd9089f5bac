"""Check mixtune against stock transformers on this machine's GPUs, and measure it. See docs/gpu.md."""
