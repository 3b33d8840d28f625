# Nassar's reduced Bayesian model.
_target_: surprise_ppl.rules.ReducedBayes
hazard: 0.05
