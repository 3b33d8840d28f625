# Every rule on the Gaussian and categorical tasks of Liakoni et al. (2021), cell by cell.
_target_: surprise_ppl.experiments.jobs.volatile.run
standalone: true
hazards: [0.1, 0.05, 0.01, 0.005, 0.001, 0.0001]
noises: [0.1, 0.5, 1.0, 2.0, 5.0]
concentrations: [0.01, 0.1, 0.14, 0.25, 1.0, 2.0, 5.0]
components: [1, 5, 20, 40]  # of ChangePoint; the largest stands for exact Bayes
trials: 100000              # and ten times as many at hazards under 0.002
seeds: 10
tuning_seeds: 2             # others than those that are scored
tuning_rounds: 3
