defaults:
  - override /observer@_global_.observer: transitions

_target_: surprise_ppl.tasks.roving
trials: 1000
slow: 0.1     # the probability that a train ends, in one regime
fast: 0.4     # and in the other
hazard: 0.01  # with which the regimes swap
classes: 2
seed: ${seed}  # a list gives a sequence for each
