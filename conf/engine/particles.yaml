name: particles
draws: 16384  # for each trial
