# Every output for every trial.
_target_: surprise_ppl.experiments.jobs.observe.run
