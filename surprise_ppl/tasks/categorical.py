"""Estimating the probabilities of classes, which jump now and then."""

import numpy as np
import xarray as xr

from surprise_ppl.checks import Checks
from surprise_ppl.tasks.sequences import Seed, Sequence, change_points, for_each_seed, held

MOST_CLASSES = 256
_CHECKS = Checks("The categorical task's {}")


def volatile_categorical(
    trials: int = 1000, hazard: float = 0.01, concentration: float = 1.0, classes: int = 5, seed: Seed = 0
) -> xr.Dataset:
    """Outcomes `x` ~ Categorical(`true_p`), where p ~ Dirichlet(`concentration`) (Liakoni et al. 2021).

    Before each trial but the first, p is drawn afresh with probability `hazard`; `change` marks those trials.
    """
    _CHECKS.whole(1, trials=trials)
    _CHECKS.probability(hazard=hazard)
    _CHECKS.positive(concentration=concentration)
    _CHECKS.whole(2, MOST_CLASSES, classes=classes)

    def draw(rng: np.random.Generator) -> Sequence:
        changes, probabilities, outcomes = rng.spawn(3)
        change = change_points(changes, trials, hazard)
        p = _dirichlet(probabilities, concentration, (change.sum() + 1, classes))
        uniform = outcomes.random(trials)
        x = np.zeros(trials, int)
        for edge in p.cumsum(axis=1).T[:-1]:
            x += uniform >= held(edge, change)
        return {"x": x, "true_p": held(p, change), "change": change}

    task = for_each_seed(draw, seed, _CHECKS, {"true_p": ("trial", "class")})
    return task.assign(concentration=float(concentration)).assign_attrs(
        task=f"volatile_categorical(hazard={hazard}, concentration={concentration}, classes={classes})",
        classes=classes,
    )


def _dirichlet(rng: np.random.Generator, concentration: float, shape: tuple[int, int]) -> np.ndarray:
    """Gamma(c) is Gamma(c + 1) × exp(−Exponential / c). For a small c, a whole row could underflow."""
    gammas, powers = rng.spawn(2)
    exponentials = powers.standard_exponential(shape)
    exponentials -= exponentials.min(axis=1, keepdims=True)
    weights = gammas.standard_gamma(concentration + 1, shape) * np.exp(-exponentials / concentration)
    return weights / weights.sum(axis=1, keepdims=True)
