"""The learners that are compared, and the tuning of those that have a free parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from surprise_ppl.experiments.volatile.cells import LEVEL, SEED, Row
from surprise_ppl.rules import ChangePoint, Delta, Leaky, ReducedBayes, Rule, SMiLe, VariationalSMiLe

_CANDIDATE = "candidate"
_STEPS = np.linspace(-1, 1, 7)


class Tuned(NamedTuple):
    rule: Callable[[Any], Rule]
    decades: tuple[float, float]  # the range that is searched


TUNED = {
    "Delta": Tuned(Delta, (-6, 0)),
    "Leaky": Tuned(lambda leak: Leaky(1 - leak), (-6, 0)),
    "SMiLe": Tuned(SMiLe, (-12, 3)),
    "VariationalSMiLe": Tuned(VariationalSMiLe, (-7, 2)),
}


def filter_name(components: int) -> str:
    return "ReducedBayes" if components == 1 else f"ChangePoint({components})"


def filter_errors(row: Row, components: int) -> xr.DataArray:
    """These are told the true hazard, and have nothing to tune."""
    return row.errors(ReducedBayes(row.hazard) if components == 1 else ChangePoint(row.hazard, components))


def tune(learner: Tuned, row: Row, rounds: int) -> xr.DataArray:
    """The best value for each level. Each round tries seven, within a step of the last round's best."""
    low, high = learner.decades
    best = xr.DataArray(np.full(len(row.levels), (low + high) / 2), coords={LEVEL: list(row.levels)})
    for number in range(rounds):
        reach = (high - low) / 2 / 3**number
        tried = (best + reach * xr.DataArray(_STEPS, dims=_CANDIDATE)).clip(low, high)
        errors = row.errors(learner.rule(10**tried)).mean(SEED)
        best = tried.isel({_CANDIDATE: errors.argmin(_CANDIDATE)})
    return 10**best
