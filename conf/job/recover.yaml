# Responses simulated on the data's sequences, and fitted again.
defaults:
  - shared/fitting
  - shared/priors
  - _self_

_target_: surprise_ppl.experiments.jobs.recover.run
models: null       # as for job=compare; null takes the `rule`
truth: null        # {parameter: value or distribution}, or a fit's folder; null draws from the priors
subjects: null     # how many to simulate; null takes the data's
studies: 1         # how many times, for the power to find each effect
environment: null  # FILE.py:NAME, if responses decide what is observed
interval: 0.9
