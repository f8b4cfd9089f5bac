# @package _global_
task: export  # write a trained model for serving, and push it to the hub
