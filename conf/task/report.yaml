# @package _global_
task: report  # compare finished runs
