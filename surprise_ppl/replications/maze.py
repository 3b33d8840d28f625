"""The SMiLe poster's maze: SMiLe, naive Bayes and online EM learn transitions that switch now and then.

Learners are tuned on some seeds and followed step by step on others. Environments 0 and 1 are the poster's A
and B, and lag 1 is the first step after a switch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surprise_ppl import observers
from surprise_ppl.drivers.observe import observe, summarise
from surprise_ppl.errors import InputError
from surprise_ppl.plot.style import COLOURS, GREY, Destination, add_legend, new_figure, set_title
from surprise_ppl.replications.claims import (
    Finding,
    Interval,
    ProgressBar,
    across,
    band,
    in_groups,
    no_progress,
)
from surprise_ppl.replications.online_em import Settings, online_em
from surprise_ppl.rules import Rule, SMiLe
from surprise_ppl.tasks import between_rooms, maze

ROOMS = 16
TARGET = 0.002  # The poster names this error.
SUSTAINED = 1000  # The error is averaged over this many steps, so that a lucky dip does not count.
_CELLS = ROOMS**2  # The error is a mean over the square matrix.
_TRIALS_AT_ONCE = 80_000  # Each trial has several matrices.
_TUNING_STRIDE = 20  # EM is tuned on the error once in this many steps.
BEFORE, AFTER = 100, 200  # An isolated switch has no other within these many steps.
SNAPSHOT = 100  # The poster shows its matrices at this lag.
_LAGS = np.arange(1 - BEFORE, AFTER + 1)
BAYES, EM, CONSTANT_EM = "naive Bayes", "online EM", "online EM, constant step"
_EARLY, _LATE = 1000, 10_000  # By the poster, SMiLe and EM reach the target in these many steps.
_WINDOW = 50  # These steps on each side of a switch visit each room about three times.
_POINTS_PER_CURVE = 100
_STEPS_SHOWN = 2000
_ERROR = "mean squared error\nof the probabilities"
_MEASURES = {
    "confidence_corrected": "surprise (nats)",
    "gamma": "γ",
    "entropy": "uncertainty:\nentropy (nats)",
}
_DASHES = ("-", "--", "-.", ":")
_SMOOTHING = 25  # steps


@dataclass(frozen=True)
class Mazes:
    trials: int
    hazard: float
    progress_bar: ProgressBar = no_progress

    def of(self, seeds: Sequence[int]) -> xr.Dataset:
        return maze(self.trials, hazard=self.hazard, seed=seeds)

    def in_groups(self, seeds: range, activity: str) -> Iterator[xr.Dataset]:
        with self.progress_bar(activity) as progress:
            for group in in_groups(seeds, self.trials, _TRIALS_AT_ONCE):
                yield self.of(group)
                progress(group[-1] + 1 - seeds.start, len(seeds))


def tune_smile(mazes: Mazes, seeds: range, ms: list[float]) -> pd.DataFrame:
    """Return the mean error under each m."""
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
    """Return the mean error and the median of `steps_to_sustain` under each combination of settings."""
    settings = pd.DataFrame(product(*(grid[name] for name in Settings._fields)), columns=Settings._fields)
    parts = []
    for task in mazes.in_groups(seeds, "Tuning EM"):
        error = online_em(task, settings, _TUNING_STRIDE).squared_error / _CELLS
        parts.append(xr.Dataset({"error": error.mean("trial"), "steps": steps_to_sustain(error)}))
    scores = xr.concat(parts, "seed")
    return settings.assign(error=scores.error.mean("seed"), steps=scores.steps.median("seed"))


def steps_to_reach(error: xr.DataArray) -> xr.DataArray:
    """Count the steps until the error is first under the target, which may take infinitely many."""
    under = error < TARGET
    return (under.idxmax("trial") + 1.0).where(under.any("trial"), np.inf)


def steps_to_sustain(error: xr.DataArray) -> xr.DataArray:
    """Count the steps until the mean error over the last `SUSTAINED` steps is under the target."""
    window = SUSTAINED // int(error.trial[1] - error.trial[0])
    total = error.cumsum("trial").assign_coords(trial=error.trial)
    means = (total - total.shift(trial=window, fill_value=0)) / window
    return steps_to_reach(means.where(error.trial + 1 >= SUSTAINED))


def observed(task: xr.Dataset, rule: Rule) -> xr.Dataset:
    outputs = ["p_mode", "confidence_corrected", "entropy", *["gamma"] * isinstance(rule, SMiLe)]
    result = observe(observers.maze, task[["x", "room"]], rule=rule, params={"rooms": ROOMS}, outputs=outputs)
    return result.reset_coords(drop=True).drop_attrs()


def follow(task: xr.Dataset, rules: Mapping[str, Rule], ems: pd.DataFrame) -> xr.Dataset:
    """Return every learner's errors at each step. `ems` has a named row of settings for each EM learner."""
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


