# @package _global_
task: search  # find the best mixture from short proxy runs
