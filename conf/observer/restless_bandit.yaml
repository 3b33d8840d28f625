model: surprise_ppl.observers:restless_bandit
# A null argument comes from the data's column of that name, its default, or the data's scale.
arm: null
arms: null
prior_mean: null
prior_sd: null
step: null
noise: null
decay: null
