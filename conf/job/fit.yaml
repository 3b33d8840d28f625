# The parameters that have priors, fitted to the column `response`.
defaults:
  - shared/fitting
  - _self_

_target_: surprise_ppl.experiments.jobs.fit.run
holdout: null  # {column: value or [values]}
change: null   # the column that marks changes, for the check of learning rates
group: null    # the column whose levels split that check
