model: surprise_ppl.observers:gaussian_unknown_variance
# A null argument comes from the data's column of that name, its default, or the data's scale.
prior_mean: null
prior_sd: null
prior_noise: null
noise_trials: null
