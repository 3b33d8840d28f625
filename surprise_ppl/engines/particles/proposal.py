"""The distributions that particles are drawn from, and the importance weights of their mixture.

Most draws come from components at the target's peaks. Each is a product of tabulated densities along
whitened axes. A table can take the shape of the target's own profile, so skew and heavy tails cost little
efficiency. Its cells are equal in s, where z = sinh(sinh s), and so reach 10⁸ widths.

All draws are quasi-random. Each island shifts the digits of a Sobol sequence at random, so islands are
independent.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.numerics.arrays import total

_CELLS = 96
_END = 3.7
_CELL = 2 * _END / _CELLS
_MIDDLES = -_END + _CELL * (np.arange(_CELLS) + 0.5)
KNOTS = np.sinh(np.sinh(_MIDDLES))
LOG_CELL_LENGTHS = np.log(np.cosh(np.sinh(_MIDDLES)) * np.cosh(_MIDDLES))
# The share of draws that are spread evenly over the cells, so that no weight is unbounded.
_DEFENSIVE = 0.05


class Components(NamedTuple):
    """The first axis runs over components. A point is centre + factor⁻ᵀ·z."""

    centre: Array  # (…, d)
    factor: Array  # (…, d, d), lower triangular
    log_profile: Array  # (…, d, cells), along each axis at z = KNOTS
    hypothesis: Array  # (…, discrete coordinates), which all of its draws share

    def axes(self) -> Array:
        """(…, d, d), whose columns are the whitened axes."""
        identity = jnp.broadcast_to(jnp.eye(self.centre.shape[-1]), self.factor.shape)
        return jax.scipy.linalg.solve_triangular(self.factor, identity, lower=True, trans=1)

    def cell_probabilities(self) -> Array:
        share = _DEFENSIVE / self.centre.shape[-1]
        return (1 - share) * jax.nn.softmax(self.log_profile + LOG_CELL_LENGTHS, axis=-1) + share / _CELLS


class Product(NamedTuple):
    """Independent histograms, one for each coordinate.

    Independent latents with a few peaks each have too many joint peaks to list, and this holds them all.
    """

    edges: Array  # (…, d, cells + 1)
    probabilities: Array  # (…, d, cells)
    hypothesis: Array


class Source(NamedTuple):
    """Draws from one distribution, and its log density at points (coordinates, points)."""

    position: Array  # (coordinates, draws, islands)
    log_density: Callable[[Array], Array]


def pooled(sources: list[Source]) -> tuple[Array, Array]:
    """All draws, with the log weight −log Σₖ nₖ·qₖ(θ) of each, where source k gave nₖ draws."""
    sources = [source for source in sources if source.position.size]
    position = jnp.concatenate([source.position for source in sources], axis=1)
    points = position.reshape(len(position), -1)
    terms = [source.log_density(points) + math.log(source.position.shape[1]) for source in sources]
    return position, -functools.reduce(jnp.logaddexp, terms).reshape(position.shape[1:])


def with_hypothesis(position: Array, hypothesis: Array) -> Array:
    """The continuous coordinates, followed by the discrete ones."""
    return jnp.concatenate([position, jnp.broadcast_to(hypothesis, (len(hypothesis), *position.shape[1:]))])


def along_axes(components: Components, log_density: Callable[[Array], Array]) -> Array:
    """A function along the axes of each target's components, as (targets, per target, d, cells)."""
    points = components.centre[..., None, None] + components.axes()[..., None] * KNOTS
    hypothesis = jnp.moveaxis(components.hypothesis, 2, 0)[..., None, None]
    position = with_hypothesis(jnp.moveaxis(points, 2, 0), hypothesis)
    return log_density(position.reshape(*position.shape[:2], -1)).reshape(position.shape[1:])


@functools.cache
def _sobol_bits(dimensions: int, count: int) -> np.ndarray:
    from scipy.stats import qmc  # This takes half a second, and only particles need it.

    points = qmc.Sobol(dimensions, bits=32, rng=0).random_base2(int(np.ceil(np.log2(count))))[:count]
    return (points.T * 2.0**32).astype(np.uint32)


def _uniform(key: Array, owners: Array | np.ndarray, bits: Array | np.ndarray, islands: int) -> Array:
    """Numbers in (0, 1), as (groups, d, draws × islands). Groups with one owner share their shifts."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, owners)
    shifts = jax.vmap(lambda own: jax.random.bits(own, (bits.shape[-2], 1, islands), jnp.uint32))(keys)
    uniform = ((bits[..., None] ^ shifts).astype(float) + 0.5) * 2.0**-32
    return jnp.minimum(uniform, 1 - jnp.finfo(uniform.dtype).epsneg).reshape(*uniform.shape[:2], -1)


def _cells(probabilities: Array, uniform: Array) -> tuple[Array, Array]:
    """The inverse of a histogram's distribution function: the cell, and how far into it."""
    below = jnp.cumsum(probabilities, axis=-1) - probabilities
    cell = jax.vmap(jax.vmap(jnp.searchsorted))(below, uniform) - 1
    within = (uniform - jnp.take_along_axis(below, cell, -1)) / jnp.take_along_axis(probabilities, cell, -1)
    return cell, jnp.clip(within, 1e-6, 1 - 1e-6)


