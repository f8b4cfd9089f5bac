# @package _global_
task: audit  # look for duplicates, leaks and bad records
