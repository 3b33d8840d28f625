model: surprise_ppl.observers:volatility
# A null argument comes from the data's column of that name, or its default. Without noise, outcomes are 0 or 1.
omega2: null
omega3: null
kappa: null
noise: null