def _mixture[Parts: (Components, Product)](
    parts: Parts, drawn: Array, owners: Any, islands: int, log_density: Callable[[Parts, Array], Array]
) -> Source:
    """`drawn` is (groups, d, draws × islands), and `owners` says which part gave each group."""
    dimensions = drawn.shape[1]
    position = with_hypothesis(drawn.swapaxes(0, 1), parts.hypothesis[owners].T[..., None])
    shares = jnp.bincount(owners, length=len(parts.hypothesis)) / len(owners)

    def log_mixture(points: Array) -> Array:
        def added(so_far: Array, part: Parts, share: Array) -> Array:
            own = log_density(part, points[:dimensions]) + jnp.log(share)
            agrees = (points[dimensions:] == part.hypothesis[:, None]).all(axis=0)
            return jnp.logaddexp(so_far, jnp.where(agrees, own, -jnp.inf))

        def add(so_far: Array, row: tuple[Parts, Array]) -> tuple[Array, None]:
            return lax.cond(row[1] > 0, added, lambda *_: so_far, so_far, *row), None

        return lax.scan(add, jnp.full(points.shape[1], -jnp.inf), (parts, shares))[0]

    return Source(position.reshape(len(position), -1, islands), log_mixture)


def allocate(shares: Array, groups: int) -> tuple[Array, Array]:
    """Divide each target's equal groups of draws among its components, by the Sainte-Laguë method.

    The first groups go to the components in turn, and the rest in proportion to the root of the share.
    Returns the component of each group, and its rank among that component's groups.
    """
    priority = jnp.sqrt(shares)[..., None] / (np.arange(groups) + 0.5)
    priority = priority.at[..., 0].add(2 * (shares > 0))
    return jnp.divmod(lax.top_k(priority.reshape(len(shares), -1), groups)[1], groups)


def from_tables(
    components: Components, key: Array, count: int, islands: int, groups: tuple[Array, Array] | None = None
) -> Source:
    """Draws from the targets' components, in equal numbers unless `groups` from `allocate` says otherwise."""
    targets, size, dimensions = components.centre.shape
    flat = jax.tree.map(lambda part: part.reshape(targets * size, *part.shape[2:]), components)
    if groups is None:
        owners, bits = (
            jnp.arange(targets * size),
            jnp.asarray(_sobol_bits(dimensions, count // targets // size)),
        )
    else:
        owners = (groups[0] + size * jnp.arange(targets)[:, None]).ravel()
        blocks = _sobol_bits(dimensions, count // targets).reshape(dimensions, groups[1].shape[1], -1)
        bits = jnp.asarray(blocks.swapaxes(0, 1))[groups[1].ravel()]
    cell, within = _cells(flat.cell_probabilities()[owners], _uniform(key, owners, bits, islands))
    whitened = jnp.sinh(jnp.sinh(-_END + _CELL * (cell + within)))
    drawn = flat.centre[owners][..., None] + flat.axes()[owners] @ whitened
    normalised = flat._replace(log_profile=jnp.log(flat.cell_probabilities() / _CELL))
    return _mixture(normalised, drawn, owners, islands, _log_table)


def _log_table(component: Components, points: Array) -> Array:
    """Here the component's profile is its log density in s."""
    whitened = component.factor.T @ (points - component.centre[:, None])
    size, root = jnp.abs(whitened), jnp.sqrt(1 + whitened**2)
    once = jnp.log(size + root)
    root_once = jnp.sqrt(1 + once**2)
    cell = jnp.floor((jnp.sign(whitened) * jnp.log(once + root_once) + _END) / _CELL)
    height = jnp.take_along_axis(component.log_profile, jnp.clip(cell, 0, _CELLS - 1).astype(jnp.int32), -1)
    terms = jnp.where((cell >= 0) & (cell < _CELLS), height - jnp.log(root * root_once), -jnp.inf)
    return total(terms) + jnp.log(jnp.diagonal(component.factor)).sum()


def from_cauchy(components: Components, key: Array, count: int, islands: int) -> Source:
    """Draws from a multivariate Cauchy about each component.

    Tables reach far along one axis at a time. These draws go far along several at once, where much of a
    moment can lie: a large variance, for instance, goes with a mean far from the centre.
    """
    size, dimensions = components.centre.shape
    owners = jnp.arange(size)
    normal = jax.scipy.special.ndtri(
        _uniform(key, owners, _sobol_bits(dimensions + 1, count // size), islands)
    )
    whitened = normal[:, 1:] / jnp.maximum(jnp.abs(normal[:, :1]), 1e-9)
    drawn = components.centre[..., None] + components.axes() @ whitened
    return _mixture(components, drawn, owners, islands, _log_cauchy)


def _log_cauchy(component: Components, points: Array) -> Array:
    half = (len(points) + 1) / 2
    constant = math.lgamma(half) - half * math.log(math.pi) + jnp.log(jnp.diagonal(component.factor)).sum()
    return constant - half * jnp.log1p(
        total((component.factor.T @ (points - component.centre[:, None])) ** 2)
    )


def from_product(product: Product, key: Array, count: int, islands: int) -> Source:
    size, dimensions, _ = product.edges.shape
    owners = jnp.arange(size)
    uniform = _uniform(key, owners, _sobol_bits(dimensions, count // size), islands)
    cell, within = _cells(product.probabilities, uniform)
    low, high = (jnp.take_along_axis(product.edges, cell + side, -1) for side in (0, 1))
    return _mixture(product, low + within * (high - low), owners, islands, _log_product)


def _log_product(product: Product, points: Array) -> Array:
    heights = jnp.where(product.probabilities > 0, product.probabilities / jnp.diff(product.edges), 0)
    cell = jax.vmap(jnp.searchsorted)(product.edges, points)
    return total(jnp.take_along_axis(jnp.log(jnp.pad(heights, [(0, 0), (1, 1)])), cell, -1))
