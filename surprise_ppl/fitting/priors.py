"""A prior, with coordinates in which it is about a unit Gaussian."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, biject_to

from surprise_ppl.errors import InputError
from surprise_ppl.responses.base import limits

_DRAWS = 4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prior:
    """A *standard* value v stands for centre + width·v on the unconstrained scale: log, logit or plain."""

    distribution: Distribution
    centre: Any
    width: Any

    @classmethod
    def of(cls, name: str, distribution: Distribution) -> Prior:
        if not isinstance(distribution, Distribution):
            raise InputError(f"The prior of {name} must be a NumPyro distribution, not {distribution!r}.")
        kind = type(distribution).__name__
        if distribution.shape() or distribution.support.is_discrete:
            raise InputError(f"The prior of {name}, a {kind}, must be over one continuous number.")
        try:
            draws = np.asarray(_unconstrained_draws(distribution, np.int64(0)))
        except NotImplementedError:
            raise InputError(
                f"The prior of {name}, a {kind}, can't be drawn from. Give a proper one."
            ) from None
        lower, centre, upper = np.quantile(draws, [0.1587, 0.5, 0.8413])
        if not 0 < upper - lower < np.inf:
            raise InputError(f"The prior of {name}, a {kind}, has invalid parameters or no width.")
        return cls(distribution, centre, (upper - lower) / 2)

    def natural(self, standard: Any) -> Array:
        return biject_to(self.distribution.support)(self.centre + self.width * standard)

    def log_density(self, standard: Array) -> Array:
        """Of the standard value, up to a constant."""
        transform, unconstrained = biject_to(self.distribution.support), self.centre + self.width * standard
        value = transform(unconstrained)
        return self.distribution.log_prob(value) + transform.log_abs_det_jacobian(unconstrained, value)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Standard values. They come in batches of one size, so that nothing more is compiled."""
        seeds = rng.integers(2**62, size=math.ceil(math.prod(shape) / _DRAWS))
        draws = np.concatenate([_unconstrained_draws(self.distribution, seed) for seed in seeds])
        return (draws[: math.prod(shape)].reshape(shape) - self.centre) / self.width

    @property
    def is_plain(self) -> bool:
        """Whether the unconstrained scale has the parameter's own unit."""
        return not np.isfinite(limits(self.distribution)).any()


@jax.jit
def _unconstrained_draws(distribution: Distribution, seed: Array) -> Array:
    return biject_to(distribution.support).inv(distribution.sample(jax.random.key(seed), (_DRAWS,)))
