# @package _global_
task: plan  # show what a run would train on, without loading weights
