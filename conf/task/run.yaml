# @package _global_
task: run  # prepare, train, then infer
