defaults:
  - surprise_ppl_command
  - _self_
  - job: observe
  - observer: gaussian
  - dataset: gaussian_jumps
  - rule: smile
  - engine: auto
  - experiment: null

outputs: null    # a list of names; null gives those of sp.observe
reference: null  # flat or prior; null gives flat, except where a built-in observer needs prior
units: nats      # or bits
device: auto     # or cpu, gpu, tpu
seed: 0
save:
  trials: null   # trials.tsv; null writes it if a spreadsheet could open it
  figures: true
