"""`learning_rates`: how far people, and models simulated on the same trials, move towards each outcome."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.fitting.sheet import SUBJECT
from surprise_ppl.responses.base import RESPONSE
from surprise_ppl.responses.readouts import Timing

_ERROR_QUANTILES = (0, 0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.97, 1)
_LATEST = 10  # trials since a change


def learning_rates(
    sources: Mapping[str, xr.Dataset],
    *,
    timing: Timing,
    outcome: str = "x",
    change: str | None = None,
    period: float | None = None,
    by: str = "subject",
) -> xr.Dataset:
    """The slope of a report's change on its error, by the error's size and by trials since a change.

    Slopes pass through the origin, and are found for each subject and then averaged. Noise in a report raises
    them, so set people beside `simulate`'s responses, which have that noise too.

    Args:
        sources: Data sets with a `response`, by name. The first sets the bins of the error's size.
        timing: Whether reports are made "before" or "after" their trial's outcome.
        change: A column that is true on the first trial after each change.
        period: A full turn, if outcomes and reports are angles.
    """
    ARGUMENT.one_of(("before", "after"), timing=timing)
    if not (
        isinstance(sources, Mapping) and sources and all(isinstance(s, xr.Dataset) for s in sources.values())
    ):
        raise InputError('Give Datasets by name, as in {"people": trials, "SMiLe": simulated}.')
    steps = {name: _steps(data, timing, outcome, change, period, by) for name, data in sources.items()}
    sizes = next(iter(steps.values()))["error"].abs()
    edges = np.unique(sizes.quantile(_ERROR_QUANTILES))[1:-1]
    middles = sizes.groupby(np.digitize(sizes, edges)).median()
    found = []
    for own in steps.values():
        errors = pd.Series(np.digitize(own["error"].abs(), edges), own.index).map(middles)
        curves = [_curve(own, errors, "error", "by_error")]
        if change:
            curves.append(
                _curve(own, own["since"].where(own["since"] <= _LATEST), "since_change", "by_change")
            )
        found.append(xr.merge(curves))
    return xr.concat(found, "source", join="outer").assign_coords(source=list(map(str, sources)))


def _steps(
    data: xr.Dataset, timing: Timing, outcome: str, change: str | None, period: Any, by: str
) -> pd.DataFrame:
    for name in {RESPONSE, outcome, change or outcome} - set(data.variables):
        raise InputError(f"The data have no column {name!r}. {suggest(name, data.data_vars)}")
    if by not in (None, SUBJECT, *data.dims, *data.variables):
        raise InputError(f"The data have no dimension {by!r}. {suggest(by, set(data.dims) - {TRIAL})}")
    reports, outcomes = (data[n].copy(data=encode(data[n])[0].astype(float)) for n in (RESPONSE, outcome))
    before, after = (
        (reports, reports.shift({TRIAL: -1})) if timing == "before" else (reports.shift({TRIAL: 1}), reports)
    )
    steps = xr.Dataset({"error": outcomes - before, "update": after - before})
    if period:
        steps = (steps + period / 2) % period - period / 2
    if change:
        flags = (data[change] == 1).transpose(..., TRIAL)
        trial = np.arange(flags.sizes[TRIAL])
        steps["since"] = flags.copy(data=trial - np.fmax.accumulate(np.where(flags, trial, np.nan), axis=-1))
    frame = steps.reset_coords(drop=True).to_dataframe().reset_index().dropna(subset=["error", "update"])
    if frame.empty:
        raise InputError("No two trials in a row have a response, so there is no change to measure.")
    return frame.assign(subject=frame.get(by, 0))


def _curve(steps: pd.DataFrame, bins: pd.Series, dim: str, name: str) -> xr.Dataset:
    terms = pd.DataFrame({"product": steps["error"] * steps["update"], "square": steps["error"] ** 2})
    sums = terms.groupby([bins.rename(dim), steps["subject"]]).sum()
    slopes = (sums["product"] / sums["square"]).groupby(dim)
    return xr.Dataset({name: slopes.mean(), f"{name}_se": slopes.sem()})
