# @package _global_
task: train  # prepare and train
