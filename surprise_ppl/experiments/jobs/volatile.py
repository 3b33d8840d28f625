"""Every rule against the Bayesian filter, in each cell of a grid of hazards and noise levels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import xarray as xr

from surprise_ppl.checks import JOB
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.jobs import Outcome, Workplace
from surprise_ppl.experiments.seeds import Seeds
from surprise_ppl.experiments.volatile.cells import LEVEL, SEED, Row
from surprise_ppl.experiments.volatile.learners import TUNED, filter_errors, filter_name, tune
from surprise_ppl.plot.replications import plot_volatile

LEARNER, CELL = "learner", "cell"
_RARE = 0.002  # a lower hazard needs ten times the trials to show enough changes


def run(
    workplace: Workplace,
    hazards: Sequence[float],
    noises: Sequence[float],
    concentrations: Sequence[float],
    components: Sequence[int],
    trials: int,
    seeds: int,
    tuning_seeds: int,
    tuning_rounds: int,
) -> Outcome:
    scored, tuned_on = Seeds.of(workplace, seeds, tuning_seeds, fewest=1)
    JOB.each(JOB.probability, hazards=hazards)
    JOB.each(JOB.positive, noises=noises, concentrations=concentrations)
    JOB.each(partial(JOB.whole, 1), components=components)
    JOB.whole(1, trials=trials, tuning_rounds=tuning_rounds)
    parts = []
    for task, levels in (("gaussian", noises), ("categorical", concentrations)):
        for hazard in dict.fromkeys(hazards):
            length = trials * (10 if hazard < _RARE else 1)
            row = Row(task, hazard, sorted(set(levels)), length, scored, workplace.settings["device"])
            parts.append(_compared(row, replace(row, seeds=tuned_on), sorted(components), tuning_rounds))
            terminal.say(f"done      {task}, hazard {hazard:g}")
    result = xr.concat(parts, CELL).assign_attrs(reference_learner=filter_name(max(components)))

    mse = result.mse.mean(SEED)
    result["ratio"] = mse / mse.sel({LEARNER: result.reference_learner}, drop=True)
    by_learner = {"median": result.ratio.median(CELL), "worst": result.ratio.max(CELL)}
    summary = xr.Dataset({"mse": mse, "ratio": result.ratio, "tuned": result.tuned})
    return Outcome(
        result,
        summary.to_dataframe().reset_index().drop(columns=CELL),
        pd.DataFrame({LEARNER: result[LEARNER], **by_learner}),
        [f"Mean squared error over that of {result.reference_learner}, in {result.sizes[CELL]} cells."],
        {"volatile.png": lambda path: plot_volatile(result.ratio, result.reference_learner, path=path)},
    )


def _compared(row: Row, tuning: Row, components: Sequence[int], rounds: int) -> xr.Dataset:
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
