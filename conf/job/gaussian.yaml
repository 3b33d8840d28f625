# The SMiLe poster's results on Gaussian beliefs, with a verdict on each claim.
_target_: surprise_ppl.experiments.jobs.gaussian.run
standalone: true
trials: 50000
seeds: 20         # scored, counted from `seed`
tuning_seeds: 8   # those that follow
noise: 4.0
hazard: 0.066
m: 0.1
hazards: [0.001, 0.01, 0.2, 0.5]  # besides `hazard`
ms: [0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.2, 0.5, 1, 2, 5, 10]  # besides `m`
rates: 100        # of the delta rule, evenly spaced up to 1
