# @package _global_
task: cache  # show or clear the token cache
