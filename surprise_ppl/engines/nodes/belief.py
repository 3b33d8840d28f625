"""A belief as values on nodes, and integrals against it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.nodes.regimes import Regimes, Shares
from surprise_ppl.engines.nodes.space import floored
from surprise_ppl.numerics.arrays import total
from surprise_ppl.numerics.circle import wrapped

# An integrand with more than this share per unit at the rim grows there, or does not fall.
CLEARLY_DIVERGENT = 2e-3


class Nodes(NamedTuple):
    """All but `position` have the axes (rows, columns, islands)."""

    position: Array  # coordinates first
    log_volume: Array  # the quadrature weight, on the sites as the model declares them
    log_prior: Array
    rim: Array  # at the edge of the nodes' reach, 1/width; elsewhere 0


class Ceilings(NamedTuple):
    """Bounds on the log densities beside each node, which exceed their values where a peak is hidden."""

    belief: Array
    prior: Array
    steepness: Array  # (axes, boxes, 1), which says along which axis the prior's peaks are hidden


class NodeBelief(NamedTuple):
    nodes: Nodes
    log_density: Array  # not normalised
    history: Any  # a History, or Regimes
    layout: Any  # how the engine placed the nodes
    ceilings: Ceilings | None = None  # kept by the grid

    def shares(self) -> Shares:
        """Under Regimes, `log_density` leaves the pending hazards out. These multiply it and the prior."""
        parts = self.log_density, self.nodes.log_prior
        wholes = (jnp.exp(weighted(self.nodes, part).log_normaliser) for part in parts)
        return Shares(*(share / whole for share, whole in zip(self.history.pending, wholes, strict=True)))

    def log_present(self, ceiling: bool = False) -> Array:
        """The log density, or its ceiling, with any pending hazards applied."""
        own, prior = (
            self.ceilings[:2] if ceiling and self.ceilings else (self.log_density, self.nodes.log_prior)
        )
        return floored(self.shares().log_mixture(own, prior)) if isinstance(self.history, Regimes) else own


class Weighted(NamedTuple):
    """A density, normalised on the nodes."""

    log_density: Array
    mass: Array
    log_normaliser: Array


def integral(values: Array) -> Array:
    """The sum over the two node axes. Axes before them are kept."""
    return total(total(jnp.moveaxis(values, (-3, -2), (0, 1))))


def weighted(nodes: Nodes, log_density: Array) -> Weighted:
    log_mass = log_density + nodes.log_volume
    peak = jax.lax.stop_gradient(jax.lax.optimization_barrier(log_mass).max(axis=0).max(axis=0))
    mass = jnp.exp(log_mass - peak)
    whole = integral(mass)
    log_normaliser = peak + jnp.log(whole)
    return Weighted(log_density - log_normaliser, mass * (1 / whole), log_normaliser)


def times(mass: Array, values: Array) -> Array:
    """Values may have overflowed where there is no mass."""
    return mass * jnp.where(mass > 0, values, 0)


def rim_tolerance(like: Array) -> float:
    return 4e-7 if like.dtype.itemsize == 8 else 1e-3


def rim_share(nodes: Nodes, integrand: Array) -> Array:
    """About how much of the integral lies beyond the nodes' reach."""
    size = jnp.abs(jax.lax.stop_gradient(integrand))
    return integral(size * nodes.rim) / jnp.maximum(integral(size), jnp.finfo(size.dtype).tiny)


def expectation(nodes: Nodes, mass: Array, values: Array) -> Array:
    """Infinite if the integral diverges, and NaN if it converges too slowly to tell."""
    integrand = times(mass, values)
    result, share = integral(integrand), rim_share(nodes, integrand)
    one_signed = jnp.abs(result) > 0.99 * integral(jnp.abs(integrand))
    beyond = jnp.where(
        (share > CLEARLY_DIVERGENT) & one_signed, jnp.inf * jnp.sign(jax.lax.stop_gradient(result)), jnp.nan
    )
    return jnp.where(share > rim_tolerance(mass), beyond, result)


def circular_moments(mass: Array, angles: Array, period: Array, low: Array) -> tuple[Array, Array]:
    """The mean direction and the circular sd, in the angles' unit. `mass` need not sum to one."""
    per_unit = 2 * jnp.pi / period
    radians = angles * per_unit[..., None, None, :]
    cosine, sine = integral(times(mass, jnp.cos(radians))), integral(times(mass, jnp.sin(radians)))
    # Islands are averaged later, so they must all lie on the same side of the cut.
    pooled = jnp.arctan2(
        *jax.lax.stop_gradient((sine.mean(axis=-1, keepdims=True), cosine.mean(axis=-1, keepdims=True)))
    )
    length = jnp.hypot(cosine, sine)
    has_direction = length > 1e-7
    direction = jnp.where(has_direction, jnp.arctan2(sine, jnp.where(has_direction, cosine, 1)), pooled)
    # A uniform belief has no direction; it is given the middle of the range.
    centre = jnp.where(has_direction, wrapped(pooled / per_unit, period, low), low + period / 2)
    mean = centre + wrapped(direction - pooled, 2 * jnp.pi, -jnp.pi) / per_unit
    shortfall = integral(times(mass, 2 * jnp.sin((radians - direction[..., None, None, :]) / 2) ** 2))
    sd = jnp.sqrt(-2 * jnp.log1p(-jnp.where(has_direction, shortfall, 0.5))) / per_unit
    return mean, jnp.where(has_direction, sd, jnp.inf)
