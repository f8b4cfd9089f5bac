# @package _global_
task: search  # compare sampler=adaptive with the usual rules
