"""The SMiLe poster's results on the maze."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import JOB
from surprise_ppl.drivers.batching.sinks import require_memory
from surprise_ppl.experiments import claims
from surprise_ppl.experiments.jobs import Outcome, Workplace
from surprise_ppl.experiments.poster import maze_claims, switches
from surprise_ppl.experiments.poster.maze_claims import BAYES, CONSTANT_EM, EM
from surprise_ppl.experiments.poster.maze_runs import SUSTAINED, TARGET, Mazes, follow, tune_em, tune_smile
from surprise_ppl.experiments.poster.online_em import Settings
from surprise_ppl.experiments.seeds import Seeds
from surprise_ppl.plot import replications as figures
from surprise_ppl.rules import Bayes, Rule, SMiLe

_MOST_TRIALS = 200_000
_BYTES_PER_STEP = 160  # of one learner's course, and one copy
_POINTS_PER_CURVE = 100


def run(
    workplace: Workplace,
    trials: int,
    seeds: int,
    tuning_seeds: int,
    hazard: float,
    m: float | list[float],
    ms: list[float],
    em: dict[str, list[float]],
) -> Outcome:
    split = Seeds.of(workplace, seeds, tuning_seeds)
    JOB.whole(SUSTAINED, _MOST_TRIALS, trials=trials)
    JOB.probability(hazard=hazard)
    given = m if isinstance(m, list) else [m]
    JOB.each(JOB.positive, m=given, ms=ms)
    _check_grid(em)
    steps = trials * seeds * (len(given) + 4)
    require_memory(steps * _BYTES_PER_STEP, "The learners' courses", "Lower job.seeds or job.trials.")
    mazes = Mazes(trials, hazard)
    example, starts = switches.example_switches(mazes, split.scored)

    smile_tuning = tune_smile(mazes, split.tuning, sorted({*given, *ms}))
    em_tuning = tune_em(mazes, split.tuning, em)
    tuned_m = float(smile_tuning.m[smile_tuning.error.idxmin()])
    smiles = {f"SMiLe, m = {one:g}": one for one in (*given, tuned_m)}
    rules: dict[str, Rule] = {**{name: SMiLe(one) for name, one in smiles.items()}, BAYES: Bayes()}
    ems = _best_ems(em_tuning)

    tasks = mazes.in_groups(split.scored, "Scoring")
    courses = xr.concat([follow(task, rules, ems) for task in tasks], "seed")
    scores, near = maze_claims.scores_of(courses), switches.around_switches(courses).sel(learner=list(rules))
    matrices, shown = switches.snapshots(example, starts, rules), courses.sel(seed=example.seed[0])
    table = claims.table(
        maze_claims.claims(scores, near, {name: f"m = {one:g}" for name, one in smiles.items()})
    )

    groups = {
        "scores": scores,
        "errors": courses[["error", "environment"]],
        "switches": near,
        "example": shown,
    }
    result = xr.DataTree.from_dict(groups | {"matrices": matrices.to_dataset(name="p")})
    result.attrs = {"tuned_m": tuned_m}
    chosen = [f"{name}: {_spelt(settings)}." for name, settings in ems.iterrows()]
    first_smile = shown.sel(learner=next(iter(smiles)))
    curves = claims.with_margin(_on_log_steps(courses.error))
    return Outcome(
        result,
        table,
        table[["claim", "verdict"]],
        [f"summary.tsv has the figure behind each verdict. {split}", f"SMiLe: m={tuned_m:g}.", *chosen],
        {
            "course.png": partial(figures.plot_course, first_smile),
            "switches.png": partial(
                figures.plot_switches, near.sel(learner=list(smiles)).map(claims.with_margin)
            ),
            "matrices.png": partial(figures.plot_matrices, matrices, switches.SNAPSHOT),
            "em.png": partial(figures.plot_against_em, curves, TARGET, first_smile, shown.sel(learner=EM)),
        },
        {
            "learners.tsv": maze_claims.learners_table(scores),
            "tuning_smile.tsv": smile_tuning,
            "tuning_em.tsv": em_tuning,
        },
    )


def _check_grid(em: Any) -> None:
    fields = Settings._fields
    JOB.require(isinstance(em, dict) and set(em) == set(fields), "em", em, f"lists of {', '.join(fields)}")
    JOB.each(JOB.probability, **{f"em.{name}": em[name] for name in ("growth", "switching", "first")})
    JOB.each(JOB.positive, **{f"em.{name}": em[name] for name in ("memory", "jitter")})
    JOB.require(min(em["memory"]) > 1, "em.memory", em["memory"], "above 1")


def _best_ems(tuning: pd.DataFrame) -> pd.DataFrame:
    """The best setting, and the best with a constant step if any was tried."""
    candidates = {EM: tuning, CONSTANT_EM: tuning[tuning.growth == 0]}
    best = {name: rows.loc[rows.error.idxmin()] for name, rows in candidates.items() if len(rows)}
    return pd.DataFrame(best).T[list(Settings._fields)]


def _on_log_steps(error: xr.DataArray) -> xr.DataArray:
    """Means over stretches that are equally long on a logarithmic axis."""
    edges = np.unique(np.geomspace(1, error.sizes["trial"] + 1, _POINTS_PER_CURVE).round().astype(int)) - 1
    means = [error.isel(trial=slice(start, stop)).mean("trial") for start, stop in pairwise(edges)]
    return xr.concat(means, pd.Index((edges[:-1] + edges[1:] + 1) / 2, name="step"))


def _spelt(settings: pd.Series) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in settings.items())
