_target_: surprise_ppl.rules.Bayes
