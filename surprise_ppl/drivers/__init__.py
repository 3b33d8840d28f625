"""Running a learner over trials: `observe`, `summarise`, `trajectory` and `Stream`."""
