model: surprise_ppl.observers:poisson
# A null argument comes from the data's column of that name, its default, or the data's scale.
shape: null
rate: null
exposure: null
