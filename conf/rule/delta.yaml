_target_: surprise_ppl.rules.Delta
rate: 0.3
