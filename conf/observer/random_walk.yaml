model: surprise_ppl.observers:random_walk
# A null argument comes from the data's column of that name, its default, or the data's scale.
prior_mean: null
prior_sd: null
step: null
noise: null
elapsed: null
