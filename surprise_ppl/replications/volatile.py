"""Every rule on the volatile tasks of Liakoni, Modirshanechi, Gerstner & Brea (2021).

A cell of the comparison is a task, a hazard and a level of noise. The cells that differ only in level form a
row, and run together.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from surprise_ppl import observers, tasks
from surprise_ppl.drivers.observe import summarise
from surprise_ppl.drivers.scan import MSE
from surprise_ppl.plot.style import Destination, new_figure
from surprise_ppl.replications.claims import ProgressBar, no_progress
from surprise_ppl.rules import ChangePoint, Delta, Leaky, ReducedBayes, Rule, SMiLe, VariationalSMiLe

LEVEL = "level"  # A level is the noise's sd, or the Dirichlet's concentration.
SEED = "seed"
_CANDIDATE = "candidate"
_STEPS = np.linspace(-1, 1, 7)
LEARNER, CELL = "learner", "cell"
_LEVELS = {"gaussian": "noise sd", "categorical": "concentration"}
_LEAST, _MOST = 0.1, 1000  # per cent


class Task(NamedTuple):
    generate: Callable[..., xr.Dataset]
    observer: Callable[..., None]
    params: Mapping[str, Any]
    level: str  # The level sets this argument.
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
    """The cells of one task at one hazard, for all levels and seeds."""

    task: str
    hazard: float
    levels: Sequence[float]
    trials: int
    seeds: Sequence[int]
    device: Any = "auto"
    progress_bar: ProgressBar = no_progress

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
        """Return the mean squared error of the belief's mean after each trial, summed over classes."""
        task = TASKS[self.task]
        with self.progress_bar(f"{self.task}, hazard {self.hazard:g}, {type(rule).__name__}") as progress:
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


class Tuned(NamedTuple):
    rule: Callable[[Any], Rule]
    decades: tuple[float, float]  # The search covers these powers of ten.


TUNED = {
    "Delta": Tuned(Delta, (-6, 0)),
    "Leaky": Tuned(lambda leak: Leaky(1 - leak), (-6, 0)),
    "SMiLe": Tuned(SMiLe, (-12, 3)),
    "VariationalSMiLe": Tuned(VariationalSMiLe, (-7, 2)),
}


def filter_name(components: int) -> str:
    return "ReducedBayes" if components == 1 else f"ChangePoint({components})"


def filter_errors(row: Row, components: int) -> xr.DataArray:
    """Score a change-point filter, which is given the true hazard and has nothing to tune."""
    return row.errors(ReducedBayes(row.hazard) if components == 1 else ChangePoint(row.hazard, components))


def tune(learner: Tuned, row: Row, rounds: int) -> xr.DataArray:
    """Find the best value for each level. Each round tries seven, within a step of the last round's best."""
    low, high = learner.decades
    best = xr.DataArray(np.full(len(row.levels), (low + high) / 2), coords={LEVEL: list(row.levels)})
    for number in range(rounds):
        reach = (high - low) / 2 / 3**number
        tried = (best + reach * xr.DataArray(_STEPS, dims=_CANDIDATE)).clip(low, high)
        errors = row.errors(learner.rule(10**tried)).mean(SEED)
        best = tried.isel({_CANDIDATE: errors.argmin(_CANDIDATE)})
    return 10**best


def compare_learners(row: Row, tuning: Row, components: Sequence[int], rounds: int) -> xr.Dataset:
    """Tune each learner on the row `tuning`, and score all of them on `row`."""
    values = {name: tune(learner, tuning, rounds) for name, learner in TUNED.items()}
    errors = {name: row.errors(TUNED[name].rule(value)) for name, value in values.items()}
    errors |= {filter_name(count): filter_errors(row, count) for count in components}
    mse = xr.Dataset(errors).to_dataarray(LEARNER)
    tuned = xr.Dataset(values).to_dataarray(LEARNER).reindex({LEARNER: mse[LEARNER]})
    cells = xr.Dataset(
        {
            "mse": mse.assign_attrs(formula="mean squared error of the belief's mean after the trial"),
            "tuned": tuned.assign_attrs(formula="Delta's rate, 1 - Leaky's retention, or m"),
        }
    ).swap_dims({LEVEL: CELL})
    shared = {"task": row.task, "hazard": row.hazard, "trials": row.trials}
    return cells.assign_coords({name: (CELL, [value] * len(row.levels)) for name, value in shared.items()})


def plot_volatile(ratio: xr.DataArray, reference: str, *, path: Destination = None) -> Figure:
    """`ratio` has the dimensions `learner` and `cell`, and each cell a `task`, a `hazard` and a `level`."""
    table = ratio.drop_sel(learner=reference).to_dataframe("ratio").reset_index()
    tasks, learners = table["task"].unique(), table["learner"].unique()
    with new_figure((1.2 + 1.55 * len(learners), 0.4 + 2.3 * len(tasks)), path) as figure:
        grid = figure.subplots(len(tasks), len(learners), squeeze=False, sharey=True)
        for (task, learner), cells in table.groupby(["task", "learner"]):
            axes = grid[list(tasks).index(task), list(learners).index(learner)]
            ratios = cells.pivot(index="hazard", columns="level", values="ratio")
            excess = np.maximum(100 * (ratios.to_numpy() - 1), _LEAST)
            image = axes.imshow(
                excess, norm=LogNorm(_LEAST, _MOST), cmap="viridis", origin="lower", aspect="auto"
            )
            axes.set_xticks(range(ratios.shape[1]), [f"{level:g}" for level in ratios.columns], rotation=90)
            axes.set_yticks(range(len(ratios)), [f"{hazard:g}" for hazard in ratios.index])
            axes.set_xlabel(_LEVELS[task])
            axes.set_title(f"{learner}\nworst {ratios.to_numpy().max():.4g}×", fontsize=9)
        for axes, task in zip(grid[:, 0], tasks, strict=True):
            axes.set_ylabel(f"{task} task\nhazard per trial")
        figure.colorbar(
            image, ax=grid, label=f"squared error above {reference}'s, %", extend="both", pad=0.01
        )
    return figure
