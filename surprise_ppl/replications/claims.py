"""Testing a published claim: the seeds that measure it, an interval over those seeds, and a verdict."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import batched
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy
import xarray as xr
from matplotlib.axes import Axes
from scipy.special import stdtrit

from surprise_ppl.checks import JOB, Checks

_MOST_SEEDS = 1000

# It is given the name of a stage of the work, and yields a function to call with (done, total).
type ProgressBar = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"


class Seeds(NamedTuple):
    """The seeds that are scored, and separate ones on which settings are tuned."""

    scored: range
    tuning: range

    @classmethod
    def of(cls, first: int, seeds: int, tuning_seeds: int, fewest: int = 2) -> Self:
        """Count the seeds from `first`. By default two or more are scored, as an interval needs."""
        holds = type(first) is int and first >= 0
        Checks().require(holds, "seed", first, "one number here, 0 or more: the first of job.seeds")
        JOB.whole(fewest, _MOST_SEEDS, seeds=seeds)
        JOB.whole(1, _MOST_SEEDS, tuning_seeds=tuning_seeds)
        return cls(range(first, first + seeds), range(first + seeds, first + seeds + tuning_seeds))

    def __str__(self) -> str:
        scored, tuning = (f"{seeds[0]} to {seeds[-1]}" for seeds in self)
        return f"Intervals are 95%, over seeds {scored}. Settings were tuned on seeds {tuning}."


def in_groups(seeds: range, trials: int, most_trials: int) -> list[tuple[int, ...]]:
    """Split the seeds into groups of at most `most_trials` trials in all, so that each fits in memory."""
    return list(batched(seeds, max(most_trials // trials, 1), strict=False))


def no_progress(description: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


class Interval(NamedTuple):
    """A 95% interval. Its ends are NaN if the seeds are too few."""

    centre: float
    low: float
    high: float

    @classmethod
    def of_mean(cls, values: xr.DataArray) -> Self:
        mean, margin = with_margin(values).values
        return cls(mean, mean - margin, mean + margin)

    @classmethod
    def of_median(cls, values: xr.DataArray) -> Self:
        """Bound the median by order statistics, so that a time never reached can count as infinite."""
        ends = scipy.stats.quantile_test(values.values).confidence_interval()
        return cls(np.quantile(values, 0.5, method="higher"), *map(float, ends))

    def above(self, level: float) -> str:
        return HOLDS if self.low > level else FAILS if self.high <= level else UNDECIDED

    def below(self, level: float) -> str:
        return HOLDS if self.high < level else FAILS if self.low >= level else UNDECIDED

    def __format__(self, spec: str) -> str:
        centre, low, high = ("never" if end == math.inf else format(end, spec) for end in self)
        return (
            centre if math.isnan(self.low) or self.low == math.inf else f"{centre} ({low} to {high})"
        ).replace("-", "−")


class Finding(NamedTuple):
    measured: str
    verdict: str


def with_margin(values: xr.DataArray) -> xr.DataArray:
    """Return the `mean` over seeds and its `margin`, half its 95% t interval, along `statistic`."""
    values = values.dropna("seed", how="all").transpose(..., "seed")
    mean = values.mean("seed")
    margin = mean.copy(data=margin_of((values - mean).values / values.sizes["seed"]))
    return xr.concat([mean, margin], pd.Index(["mean", "margin"], name="statistic", dtype=object))


def whether(holds: object) -> str:
    return HOLDS if holds else FAILS


def across(findings: Mapping[str, Finding], lead: str = "") -> Finding:
    """Combine the findings under several named conditions into one."""
    measured = "; ".join(f"{name}: {finding.measured}" for name, finding in findings.items())
    by_verdict: dict[str, list[str]] = {}
    for name, finding in findings.items():
        by_verdict.setdefault(finding.verdict, []).append(name)
    verdicts = [
        verdict if len(by_verdict) == 1 else f"{verdict} for {', '.join(names)}"
        for verdict, names in by_verdict.items()
    ]
    return Finding(f"{lead} {measured}".strip(), "; ".join(verdicts))


def claims_table(claims: Mapping[str, Finding]) -> pd.DataFrame:
    return pd.DataFrame(
        [(claim, *found) for claim, found in claims.items()], columns=["claim", *Finding._fields]
    )


def margin_of(influences: np.ndarray) -> np.ndarray:
    """Return half the width of a 95% t interval, or NaN if there is one unit.

    The last axis holds each of n units' share d of the error, such as (value − mean) / n. The standard error
    is √(n / (n − 1) × Σ d²).
    """
    if (units := influences.shape[-1]) < 2:
        return np.full(influences.shape[:-1], np.nan)
    return stdtrit(units - 1, 0.975) * np.sqrt(units / (units - 1) * np.square(influences).sum(axis=-1))


def band(
    axes: Axes, estimate: xr.DataArray, colour: str, label: str = "", linewidth: float = 1.2, **style: Any
) -> None:
    """Draw a mean over seeds and its interval, from the `mean` and `margin` along `statistic`."""
    mean, margin = (estimate.sel(statistic=name) for name in ("mean", "margin"))
    along = mean[mean.dims[0]]
    axes.plot(along, mean, color=colour, label=label, linewidth=linewidth, **style)
    axes.fill_between(along, mean - margin, mean + margin, color=colour, alpha=0.2, linewidth=0)
