model: surprise_ppl.observers:bernoulli
# A null argument comes from the data's column of that name, its default, or the data's scale.
concentration1: null
concentration0: null
