"""The maze's learners: tuned on some seeds, and followed step by step on others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl import observers
from surprise_ppl.drivers.observe import observe
from surprise_ppl.drivers.summarise import summarise
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.poster.online_em import Settings, online_em
from surprise_ppl.experiments.seeds import in_groups
from surprise_ppl.rules import Rule, SMiLe
from surprise_ppl.tasks import maze

ROOMS = 16
TARGET = 0.002  # the error that the poster names
SUSTAINED = 1000  # steps over which the error is averaged, so that a lucky dip does not count
_CELLS = ROOMS**2  # the error is a mean over the square matrix
_TRIALS_AT_ONCE = 80_000  # each has several matrices
_TUNING_STRIDE = 20  # steps between the errors by which EM is tuned


@dataclass(frozen=True)
class Mazes:
    trials: int
    hazard: float

    def of(self, seeds: range) -> xr.Dataset:
        return maze(self.trials, hazard=self.hazard, seed=seeds)

    def in_groups(self, seeds: range, activity: str) -> Iterator[xr.Dataset]:
        with terminal.working(activity) as progress:
            for group in in_groups(seeds, self.trials, _TRIALS_AT_ONCE):
                yield self.of(group)
                progress(group.stop - seeds.start, len(seeds))


def tune_smile(mazes: Mazes, seeds: range, ms: list[float]) -> pd.DataFrame:
    """The mean error under each m."""
    options: dict[str, Any] = {
        "params": {"rooms": ROOMS},
        "outputs": "shannon",
        "truth": {"p_mode": "true_p"},
    }
    tasks = mazes.in_groups(seeds, "Tuning SMiLe")
    errors = xr.concat(
        [summarise(observers.maze, task, rule=SMiLe(ms), **options).mse for task in tasks], "seed"
    )
    return pd.DataFrame({"m": ms, "error": errors.mean("seed").values / _CELLS})


def tune_em(mazes: Mazes, seeds: range, grid: Mapping[str, list[float]]) -> pd.DataFrame:
    """The mean error under each combination of settings, and the median of `steps_to_sustain`."""
    settings = pd.DataFrame(product(*(grid[name] for name in Settings._fields)), columns=Settings._fields)
    parts = []
    for task in mazes.in_groups(seeds, "Tuning EM"):
        error = online_em(task, settings, _TUNING_STRIDE).squared_error / _CELLS
        parts.append(xr.Dataset({"error": error.mean("trial"), "steps": steps_to_sustain(error)}))
    scores = xr.concat(parts, "seed")
    return settings.assign(error=scores.error.mean("seed"), steps=scores.steps.median("seed"))


def steps_to_reach(error: xr.DataArray) -> xr.DataArray:
    """Until the error is first under the target; infinite if it never is."""
    under = error < TARGET
    return (under.idxmax("trial") + 1.0).where(under.any("trial"), np.inf)


def steps_to_sustain(error: xr.DataArray) -> xr.DataArray:
    """The same for the mean error over the last `SUSTAINED` steps."""
    window = SUSTAINED // int(error.trial[1] - error.trial[0])
    total = error.cumsum("trial").assign_coords(trial=error.trial)
    means = (total - total.shift(trial=window, fill_value=0)) / window
    return steps_to_reach(means.where(error.trial + 1 >= SUSTAINED))


def observed(task: xr.Dataset, rule: Rule) -> xr.Dataset:
    outputs = ["p_mode", "confidence_corrected", "entropy", *["gamma"] * rule.has_gamma]
    result = observe(observers.maze, task[["x", "room"]], rule=rule, params={"rooms": ROOMS}, outputs=outputs)
    return result.reset_coords(drop=True).drop_attrs()


def follow(task: xr.Dataset, rules: Mapping[str, Rule], ems: pd.DataFrame) -> xr.Dataset:
    """Every learner's course. `ems` has a row of settings for each EM, which its index names."""
    first, second = task.layouts.transpose("layout", ...)
    courses = []
    for rule in rules.values():
        result = observed(task, rule)
        to_first, to_second, to_average = (
            _error(result.p_mode, matrix) for matrix in (first, second, (first + second) / 2)
        )
        errors = {
            "error": to_first.where(task.environment == 0, to_second),
            "error_to_first": to_first,
            "error_to_second": to_second,
            "error_to_average": to_average,
        }
        courses.append(result.drop_dims(["from_room", "class"]).assign(errors))
    em = online_em(task, ems)
    for row in range(len(ems)):
        courses.append(xr.Dataset({"error": em.squared_error[row] / _CELLS, "in_first": em.in_first[row]}))
    learners = pd.Index([*rules, *ems.index], name="learner", dtype=object)
    return xr.concat(courses, learners, data_vars="all").assign(environment=task.environment)


def _error(estimate: xr.DataArray, matrix: xr.DataArray) -> xr.DataArray:
    difference = estimate - matrix
    return xr.dot(difference, difference, dim=["from_room", "class"]) / _CELLS
