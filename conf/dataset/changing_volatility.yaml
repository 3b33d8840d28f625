defaults:
  - override /observer@_global_.observer: volatility

_target_: surprise_ppl.tasks.changing_volatility
trials: 1000
omega2: -4.0  # the log variance of the tendency's steps, where the volatility is 0
omega3: -6.0  # the log variance of the volatility's steps
kappa: 1.0
noise: null   # null gives outcomes of 0 or 1
seed: ${seed}  # a list gives a sequence for each
