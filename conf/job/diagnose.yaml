# The belief after one trial, drawn by NUTS, and the running engine checked against the draws.
_target_: surprise_ppl.experiments.jobs.diagnose.run
trial: -1       # its position; negative numbers count from the end
sequence: null  # {dimension: label}; null takes the first
draws: 1000     # in each chain
chains: 4
