# @package _global_
# What the command does with no arguments.
defaults:
  - override /job: against_delta

dataset:
  trials: 100000
