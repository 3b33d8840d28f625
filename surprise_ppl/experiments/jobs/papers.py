"""The jobs that check their settings, run the experiments in `replications`, and name their files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from surprise_ppl.checks import JOB
from surprise_ppl.drivers.devices import require_memory
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.run import Outcome
from surprise_ppl.experiments.study import Workplace
from surprise_ppl.replications.claims import Seeds, claims_table, with_margin
from surprise_ppl.replications.gaussian import (
    compare_rules,
    example_sequence,
    one_trial,
    one_trial_claims,
    plot_errors,
    plot_one_trial,
    plot_tracking,
    rules_table,
    tracking_claims,
)
from surprise_ppl.replications.maze import (
    BAYES,
    EM,
    SNAPSHOT,
    SUSTAINED,
    TARGET,
    Mazes,
    around_switches,
    best_ems,
    example_switches,
    follow,
    learner_scores,
    learners_table,
    maze_claims,
    on_log_steps,
    plot_against_em,
    plot_course,
    plot_matrices,
    plot_switches,
    snapshots,
    tune_em,
    tune_smile,
)
from surprise_ppl.replications.online_em import Settings
from surprise_ppl.replications.volatile import (
    CELL,
    LEARNER,
    SEED,
    Row,
    compare_learners,
    filter_name,
    plot_volatile,
)
from surprise_ppl.rules import Bayes, Rule, SMiLe

_MOST_GAUSSIAN_TRIALS = 10**7
_MOST_RATES = 10**4
_MOST_MAZE_TRIALS = 200_000
_BYTES_PER_STEP = 160  # This holds one learner's course, and one copy of it.
_RARE = 0.002  # A lower hazard needs ten times the trials to show enough changes.


def run_gaussian(
    workplace: Workplace,
    trials: int,
    seeds: int,
    tuning_seeds: int,
    noise: float,
    hazard: float,
    m: float,
    hazards: list[float],
    ms: list[float],
    rates: int,
) -> Outcome:
    """Test the SMiLe poster's claims about Gaussian beliefs."""
    split = Seeds.of(workplace.settings["seed"], seeds, tuning_seeds)
    JOB.whole(2, _MOST_GAUSSIAN_TRIALS, trials=trials)
    JOB.whole(1, _MOST_RATES, rates=rates)
    JOB.positive(noise=noise, m=m)
    JOB.probability(hazard=hazard)
    JOB.each(JOB.probability, hazards=hazards)
    JOB.each(JOB.positive, ms=ms)

    single = one_trial(noise, m)
    errors = compare_rules(
        trials, noise, sorted({hazard, *hazards}), sorted({m, *ms}), rates, split, terminal.working
    )
    rate = float(errors.best_rate.sel(hazard=hazard))
    example = example_sequence(trials, noise, hazard, m, rate, split.scored[0])
    table = claims_table(one_trial_claims(single) | tracking_claims(errors, example, hazard, m))
    means = errors[["delta", "smile", "best_delta", "tuned", "change_point"]]
    ratio = with_margin(errors.smile / errors.best_delta)
    return Outcome(
        xr.DataTree.from_dict({"one_trial": single, "errors": errors, "example": example}),
        table,
        table[["claim", "verdict"]],
        [f"summary.tsv has the figure behind each verdict. {split}"],
        {
            "surprise.png": partial(plot_one_trial, single),
            "tracking.png": partial(plot_tracking, example),
            "delta.png": partial(plot_errors, means.sel(hazard=hazard).map(with_margin), ratio),
        },
        {"rules.tsv": rules_table(errors)},
    )


def run_maze(
    workplace: Workplace,
    trials: int,
    seeds: int,
    tuning_seeds: int,
    hazard: float,
    m: float | list[float],
    ms: list[float],
    em: dict[str, list[float]],
) -> Outcome:
    """Test the SMiLe poster's claims about the maze."""
    split = Seeds.of(workplace.settings["seed"], seeds, tuning_seeds)
    JOB.whole(SUSTAINED, _MOST_MAZE_TRIALS, trials=trials)
    JOB.probability(hazard=hazard)
    given = m if isinstance(m, list) else [m]
    JOB.each(JOB.positive, m=given, ms=ms)
    _check_grid(em)
    steps = trials * seeds * (len(given) + 4)
    require_memory(steps * _BYTES_PER_STEP, "The learners' courses", "Lower job.seeds or job.trials.")
    mazes = Mazes(trials, hazard, terminal.working)
    example, starts = example_switches(mazes, split.scored)

    smile_tuning = tune_smile(mazes, split.tuning, sorted({*given, *ms}))
    em_tuning = tune_em(mazes, split.tuning, em)
    tuned_m = float(smile_tuning.m[smile_tuning.error.idxmin()])
    smiles = {f"SMiLe, m = {one:g}": one for one in (*given, tuned_m)}
    rules: dict[str, Rule] = {**{name: SMiLe(one) for name, one in smiles.items()}, BAYES: Bayes()}
    ems = best_ems(em_tuning)

    tasks = mazes.in_groups(split.scored, "Scoring")
    courses = xr.concat([follow(task, rules, ems) for task in tasks], "seed")
    scores, near = learner_scores(courses), around_switches(courses).sel(learner=list(rules))
    matrices, shown = snapshots(example, starts, rules), courses.sel(seed=example.seed[0])
    table = claims_table(maze_claims(scores, near, {name: f"m = {one:g}" for name, one in smiles.items()}))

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
    curves = with_margin(on_log_steps(courses.error))
    return Outcome(
        result,
        table,
        table[["claim", "verdict"]],
        [f"summary.tsv has the figure behind each verdict. {split}", f"SMiLe: m={tuned_m:g}.", *chosen],
        {
            "course.png": partial(plot_course, first_smile),
            "switches.png": partial(plot_switches, near.sel(learner=list(smiles)).map(with_margin)),
            "matrices.png": partial(plot_matrices, matrices, SNAPSHOT),
            "em.png": partial(plot_against_em, curves, TARGET, first_smile, shown.sel(learner=EM)),
        },
        {
            "learners.tsv": learners_table(scores),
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


def _spelt(settings: pd.Series) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in settings.items())


def run_volatile(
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
    """Compare every rule with the Bayesian filter, over a grid of hazards and noise levels."""
    scored, tuned_on = Seeds.of(workplace.settings["seed"], seeds, tuning_seeds, fewest=1)
    JOB.each(JOB.probability, hazards=hazards)
    JOB.each(JOB.positive, noises=noises, concentrations=concentrations)
    JOB.each(partial(JOB.whole, 1), components=components)
    JOB.whole(1, trials=trials, tuning_rounds=tuning_rounds)
    parts, device = [], workplace.settings["device"]
    for task, levels in (("gaussian", noises), ("categorical", concentrations)):
        for hazard in dict.fromkeys(hazards):
            length = trials * (10 if hazard < _RARE else 1)
            row = Row(task, hazard, sorted(set(levels)), length, scored, device, terminal.working)
            parts.append(
                compare_learners(row, replace(row, seeds=tuned_on), sorted(components), tuning_rounds)
            )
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
