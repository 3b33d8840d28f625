model: surprise_ppl.observers:logistic
# A null argument comes from the data's column of that name, or its default.
features: null
prior_sd: null
