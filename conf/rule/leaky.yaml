_target_: surprise_ppl.rules.Leaky
retention: 0.9
