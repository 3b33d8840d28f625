# Give its arguments as observer.NAME=VALUE, or as observer.params.NAME=VALUE.
model: ???  # FILE.py:NAME or MODULE:NAME
params: null
