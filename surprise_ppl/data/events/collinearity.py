"""How far the measures in each file repeat one another."""

import warnings
from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr

_HIGH = 0.95
_FEWEST_TRIALS = 10  # in fewer, high correlations come by chance
_SINGULAR = 1e-10
_MOST_PAIRS_NAMED = 4


class CollinearityWarning(UserWarning):
    """Two measures are so alike that a regression cannot tell their effects apart."""


def collinearity(measures: pd.DataFrame) -> xr.Dataset:
    """Over the trials that have every measure. A constant or empty column has neither statistic."""
    complete = measures.dropna(axis=1, how="all").dropna()
    varying = complete.loc[:, complete.std() > 1e-12 * complete.abs().max()]
    correlation = varying.corr()
    # A factor is an entry on the inverse's diagonal. This form spares columns outside an exact dependence.
    values, vectors = np.linalg.eigh(correlation.to_numpy())
    involved = vectors**2 @ (values < _SINGULAR) > _SINGULAR
    factors = np.where(
        involved, np.inf, vectors**2 @ np.where(values < _SINGULAR, 0, 1 / np.maximum(values, _SINGULAR))
    )
    names = list(measures)
    return xr.Dataset(
        {
            "correlation": (
                ("measure", "versus"),
                correlation.reindex(index=names, columns=names).to_numpy(float),
            ),
            "vif": ("measure", pd.Series(factors, varying.columns).reindex(names).to_numpy(float)),
            "trials": len(complete),
        },
        {"measure": names, "versus": names},
    )


def warn_if_collinear(report: xr.Dataset, outputs: Mapping[str, str]) -> None:
    """The elements of one output, such as the probabilities of two classes, are expected to be."""
    names = report["measure"].values.tolist()
    correlations = report["correlation"].values[report["trials"].values >= _FEWEST_TRIALS]
    high = (np.abs(correlations) > _HIGH).sum(axis=0)
    pairs = [
        (a, b)
        for a, b in combinations(range(len(names)), 2)
        if high[a, b] and outputs[names[a]] != outputs[names[b]]
    ]
    if not pairs:
        return
    pairs.sort(key=lambda pair: -high[pair])
    named = [
        f"{names[a]} and {names[b]} in {high[a, b]} of {report.sizes['file']} files "
        f"(median r = {np.nanmedian(correlations[:, a, b]):.3f})"
        for a, b in pairs[:_MOST_PAIRS_NAMED]
    ]
    more = f"; and {len(pairs) - len(named)} more pairs" if len(pairs) > len(named) else ""
    warnings.warn(
        f"Measures correlate above {_HIGH}: {'; '.join(named)}{more}. One regression cannot tell their "
        "effects apart: fit a model for each, and compare the models.",
        CollinearityWarning,
        stacklevel=3,
    )
