# How Hydra behaves. A run's saved config includes this too.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H%M%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H%M%S_%f}
  output_subdir: null
  callbacks:
    folders:
      _target_: surprise_ppl.experiments.folders.FolderGuard
  help:
    template: |
      surprise-ppl: the surprise of each trial to an observer, and what the observer learns from it.

      Usage: surprise-ppl [CONFIG.yaml] [GROUP=OPTION ...] [KEY=VALUE ...] [-m] [--cfg job]

      Examples
        surprise-ppl
            SMiLe against fixed delta rules on the Gaussian task
        surprise-ppl dataset=table dataset.path=trials.csv dataset.columns.x=outcome
            your own table, glob or BIDS folder; omitted scales are estimated and printed
        surprise-ppl rule=smile 'rule.m=[0.03,0.1,0.3]' units=bits
            a list is swept
        surprise-ppl observer=custom observer.model=models.py:helicopter observer.noise=10
            your own NumPyro function
        surprise-ppl runs/mine/config.yaml
            an earlier run again

      Groups
      $APP_CONFIG_GROUPS
      Settings
        rule.m, rule.rate, rule.retention   of smile, delta and leaky
        observer.NAME     any argument of the observer; '{fixed:[1,2,3]}' holds a vector
        dataset.NAME      for a table: path, columns, groups, where, recode, categories,
                          sheet, header, footer, decimal, blank_rows
        outputs, reference, units, engine, seed   as in sp.observe
        hydra.run.dir     the run's folder; by default a new one under runs/

      --cfg job prints every setting without running. -m runs a job for each of KEY=a,b,c.
      --hydra-help lists Hydra's other flags.
