# @package _global_
task: benchmark  # score a model on benchmark.tasks, with lm-evaluation-harness
