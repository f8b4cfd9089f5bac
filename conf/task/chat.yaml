# @package _global_
task: chat  # talk to a model
