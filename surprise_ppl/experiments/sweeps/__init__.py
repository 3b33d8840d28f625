"""`surprise-ppl -m`: from swept settings to jobs, and from jobs to a folder that can be resumed."""
