model: surprise_ppl.learners:RescorlaWagner
rate: 0.3
negative_rate: null  # null takes `rate`
decay: 0.0
arms: 1  # with more, the data need a column `arm`
initial: 0.5
