# As slurm, with a GPU for each job. It needs the `cuda` extra too.
defaults:
  - slurm

gpus_per_node: 1
