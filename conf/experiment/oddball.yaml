# @package _global_
# The auditory oddball task, OpenNeuro ds003061. Give its folder as dataset.path.
defaults:
  - override /observer: transitions
  - override /dataset: table

dataset:
  columns:
    x: value
  where:
    trial_type: stimulus
  recode:
    x:  # spelt as in the files
      standard_with_reponse: standard
      oddball_with_reponse: oddball
      noise_with_reponse: noise
