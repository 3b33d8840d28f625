defaults:
  - override /observer@_global_.observer: bernoulli

_target_: surprise_ppl.tasks.oddball
trials: 1000
probability: 0.2  # of a deviant
gap: 0            # the fewest standards before each
hazard: 0.0       # with which the two stimuli swap roles
seed: ${seed}  # a list gives a sequence for each
