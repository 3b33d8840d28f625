"""What the poster says of the maze, each tested on every seed."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.experiments.claims import Finding, Interval, across
from surprise_ppl.experiments.poster.maze_runs import SUSTAINED, TARGET, steps_to_reach, steps_to_sustain
from surprise_ppl.experiments.poster.switches import SNAPSHOT

BAYES, EM, CONSTANT_EM = "naive Bayes", "online EM", "online EM, constant step"
_EARLY, _LATE = 1000, 10_000  # the steps that the poster gives SMiLe and EM to reach the target
_WINDOW = 50  # steps on each side of a switch: about three visits to each room


def scores_of(courses: xr.Dataset) -> xr.Dataset:
    """Each learner's figures on each seed. The long run is the last quarter."""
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


def claims(scores: xr.Dataset, near: xr.Dataset, smiles: Mapping[str, str]) -> dict[str, Finding]:
    """`smiles` gives the short name of each SMiLe learner."""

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
