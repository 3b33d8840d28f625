"""Estimating a Gaussian mean that jumps now and then."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.errors import InputError
from surprise_ppl.tasks.truth import TRUTH_OF


def gaussian_jumps(
    trials: int = 1000,
    *,
    hazard: float = 0.066,
    noise: float = 4.0,
    low: float = -20.0,
    high: float = 20.0,
    seed: int | Iterable[int] = 0,
) -> xr.Dataset:
    """Outcomes `x` ~ Normal(`true_mean`, `noise`), where the mean is drawn from Uniform(`low`, `high`).

    Before each trial but the first, the mean is drawn afresh with probability `hazard`; `change` marks
    those trials. A list of seeds gives a `seed` dimension. A sequence depends on its own seed alone, and
    a longer one starts with the shorter one.
    """
    _require(_is_whole(trials) and trials >= 1, "trials", trials, "a whole number, 1 or more")
    _require(_is_finite(hazard) and 0 <= hazard <= 1, "hazard", hazard, "a number from 0 to 1")
    _require(_is_finite(noise) and noise > 0, "noise", noise, "a positive number")
    _require(_is_finite(low), "low", low, "a finite number")
    _require(_is_finite(high) and high > low, "high", high, f"a finite number above low ({low})")
    several = isinstance(seed, Iterable)
    seeds: list[Any] = list(seed) if isinstance(seed, Iterable) else [seed]
    valid = all(_is_whole(one) and one >= 0 for one in seeds) and 0 < len(seeds) == len(set(seeds))
    _require(valid, "seed", seed, "a whole number, 0 or more, or a list of distinct ones")

    x, mean, change = map(
        np.stack, zip(*(_sequence(one, trials, hazard, noise, low, high) for one in seeds), strict=True)
    )
    dims = ("seed", "trial")
    task = xr.Dataset(
        {
            "x": (dims, x),
            "true_mean": (dims, mean, {TRUTH_OF: "mean"}),
            "change": (dims, change),
            "noise": float(noise),
        },
        {"seed": seeds, "trial": np.arange(trials)},
        {
            "task": f"gaussian_jumps(hazard={hazard}, noise={noise}, low={low}, high={high})",
            "start_mean": (low + high) / 2,
            "start_sd": float(noise),
        },
    )
    return task if several else task.isel(seed=0)


def _sequence(
    seed: int, trials: int, hazard: float, noise: float, low: float, high: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # With a stream for each, the number of trials does not shift the draws.
    changes, means, errors = np.random.default_rng(seed).spawn(3)
    change = changes.random(trials) < hazard
    change[0] = False
    mean = means.uniform(low, high, change.sum() + 1)[change.cumsum()]
    return errors.normal(mean, noise), mean, change


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _require(holds: bool, name: str, value: Any, requirement: str) -> None:
    if not holds:
        raise InputError(f"The Gaussian task's {name} must be {requirement}, not {value!r}.")
