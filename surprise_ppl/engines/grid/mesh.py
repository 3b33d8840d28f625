"""Boxes that tile the latent space, each with a tensor of Gauss–Lobatto nodes.

Boxes live in a warped coordinate s, with u = centre + scale·sinh(sinh s). That is linear near the prior,
and reaches 10³² of its widths in a few halvings. Lobatto nodes lie on the faces, so no peak or jump can
hide between two boxes.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

from surprise_ppl.engines.nodes.space import Space

# How far a coordinate can go before the site's value overflows or rounds onto its bound.
_REACH = {8: {"real": 1e32, "half": 300.0, "bounded": 36.0}, 4: {"real": 1e7, "half": 30.0, "bounded": 15.0}}


class Rule(NamedTuple):
    """On the unit interval."""

    points: np.ndarray
    weights: np.ndarray
    roughness: np.ndarray  # It takes weighted values to their two highest Legendre coefficients.


@functools.cache
def lobatto(order: int) -> Rule:
    top = legendre.Legendre.basis(order - 1)
    points = np.concatenate([[-1], np.sort(top.deriv().roots().real), [1]])
    weights = 1 / (order * (order - 1) * top(points) ** 2)
    return Rule(
        (points + 1) / 2, weights, np.linalg.inv(legendre.legvander(points, order - 1))[-2:] / weights
    )


class Frame(NamedTuple):
    """For each continuous coordinate, the warp and the ends of its range in s."""

    centre: Array
    scale: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, space: Space, draws: Array) -> Frame:
        """Centred on quantiles, since heavy tails may have no moments."""
        reach = np.array([_REACH[draws.dtype.itemsize][extent] for extent in space.extents])
        real = np.array([extent == "real" for extent in space.extents], bool)
        draws = jnp.where(real[:, None], draws, jnp.clip(draws, -reach[:, None] / 2, reach[:, None] / 2))
        lower, centre, upper = jnp.nan_to_num(jnp.nanquantile(draws, jnp.array([0.16, 0.5, 0.84]), axis=1))
        scale = jnp.where(upper > lower, 1.5 * (upper - lower), 1)
        ends = (jnp.where(real, side * reach, (side * reach - centre) / scale) for side in (-1, 1))
        return cls(centre, scale, *(jnp.arcsinh(jnp.arcsinh(end)) for end in ends))


class Mesh(NamedTuple):
    """A pool of boxes on the last axis, of which some are in use."""

    frame: Frame
    low: Array
    high: Array
    hypothesis: Array  # the discrete coordinates
    used: Array
    stale: Array  # The box's nodes have yet to be evaluated.

    @classmethod
    def roots(cls, space: Space, frame: Frame, size: int) -> Mesh:
        """One box for each combination of the discrete coordinates."""
        count = math.prod(space.choices)
        hypotheses = np.indices(space.choices, float).reshape(len(space.choices), count)
        low, high = (jnp.broadcast_to(end[:, None], (len(end), size)) for end in (frame.low, frame.high))
        used = jnp.arange(size) < count
        return cls(frame, low, high, jnp.pad(hypotheses, ((0, 0), (0, size - count))), used, used)

    @property
    def width(self) -> Array:
        return self.high - self.low

    def split(self, chosen: Array, axis: Array) -> Mesh:
        """Halve the chosen boxes, as far as there is room."""
        size = len(self.used)
        rank = jnp.cumsum(chosen) - 1
        chosen &= rank < (~self.used).sum()
        twin = jnp.where(chosen, jnp.nonzero(~self.used, size=size)[0][rank], size)
        along, middle = chosen & (jnp.arange(len(self.low))[:, None] == axis), (self.low + self.high) / 2
        return self._replace(
            low=self.low.at[:, twin].set(jnp.where(along, middle, self.low), mode="drop"),
            high=jnp.where(along, middle, self.high).at[:, twin].set(self.high, mode="drop"),
            hypothesis=self.hypothesis.at[:, twin].set(self.hypothesis, mode="drop"),
            used=self.used.at[twin].set(True, mode="drop"),
            stale=(self.stale | chosen).at[twin].set(True, mode="drop"),
        )

    def excess_width(self, other: Mesh, among: Array, touching: bool) -> Array:
        """How many times wider each box is, along each axis, than the boxes of `other` that it meets."""
        overlap = jnp.minimum(self.high[:, None], other.high[..., None]) - jnp.maximum(
            self.low[:, None], other.low[..., None]
        )
        meets = (overlap >= 0 if touching else overlap > 0).all(axis=0) & among[:, None] & self.used
        meets &= (self.hypothesis[:, None] == other.hypothesis[..., None]).all(axis=0)
        return self.width * jnp.where(meets, 1 / other.width[..., None], 0).max(axis=1)

    def nodes(self, space: Space, order: int, boxes: Array) -> tuple[Array, Array, Array]:
        """The position, log quadrature weight and rim of these boxes' nodes, as (…, nodes, boxes, 1)."""
        rule, dimensions = lobatto(order), len(self.low)
        index = np.array(list(itertools.product(range(order), repeat=dimensions)), int).T[..., None]
        low, high = self.low[:, None, boxes], self.high[:, None, boxes]
        centre, scale, first, last = (part[:, None, None] for part in self.frame)
        warped = low + (high - low) * rule.points[index]
        spans = (high - low) * rule.weights[index] * jnp.cosh(warped)
        lengths = spans * scale * jnp.cosh(jnp.sinh(warped))
        # Tails are judged on the scale where a power law falls exponentially.
        real = np.array([extent == "real" for extent in space.extents], bool)[:, None, None]
        at_rim = ((index == 0) & (low == first)) | ((index == order - 1) & (high == last))
        rim = jnp.where(at_rim, 1 / jnp.where(real, spans, lengths), 0).sum(axis=0)
        discrete = jnp.broadcast_to(self.hypothesis[:, None, boxes], (len(self.hypothesis), *rim.shape))
        position = jnp.concatenate([centre + scale * jnp.sinh(jnp.sinh(warped)), discrete])
        return position[..., None], jnp.log(lengths).sum(axis=0)[..., None], rim[..., None]