def isolated(environment: np.ndarray) -> np.ndarray:
    """Return the first trial after each switch that has no other switch nearby."""
    starts = np.flatnonzero(np.diff(environment)) + 1
    stays = np.diff(starts, prepend=0, append=len(environment))
    return starts[(stays[:-1] >= BEFORE) & (stays[1:] >= AFTER)]


def around_switches(courses: xr.Dataset) -> xr.Dataset:
    """Average each seed's steps around its isolated switches. A seed that has none is left out."""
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
    """Find the first task with an isolated switch into each environment, and the last such switches."""
    for seed in seeds:
        task = mazes.of([seed])
        environment = task.environment.values[0]
        last = {environment[start]: int(start) for start in isolated(environment)}
        if len(last) == 2:
            return task, [last[0], last[1]]
    raise InputError(
        f"No seed has a switch into each environment with no other for {BEFORE} steps before and {AFTER} "
        "after. Raise job.trials, or bring job.hazard nearer to 0.005."
    )


def snapshots(task: xr.Dataset, starts: list[int], rules: Mapping[str, Rule]) -> xr.DataArray:
    """Return the true and the learnt matrices, `SNAPSHOT` steps after the switch into each environment."""
    trials = xr.DataArray(np.array(starts) + SNAPSHOT - 1, dims="layout")
    learnt = [observed(task, rule).p_mode for rule in rules.values()]
    matrices = [
        between_rooms(p.isel(seed=0, trial=trials)).drop_vars("from_room", errors="ignore")
        for p in (task.true_p, *learnt)
    ]
    joined = xr.concat(matrices, pd.Index(["truth", *rules], name="learner", dtype=object))
    return joined.rename(trial="after_trial").drop_attrs()


