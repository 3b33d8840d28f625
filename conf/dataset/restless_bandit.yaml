defaults:
  - override /observer@_global_.observer: restless_bandit

_target_: surprise_ppl.tasks.restless_bandit
trials: 300
arms: 4
step: 2.8
noise: 4.0
decay: 0.0164
start_mean: 50.0
start_sd: 15.0
seed: ${seed}  # a list gives a sequence for each
