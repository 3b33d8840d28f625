"""The cells of the comparison. All that share a task and a hazard run together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from surprise_ppl import observers, tasks
from surprise_ppl.drivers.summarise import summarise
from surprise_ppl.drivers.totals import MSE
from surprise_ppl.experiments import terminal
from surprise_ppl.rules import Rule

LEVEL = "level"  # the noise's sd, or the Dirichlet's concentration
SEED = "seed"


class Task(NamedTuple):
    generate: Callable[..., xr.Dataset]
    observer: Callable[..., None]
    params: Mapping[str, Any]
    level: str  # the argument that the level sets
    site: str


TASKS = {
    "gaussian": Task(
        tasks.volatile_gaussian, observers.gaussian, {"prior_mean": 0.0, "prior_sd": 1.0}, "noise", "mean"
    ),
    "categorical": Task(
        tasks.volatile_categorical, observers.categorical, {"classes": 5}, "concentration", "p"
    ),
}


@dataclass(frozen=True)
class Row:
    """One hazard of one task, at every level and for every seed."""

    task: str
    hazard: float
    levels: Sequence[float]
    trials: int
    seeds: Sequence[int]
    device: Any = "auto"

    @cached_property
    def _data(self) -> xr.Dataset:
        task = TASKS[self.task]

        def cell(level: float) -> xr.Dataset:
            drawn = task.generate(self.trials, self.hazard, level, seed=list(self.seeds))
            # The truth is the bulk of the memory, and only errors far above its rounding are taken from it.
            return xr.Dataset({"x": drawn.x, "truth": drawn[f"true_{task.site}"].astype(np.float32)})

        levels = xr.DataArray(list(self.levels), dims=LEVEL, name=LEVEL)
        return xr.concat(map(cell, self.levels), levels).assign({task.level: levels})

    def errors(self, rule: Rule) -> xr.DataArray:
        """The mean squared error of the belief's mean after each trial, summed over classes."""
        task = TASKS[self.task]
        with terminal.working(f"{self.task}, hazard {self.hazard:g}, {type(rule).__name__}") as progress:
            summary = summarise(
                task.observer,
                self._data,
                rule=rule,
                params=task.params,
                outputs="shannon",
                truth={f"{task.site}_mean": "truth"},
                device=self.device,
                progress=progress,
            )
        return summary[MSE].reset_coords(drop=True).drop_attrs()
