_target_: surprise_ppl.tasks.gaussian_jumps
trials: 1000
hazard: 0.066
noise: 4.0
low: -20.0
high: 20.0
seed: ${seed}  # a list gives a sequence for each
