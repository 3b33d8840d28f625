# The SMiLe poster's results on the maze, with a verdict on each claim.
_target_: surprise_ppl.experiments.jobs.maze.run
standalone: true
trials: 20000
seeds: 40         # scored, counted from `seed`
tuning_seeds: 8   # those that follow
hazard: 0.005
m: [0.1, 0.02]    # scored beside the tuned m. Figures of one seed show the first
ms: [0.0005, 0.001, 0.002, 0.005, 0.01, 0.05, 0.2, 0.5]  # tried in tuning, besides `m`
em:               # every combination is tried. Step t has the size 1 / (memory + growth × t)
  memory: [10, 30, 100, 300, 1000, 3000, 10000]
  growth: [0, 0.3, 1]
  switching: [0.001, 0.01, 0.1]  # the first guess at the hazard
  jitter: [0.003, 0.03, 0.3, 1]  # the sd of the first guess's log probabilities
  first: [0.5, 1]                # the probability of hidden state 0 at the start
