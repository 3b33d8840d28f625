# As observe, and the error against a task's truth beside that of fixed delta rules.
_target_: surprise_ppl.experiments.jobs.against_delta.run
rates: 100  # how many, evenly spaced up to 1