def learner_scores(courses: xr.Dataset) -> xr.Dataset:
    """Score each learner on each seed. The long run is the last quarter of the steps."""
    late = courses.isel(trial=slice(-(courses.sizes["trial"] // 4), None))
    is_right = ((late.in_first > 0.5) == (late.environment == 0)).where(late.in_first.notnull())
    scores = {
        "mean_error": courses.error.mean("trial"),
        "late_error": late.error.mean("trial"),
        "lowest_early_error": courses.error.isel(trial=slice(_EARLY)).min("trial"),
        "steps_to_reach": steps_to_reach(courses.error),
        "steps_to_sustain": steps_to_sustain(courses.error),
        "late_accuracy": is_right.mean("trial", skipna=False),
    }
    return xr.Dataset(scores, attrs={"trials": courses.sizes["trial"]})


def learners_table(scores: xr.Dataset) -> pd.DataFrame:
    rows = [
        {
            "learner": name,
            "mean error": f"{Interval.of_mean(own.mean_error):.5f}",
            "in the last quarter": f"{Interval.of_mean(own.late_error):.5f}",
            f"steps to touch {TARGET}": f"{Interval.of_median(own.steps_to_reach):,.0f}",
            "steps to sustain it": f"{Interval.of_median(own.steps_to_sustain):,.0f}",
        }
        for name in scores.learner.values
        for own in [scores.sel(learner=name)]
    ]
    return pd.DataFrame(rows)


def maze_claims(scores: xr.Dataset, near: xr.Dataset, smiles: Mapping[str, str]) -> dict[str, Finding]:
    """Test each of the poster's claims. `smiles` gives the short name of each SMiLe learner."""

    def of_smile(source: xr.Dataset, test: Callable[[xr.Dataset], Finding], lead: str) -> Finding:
        return across({short: test(source.sel(learner=name)) for name, short in smiles.items()}, lead)

    def of_em(test: Callable[[xr.Dataset], Finding], lead: str) -> Finding:
        names = {EM: "tuned EM", CONSTANT_EM: "a constant step"}
        present = {short: name for name, short in names.items() if name in scores.learner}
        return across({short: test(scores.sel(learner=name)) for short, name in present.items()}, lead)

    rise = f"Rise from the {_WINDOW} steps before to the {_WINDOW} after"
    em = scores.sel(learner=EM)
    return {
        "Surprise rises after a switch": of_smile(
            near, lambda own: _rise(own.confidence_corrected), f"{rise}, in nats."
        ),
        "So does γ": of_smile(near, lambda own: _rise(own.gamma), f"{rise}."),
        "So does the model's uncertainty": of_smile(
            near, lambda own: _rise(own.entropy), f"{rise}, in nats."
        ),
        f"SMiLe adapts quickly: {SNAPSHOT} steps after a switch, its matrix is like the new one": of_smile(
            near, lambda own: _nearer(own, "new", "old"), "Error to the new environment against the old."
        ),
        "Naive Bayes averages over both environments": across(
            {f"{SNAPSHOT} steps on": _nearer(near.sel(learner=BAYES), "average", "new")},
            "Error to their average against the present one,",
        ),
        f"SMiLe's error drops below {TARGET} within {_EARLY:,} steps": of_smile(
            scores, _early, "Lowest error by then."
        ),
        f"Online EM gets there only after {_LATE:,} steps": of_em(
            _slow, f"Median steps until the mean of the last {SUSTAINED:,} is below {TARGET}, for"
        ),
        "In the long run SMiLe is not as good as EM": of_smile(
            scores,
            lambda own: _exceeds(own.late_error - em.late_error, 0, ".4f"),
            f"Error in the last quarter, beyond EM's {Interval.of_mean(em.late_error):.5f}.",
        ),
        "EM infers which environment it is in": of_em(
            lambda own: _exceeds(own.late_accuracy, 0.5, ".1%"), "Steps right in the last quarter, for"
        ),
    }


def _exceeds(values: xr.DataArray, level: float, spec: str) -> Finding:
    interval = Interval.of_mean(values)
    return Finding(format(interval, spec), interval.above(level))


def _rise(course: xr.DataArray) -> Finding:
    before, after = (course.sel(lag=slice(start + 1, start + _WINDOW)).mean("lag") for start in (-_WINDOW, 0))
    rise = Interval.of_mean(after - before)
    return Finding(f"{rise:.4f} from {float(before.mean()):.3f}".replace("-", "−"), rise.above(0))


def _nearer(near: xr.Dataset, one: str, other: str) -> Finding:
    first, second = (near[f"error_to_{name}"].sel(lag=SNAPSHOT) for name in (one, other))
    measured = f"{Interval.of_mean(first):.4f} against {Interval.of_mean(second):.4f}"
    return Finding(measured, Interval.of_mean(second - first).above(0))


def _early(own: xr.Dataset) -> Finding:
    lowest = Interval.of_mean(own.lowest_early_error)
    share = f"{int((own.lowest_early_error < TARGET).sum())} of {own.sizes['seed']} seeds"
    return Finding(f"{lowest:.4f}, and below {TARGET} in {share}", lowest.below(TARGET))


def _slow(own: xr.Dataset) -> Finding:
    steps = Interval.of_median(own.steps_to_sustain)
    # A run that never got there shows only that it takes longer than the run.
    known = steps._replace(low=float(np.minimum(steps.low, own.trials + 1)))
    return Finding(f"{steps:,.0f}", known.above(_LATE))


def best_ems(tuning: pd.DataFrame) -> pd.DataFrame:
    """Choose EM's best setting, and its best with a constant step size if any was tried."""
    candidates = {EM: tuning, CONSTANT_EM: tuning[tuning.growth == 0]}
    best = {name: rows.loc[rows.error.idxmin()] for name, rows in candidates.items() if len(rows)}
    return pd.DataFrame(best).T[list(Settings._fields)]


def on_log_steps(error: xr.DataArray) -> xr.DataArray:
    """Average the error over bins that are equally wide on a logarithmic axis."""
    edges = np.unique(np.geomspace(1, error.sizes["trial"] + 1, _POINTS_PER_CURVE).round().astype(int)) - 1
    means = [error.isel(trial=slice(start, stop)).mean("trial") for start, stop in pairwise(edges)]
    return xr.concat(means, pd.Index((edges[:-1] + edges[1:] + 1) / 2, name="step"))


def plot_course(course: xr.Dataset, path: Destination = None) -> Figure:
    """Plot the first steps of one SMiLe learner on one seed."""
    course = course.isel(trial=slice(_STEPS_SHOWN))
    with new_figure((8, 5.6), path) as figure:
        *panels, errors = figure.subplots(4, sharex=True)
        for axes, (name, label) in zip(panels, _MEASURES.items(), strict=True):
            if name == "entropy":
                axes.plot(course.trial, course[name], color=COLOURS[0], linewidth=1)
            else:
                _noisy(axes, course[name])
            axes.set_ylabel(label)
        errors.plot(course.trial, course.error_to_first, color="black", linewidth=1, label="to A")
        errors.plot(course.trial, course.error_to_second, color=COLOURS[4], linewidth=1, label="to B")
        errors.set(xlabel="step", ylabel=_ERROR, ylim=(0, None))
        for axes in figure.axes:
            _shade(axes, course)
        add_legend(panels[0])
        add_legend(errors)
        set_title(panels[0], f"{course.learner.item()}, seed {int(course.seed)}")
        figure.align_ylabels()
    return figure


def plot_switches(near: xr.Dataset, path: Destination = None) -> Figure:
    """Plot the steps around a switch, with a column for each learner since their γ differ widely."""
    with new_figure((2.6 * near.sizes["learner"] + 2, 6.4), path) as figure:
        grid = figure.subplots(4, near.sizes["learner"], sharex=True, squeeze=False)
        for (*panels, errors), learner in zip(grid.T, near.learner.values, strict=True):
            own = near.sel(learner=learner)
            for axes, name in zip(panels, _MEASURES, strict=True):
                band(axes, own[name], COLOURS[0], linewidth=0.9)
            band(errors, own.error_to_new, "black", "to the new one")
            band(errors, own.error_to_old, COLOURS[1], "to the old one", linestyle="--")
            errors.set(xlabel="steps in the new environment", ylim=(0, None))
            set_title(panels[0], learner)
        for axes, label in zip(grid[:, 0], [*_MEASURES.values(), _ERROR], strict=True):
            axes.set_ylabel(label)
        for axes in grid.flat:
            axes.axvline(0.5, color=GREY, linewidth=0.6)
        add_legend(grid[-1, -1])
        figure.align_ylabels()
    return figure


def plot_matrices(matrices: xr.DataArray, lag: int, path: Destination = None) -> Figure:
    with new_figure((1.9 * matrices.sizes["learner"] + 1, 4.3), path) as figure:
        grid = figure.subplots(2, matrices.sizes["learner"], sharex=True, sharey=True)
        for row, name, own in zip(grid, "AB", matrices.transpose("layout", ...), strict=True):
            for axes, matrix in zip(row, own, strict=True):
                image = axes.imshow(matrix, vmin=0, vmax=0.5, cmap="viridis")
                axes.set(xticks=[0, 5, 10, 15], yticks=[0, 5, 10, 15])
                set_title(axes, f"In {name}: {matrix.learner.item()}")
            row[0].set_ylabel("from room")
        for axes in grid[-1]:
            axes.set_xlabel("to room")
        label = f"probability, {lag} steps after a switch"
        figure.colorbar(image, ax=grid, label=label, extend="max", shrink=0.8)
    return figure


def plot_against_em(
    errors: xr.DataArray, target: float, smile: xr.Dataset, em: xr.Dataset, path: Destination = None
) -> Figure:
    """Plot every learner's error over seeds, and the last steps of one seed under SMiLe and under EM."""
    smile, em = (course.isel(trial=slice(-_STEPS_SHOWN, None)) for course in (smile, em))
    with new_figure((8, 6.4), path) as figure:
        curves, inferred, surprise = figure.subplots(3, height_ratios=[2.8, 1, 1])
        inferred.sharex(surprise)
        for name, colour, dash in zip(errors.learner.values, cycle(COLOURS), cycle(_DASHES)):
            band(curves, errors.sel(learner=name), colour, name, linestyle=dash)
        curves.axhline(target, color="black", linewidth=0.8, label=f"the poster's {target:g}")
        curves.set(
            xlabel="step", ylabel=_ERROR, xscale="log", yscale="log", xlim=(10, float(errors.step[-1]))
        )
        curves.set_ylim(target / 25, target * 25)
        inferred.plot(em.trial, em.in_first, color="black", linewidth=0.8)
        inferred.set(ylabel="EM's inferred\nprobability of A")
        inferred.tick_params(labelbottom=False)
        _noisy(surprise, smile.confidence_corrected)
        surprise.set(xlabel="step", ylabel=f"{smile.learner.item()}:\nsurprise (nats)")
        for axes in (inferred, surprise):
            _shade(axes, smile)
        set_title(curves, "A  Error to the environment in force, over seeds")
        set_title(inferred, f"B  The last steps of seed {int(smile.seed)}")
        add_legend(curves)
        add_legend(surprise)
        figure.align_ylabels()
    return figure


def _noisy(axes: Axes, values: xr.DataArray) -> None:
    axes.plot(values.trial, values, color=COLOURS[5], linewidth=0.3, label="each step")
    smooth = values.rolling(trial=_SMOOTHING).mean()
    axes.plot(values.trial, smooth, color="black", linewidth=0.9, label=f"mean of the last {_SMOOTHING}")


def _shade(axes: Axes, course: xr.Dataset) -> None:
    style: dict[str, Any] = {"color": GREY, "alpha": 0.18, "lw": 0, "transform": axes.get_xaxis_transform()}
    axes.fill_between(course.trial, 0, 1, where=course.environment == 1, label="in B", **style)
    axes.margins(x=0)
