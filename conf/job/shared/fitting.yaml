# @package job
# What job=fit, job=compare and job=recover have in common. A prior is written as LogNormal(-1.5,1.5).
response:
  kind: estimate  # choice, linear or FILE.py:NAME; its arguments go beside it
pooling: hierarchical  # none or complete; or {parameter: pooling}
by: subject
effects: null     # {parameter: column or [columns]}, for groups and conditions
covariates: null  # the same for amounts
spreads: null  # {parameter: prior}
sampler:
  method: nuts  # or map
  draws: 1000   # in each chain
  warmup: 300
  chains: 4
  target_accept: 0.85
  max_tree_depth: 8
  tabulate: null
  checkpoint: null  # a folder in which chains are saved, and from which they resume
