# Every output for every trial.
_target_: surprise_ppl.experiments.jobs.observe.run
stream: false  # true writes them to disk as they come, for results too large for memory
