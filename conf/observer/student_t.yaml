model: surprise_ppl.observers:student_t
# A null argument comes from the data's column of that name, its default, or the data's scale.
prior_mean: null
prior_sd: null
noise: null
degrees: null
