# @package _global_
# The SMiLe poster's Gaussian task. Its settings are under `job`.
defaults:
  - override /job: gaussian
