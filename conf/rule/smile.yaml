_target_: surprise_ppl.rules.SMiLe
m: 0.1
