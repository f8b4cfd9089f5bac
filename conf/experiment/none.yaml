# @package _global_
# No recipe. A recipe starts with the line above, so that it can set any key.
