# @package _global_
# The SMiLe poster's maze. Its settings are under `job`.
defaults:
  - override /job: maze
