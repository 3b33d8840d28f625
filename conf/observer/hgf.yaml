model: surprise_ppl.learners:HGF
omega2: -3.0
omega3: -6.0
kappa: 1.0
noise: null  # null is for outcomes of 0 and 1
enhanced: true
