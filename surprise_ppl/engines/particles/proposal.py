"""The distributions that particles are drawn from, and the importance weights of their mixture.

Most draws come from components at the target's peaks. Each is a product of tabulated densities along
whitened axes. A table can take the shape of the target's own profile, so skew and heavy tails cost little
efficiency. Its cells are equal in s, where z = sinh(sinh s), and so reach 10⁸ widths.

All draws are quasi-random. Each island shifts the digits of a Sobol sequence at random, so islands are
independent.

For targets that their peaks don't describe, components come from tempered SMC and a mixture fit.

The population only shapes the proposal. The estimates still come from exact importance weights, so
they stay unbiased by any error here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.engines.nodes.filtering import Targets
from surprise_ppl.engines.nodes.history import with_slope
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


POPULATION = 512
_KEPT_SHARE = 0.5  # of the effective sample size, at each stage
_MOST_STAGES = 60
_MOVES, _LEAPS = 3, 5
_FITTING_ROUNDS = 12
_TAIL_DEGREES = 6


class _Population(NamedTuple):
    position: Array  # (d, targets, points)
    temperature: Array  # (targets, 1), from 0 at the prior to 1 at the target
    step_size: Array
    stage: Array


def temper(targets: Targets, prior_draws: Array, key: Array) -> Array:
    """Equally weighted points from each target, led there from the prior."""
    count = len(targets.belief)

    def advance(population: _Population) -> _Population:
        position, temperature, step_size, stage = population
        resampling, moving = jax.random.split(jax.random.fold_in(key, stage))
        log_ratio = targets.log_density(position) - targets.log_prior(position)
        rise = _largest_rise(log_ratio, 1 - temperature)
        index = jax.vmap(resample, (0, 0, None))(
            jax.random.split(resampling, count), rise * log_ratio, POPULATION
        )
        position, temperature = jnp.take_along_axis(position, index[None], -1), temperature + rise
        position, step_size = _hamiltonian_moves(targets, temperature, position, step_size, moving)
        return _Population(position, temperature, step_size, stage + 1)

    position = jnp.broadcast_to(prior_draws[:, None], (len(prior_draws), count, POPULATION))
    start = _Population(position, jnp.zeros((count, 1)), jnp.full((count, 1), 0.3), jnp.asarray(0))
    return lax.while_loop(
        lambda p: (p.temperature < 1 - 1e-6).any() & (p.stage < _MOST_STAGES), advance, start
    ).position


def resample(key: Array, log_weights: Array, count: int) -> Array:
    """Systematic resampling."""
    marks = (jnp.arange(count) + jax.random.uniform(key)) / count
    return jnp.minimum(jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights)), marks), len(log_weights) - 1)


def _largest_rise(log_ratio: Array, remaining: Array) -> Array:
    rises = remaining * 0.7 ** np.arange(80)
    weights = jax.nn.softmax(rises[..., None] * log_ratio[:, None], axis=-1)
    enough = 1 / (weights**2).sum(axis=-1) >= _KEPT_SHARE * POPULATION
    return jnp.where(enough, rises, rises[:, -1:]).max(axis=-1, keepdims=True)


def _covariance(points: Array, weights: Array) -> tuple[Array, Array]:
    """Points are (…, count, d), and weights (…, count) sum to one."""
    mean = (weights[..., None] * points).sum(axis=-2)
    deviation = points - mean[..., None, :]
    return mean, (weights[..., None] * deviation).mT @ deviation


def _spread(points: Array) -> Array:
    covariance = _covariance(points, jnp.full(points.shape[:-1], 1 / POPULATION))[1]
    return covariance * (1 + 1e-5 * jnp.eye(points.shape[-1])) + 1e-30 * jnp.eye(points.shape[-1])


def _hamiltonian_moves(
    targets: Targets, temperature: Array, position: Array, step_size: Array, key: Array
) -> tuple[Array, Array]:
    """The belief's replay can't be differentiated in reverse, as NumPyro's kernels would need."""
    factor = jnp.linalg.cholesky(_spread(jnp.moveaxis(position, 0, -1)))

    def tempered(at: Array) -> tuple[Array, Array]:
        ends = zip(targets.log_density_and_slope(at), with_slope(targets.log_prior, at), strict=True)
        height, slope = (temperature * target + (1 - temperature) * prior for target, prior in ends)
        return height, jnp.einsum("tij,itp->jtp", factor, slope)

    def move(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        start, step_size = state
        keys = jax.random.split(key, 3)
        momentum = jax.random.normal(keys[0], start.shape)
        # Widely varied steps let some points move in a narrow neck and others in a wide mouth.
        size = step_size * jnp.exp(jax.random.uniform(keys[1], start.shape[1:], minval=-2, maxval=1))

        def leap(
            state: tuple[Array, Array, Array], length: Array
        ) -> tuple[tuple[Array, Array, Array], Array]:
            at, momentum, force = state
            momentum += 0.5 * length * size * force
            at += length * size * jnp.einsum("tij,jtp->itp", factor, momentum)
            height, force = tempered(at)
            momentum += 0.5 * length * size * force
            return (at, momentum, force), height - 0.5 * (momentum**2).sum(axis=0)

        # The first leap has no length, and only finds the starting force and energy.
        lengths = jnp.asarray([0.0] + [1.0] * _LEAPS)
        (end, _, _), log_joint = lax.scan(leap, (start, momentum, jnp.zeros_like(start)), lengths)
        accepted = jnp.log(jax.random.uniform(keys[2], size.shape)) < log_joint[-1] - log_joint[0]
        step_size *= jnp.exp(accepted.mean(axis=-1, keepdims=True, dtype=float) - 0.7)
        return (jnp.where(accepted, end, start), step_size), None

    return lax.scan(move, (position, step_size), jax.random.split(key, _MOVES))[0]


def fit_mixture(position: Array, count: int) -> Components:
    """`count` components for each target, by EM for Gaussians, and then given Student-t tails."""
    points = jnp.moveaxis(position, 0, -1)[:, None]
    dimensions, whole = len(position), _spread(points)

    def refit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        mean, covariance = state
        log_density = jax.scipy.stats.multivariate_normal.logpdf(
            points, mean[:, :, None], covariance[:, :, None]
        )
        share = jax.nn.softmax(log_density, axis=1) + 1e-9
        size = share.sum(axis=-1, keepdims=True)
        mean, own = _covariance(points, share / size)
        trust = (size / (size + dimensions))[..., None]
        return (mean, trust * own + (1 - trust) * (own * jnp.eye(dimensions) + 0.01 * whole)), None

    start = (
        points[:, 0, :: POPULATION // count],
        jnp.broadcast_to(whole, (len(points), count, *whole.shape[-2:])),
    )
    (mean, covariance), _ = lax.scan(refit, start, length=_FITTING_ROUNDS)
    profile = -(_TAIL_DEGREES + 1) / 2 * jnp.log1p(KNOTS**2 / _TAIL_DEGREES)
    factor = jnp.linalg.cholesky(jnp.linalg.inv(covariance))
    return Components(mean, factor, jnp.broadcast_to(profile, (*mean.shape, len(KNOTS))), mean[..., :0])
