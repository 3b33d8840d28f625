model: surprise_ppl.learners:VolatileKalman
rate: 0.1
volatility: 0.1
noise: 1.0
binary: false
