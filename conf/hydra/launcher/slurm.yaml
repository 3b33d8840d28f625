# A Slurm array with a task for each job. It needs the `slurm` extra.
defaults:
  - submitit_slurm

name: surprise-ppl
cpus_per_task: 4
mem_gb: 8
timeout_min: 120
max_num_timeout: 3  # a job that runs out of time is queued again, and keeps its finished parts
