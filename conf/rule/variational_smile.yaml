_target_: surprise_ppl.rules.VariationalSMiLe
m: 0.1
