# Several jobs at once on this machine. It needs the `joblib` extra.
defaults:
  - joblib

n_jobs: 4      # each job has threads for every core, and a copy of JAX in memory
batch_size: 1
