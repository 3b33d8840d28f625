defaults:
  - override /observer@_global_.observer: hidden_markov

_target_: surprise_ppl.tasks.hidden_markov
trials: 1000
switch: 0.05    # the probability that the regime changes
confusion: 0.2  # the probability that an outcome names another
classes: 2
seed: ${seed}  # a list gives a sequence for each
