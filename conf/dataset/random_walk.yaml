defaults:
  - override /observer@_global_.observer: random_walk

_target_: surprise_ppl.tasks.random_walk
trials: 1000
step: 0.3
noise: 1.0
start_sd: 3.0
seed: ${seed}  # a list gives a sequence for each
