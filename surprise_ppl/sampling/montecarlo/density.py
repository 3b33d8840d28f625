"""An unnormalised density over a space: a weighted sum of log terms."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from surprise_ppl.sampling.montecarlo.traced import Traced, in_chunks


class Density(NamedTuple):
    """Densities that differ only in their `powers` share all compiled code."""

    terms: Traced  # of a point, as (configurations, terms)
    powers: np.ndarray

    def at(self, point: Array) -> Array:
        """The log density with the discrete sites summed out, as a JAX function."""
        logs = _weighted(jnp, self.terms(point), self.powers)
        return logs[0] if len(logs) == 1 else jax.nn.logsumexp(logs)

    def log_joint(self, points: np.ndarray) -> np.ndarray:
        """The log density in each configuration, on a last axis in place of the coordinates."""
        rows = points.reshape(np.prod(points.shape[:-1], dtype=int), points.shape[-1])
        with np.errstate(invalid="ignore", over="ignore"):
            logs = _weighted(np, self.terms.each(rows), self.powers)
        return np.where(np.isnan(logs), -np.inf, logs).reshape(*points.shape[:-1], -1)

    def log(self, points: np.ndarray) -> np.ndarray:
        logs = self.log_joint(points)
        return logs[..., 0] if logs.shape[-1] == 1 else logsumexp(logs, axis=-1)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return in_chunks(functools.partial(_gradients, self), points, self.terms.rows_at_once())

    def derivatives(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian of the log density at each point."""
        size = self.terms.rows_at_once(copies=max(16, points.shape[-1]))
        return in_chunks(functools.partial(_derivatives, self), points, size)


def _weighted(arrays: Any, terms: Any, powers: Any) -> Any:
    return (arrays.where(powers != 0, terms, 0) * powers).sum(axis=-1)


@jax.jit
def _gradients(density: Density, points: Array) -> Array:
    return jax.vmap(jax.grad(density.at))(points)


@jax.jit
def _derivatives(density: Density, points: Array) -> tuple[Array, Array]:
    def gradient_twice(point: Array) -> tuple[Array, Array]:
        gradient = jax.grad(density.at)(point)
        return gradient, gradient

    hessians, gradients = jax.vmap(jax.jacfwd(gradient_twice, has_aux=True))(points)
    return gradients, hessians
