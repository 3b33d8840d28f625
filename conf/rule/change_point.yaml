_target_: surprise_ppl.rules.ChangePoint
hazard: 0.05
components: 5  # null is the exact filter
