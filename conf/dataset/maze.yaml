defaults:
  - override /observer@_global_.observer: maze

_target_: surprise_ppl.tasks.maze
trials: 1000
hazard: 0.005
side: 4
seed: ${seed}  # a list gives a sequence for each
