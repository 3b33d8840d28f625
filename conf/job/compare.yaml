# Several models fitted to the column `response`, and ranked by cross-validation.
defaults:
  - fit
  - shared/priors
  - _self_

_target_: surprise_ppl.experiments.jobs.compare.run
# Each is a rule, or a mapping such as {rule: smile, name: mode, m: PRIOR, observer: {...}, response: {readout: mode}}.
models: [delta, smile, variational_smile, change_point]
leave_out: trial  # or a dimension, such as run
