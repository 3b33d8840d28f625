_target_: surprise_ppl.tasks.volatile_gaussian
trials: 1000
hazard: 0.01
noise: 1.0
seed: ${seed}  # a list gives a sequence for each
