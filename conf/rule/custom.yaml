# Give its parameters as rule.NAME=VALUE.
_target_: ???  # FILE.py:NAME or MODULE:NAME
