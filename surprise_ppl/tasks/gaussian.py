"""Estimating a Gaussian mean that jumps now and then."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from surprise_ppl.checks import Checks, is_finite
from surprise_ppl.tasks.sequences import Seed, Sequence, change_points, for_each_seed, held

_CHECKS = Checks("The Gaussian task's {}")


def gaussian_jumps(
    trials: int = 1000,
    *,
    hazard: float = 0.066,
    noise: float = 4.0,
    low: float = -20.0,
    high: float = 20.0,
    seed: Seed = 0,
) -> xr.Dataset:
    """Outcomes `x` ~ Normal(`true_mean`, `noise`), where the mean is drawn from Uniform(`low`, `high`).

    Before each trial but the first, the mean is drawn afresh with probability `hazard`; `change` marks
    those trials. A list of seeds gives a `seed` dimension. A sequence depends on its own seed alone, and
    a longer one starts with the shorter one.
    """
    _CHECKS.require(is_finite(low), "low", low, "a finite number")
    _CHECKS.require(is_finite(high) and high > low, "high", high, f"a finite number above low ({low})")
    return _jumps(trials, hazard, noise, seed, lambda rng, count: rng.uniform(low, high, count)).assign_attrs(
        task=f"gaussian_jumps(hazard={hazard}, noise={noise}, low={low}, high={high})",
        start_mean=(low + high) / 2,
        start_sd=float(noise),
    )


def volatile_gaussian(
    trials: int = 1000, hazard: float = 0.01, noise: float = 1.0, seed: Seed = 0
) -> xr.Dataset:
    """As `gaussian_jumps`, but the mean is drawn from Normal(0, 1) (Liakoni et al. 2021)."""
    return _jumps(trials, hazard, noise, seed, lambda rng, count: rng.standard_normal(count)).assign_attrs(
        task=f"volatile_gaussian(hazard={hazard}, noise={noise})", start_mean=0.0, start_sd=1.0
    )


def _jumps(
    trials: int,
    hazard: float,
    noise: float,
    seed: Seed,
    draw_means: Callable[[np.random.Generator, int], np.ndarray],
) -> xr.Dataset:
    _CHECKS.whole(1, trials=trials)
    _CHECKS.probability(hazard=hazard)
    _CHECKS.positive(noise=noise)

    def draw(rng: np.random.Generator) -> Sequence:
        changes, means, errors = rng.spawn(3)
        change = change_points(changes, trials, hazard)
        mean = held(draw_means(means, change.sum() + 1), change)
        return {"x": errors.normal(mean, noise), "true_mean": mean, "change": change}

    return for_each_seed(draw, seed, _CHECKS).assign(noise=float(noise))
