model: surprise_ppl.learners:PearceHall
rate: 0.5
associability_rate: 0.3
arms: 1  # with more, the data need a column `arm`
initial: 0.5
initial_associability: 1.0
