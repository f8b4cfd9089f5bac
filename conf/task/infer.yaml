# @package _global_
task: infer  # score a model on inference.data
