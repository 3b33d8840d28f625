# @package _global_
# The 72-cell comparison of all rules.
defaults:
  - override /job: volatile
