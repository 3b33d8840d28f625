defaults:
  - override /observer@_global_.observer: categorical

_target_: surprise_ppl.tasks.volatile_categorical
trials: 1000
hazard: 0.01
concentration: 1.0
classes: 5
seed: ${seed}  # a list gives a sequence for each
