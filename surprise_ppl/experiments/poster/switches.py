"""The maze's learners around the switches of environment. Lag 1 is the first step in the new one."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.errors import InputError
from surprise_ppl.experiments.poster.maze_runs import Mazes, observed
from surprise_ppl.rules import Rule
from surprise_ppl.tasks import between_rooms

BEFORE, AFTER = 100, 200  # steps in which there is no other switch
SNAPSHOT = 100  # the lag at which the poster shows its matrices
_LAGS = np.arange(1 - BEFORE, AFTER + 1)


def isolated(environment: np.ndarray) -> np.ndarray:
    """The first trials after those switches that have no other nearby."""
    starts = np.flatnonzero(np.diff(environment)) + 1
    stays = np.diff(starts, prepend=0, append=len(environment))
    return starts[(stays[:-1] >= BEFORE) & (stays[1:] >= AFTER)]


def around_switches(courses: xr.Dataset) -> xr.Dataset:
    """Each seed's means over its isolated switches. A seed that has none is left out."""
    means = []
    for seed in courses.seed.values:
        course = courses.sel(seed=seed).drop_vars("trial")
        if len(starts := isolated(course.environment.values)):
            near = course.isel(trial=xr.DataArray(starts[:, None] + _LAGS - 1, dims=("switch", "lag")))
            into_first = near.environment.isel(lag=-1) == 0
            near["error_to_new"] = near.error_to_first.where(into_first, near.error_to_second)
            near["error_to_old"] = near.error_to_second.where(into_first, near.error_to_first)
            kept = near.drop_vars(["error", "error_to_first", "error_to_second", "environment", "in_first"])
            means.append(kept.mean("switch", skipna=False).assign(switches=len(starts)))
    return xr.concat(means, "seed").assign_coords(lag=_LAGS)


def example_switches(mazes: Mazes, seeds: range) -> tuple[xr.Dataset, list[int]]:
    """The first seed's task that has an isolated switch into each environment, and the last of each."""
    for seed in seeds:
        task = mazes.of(range(seed, seed + 1))
        environment = task.environment.values[0]
        last = {environment[start]: int(start) for start in isolated(environment)}
        if len(last) == 2:
            return task, [last[0], last[1]]
    raise InputError(
        f"No seed has a switch into each environment with no other for {BEFORE} steps before and {AFTER} "
        "after. Raise job.trials, or bring job.hazard nearer to 0.005."
    )


def snapshots(task: xr.Dataset, starts: list[int], rules: Mapping[str, Rule]) -> xr.DataArray:
    """The true and the learnt matrices, `SNAPSHOT` steps after the switch into each environment."""
    trials = xr.DataArray(np.array(starts) + SNAPSHOT - 1, dims="layout")
    learnt = [observed(task, rule).p_mode for rule in rules.values()]
    matrices = [
        between_rooms(p.isel(seed=0, trial=trials)).drop_vars("from_room", errors="ignore")
        for p in (task.true_p, *learnt)
    ]
    joined = xr.concat(matrices, pd.Index(["truth", *rules], name="learner", dtype=object))
    return joined.rename(trial="after_trial").drop_attrs()
