"""A published claim beside what was measured, with an interval over seeds and a verdict."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from surprise_ppl.experiments.report.estimates import margin_of

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"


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
        """From order statistics, so a time that was never reached may count as infinite."""
        ends = stats.quantile_test(values.values).confidence_interval()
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
    """Along `statistic`, the `mean` over seeds and its `margin`, half its 95% t interval."""
    values = values.dropna("seed", how="all").transpose(..., "seed")
    mean = values.mean("seed")
    margin = mean.copy(data=margin_of((values - mean).values / values.sizes["seed"]))
    return xr.concat([mean, margin], pd.Index(["mean", "margin"], name="statistic", dtype=object))


def whether(holds: object) -> str:
    return HOLDS if holds else FAILS


def across(findings: Mapping[str, Finding], lead: str = "") -> Finding:
    """One finding from those under several named conditions."""
    measured = "; ".join(f"{name}: {finding.measured}" for name, finding in findings.items())
    by_verdict: dict[str, list[str]] = {}
    for name, finding in findings.items():
        by_verdict.setdefault(finding.verdict, []).append(name)
    verdicts = [
        verdict if len(by_verdict) == 1 else f"{verdict} for {', '.join(names)}"
        for verdict, names in by_verdict.items()
    ]
    return Finding(f"{lead} {measured}".strip(), "; ".join(verdicts))


def table(claims: Mapping[str, Finding]) -> pd.DataFrame:
    return pd.DataFrame(
        [(claim, *found) for claim, found in claims.items()], columns=["claim", *Finding._fields]
    )
