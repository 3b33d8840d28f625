# Only each sequence's means over trials, in flat memory.
_target_: surprise_ppl.experiments.jobs.summarise.run
