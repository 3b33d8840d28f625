# How Hydra behaves. A run's saved config includes this too.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - override hydra/sweeper: fusing

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H%M%S_%f}
  sweep:
    dir: runs/sweep  # to which the command adds a hash of its arguments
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
        surprise-ppl -m rule=smile,delta rule.m=0.01,0.1,1 rule.rate=0.2,0.6 'seed=range(20)'
            a sweep with a report; the same command resumes it
        surprise-ppl job=diagnose observer=student_t dataset.trials=100
            the engine's belief checked against NUTS
        surprise-ppl job=fit experiment=helicopter dataset.path=ds003772 'rule.m=LogNormal(-1.5,1.5)'
            m for each subject, from the column `response`; see also job=compare and job=recover
        surprise-ppl observer=custom observer.model=models.py:helicopter observer.noise=10
            your own NumPyro function
        surprise-ppl rule=rules.py:Gated rule.threshold=2
            your own rule
        surprise-ppl job=video job.path=film.mp4
            surprise maps of a video, their time course and an overlay; without a path, a demonstration
        surprise-ppl job=gaze job.clips=videos 'job.gaze=gaze/*.csv' 'job.model=[itti_baldi,scene]'
            maps scored against where people looked
        surprise-ppl runs/mine/config.yaml
            an earlier run again

      Groups
      $APP_CONFIG_GROUPS
      Settings
        rule.NAME         m of smile and variational_smile, rate of delta, retention of leaky,
                          hazard of change_point and reduced_bayes
        observer.NAME     any argument of the observer; '{fixed:[1,2,3]}' holds a vector
        dataset.NAME      for a table: path, columns, groups, where, recode, categories,
                          sheet, header, footer, decimal, blank_rows, encoding
        engine.NAME       tolerance and boxes of grid; draws of particles
        outputs, reference, units, device, seed   as in sp.observe
        job.stream=true   write outputs to disk as they come; job=summarise keeps only means
        hydra/launcher    for -m: parallel, slurm, slurm_gpu
        hydra.run.dir     the run's folder; by default a new one under runs/

      --cfg job prints every setting without running.
      -m sweeps KEY=a,b,c, range(START,STOP,STEP), linspace(FIRST,LAST,COUNT) and geomspace(...).
      --hydra-help lists Hydra's other flags.
