# @package _global_
task: prepare  # tokenize every source into the cache
