# @package _global_
# The helicopter task, OpenNeuro ds003772. Give its folder as dataset.path.
defaults:
  - override /dataset: table

dataset:
  columns:
    x: current outcome
    noise: outcome noise
    response: current prediction
