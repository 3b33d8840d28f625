"""A mixture of conjugate beliefs: keeping it small, finding its mode, and integrating against it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.engines.conjugate.exact import about
from surprise_ppl.engines.conjugate.family import Belief, Line, Pairing
from surprise_ppl.numerics.arrays import cheap_total, fanned, held, least, panel_rule, select, total
from surprise_ppl.numerics.special import log_weights, off_zero

_YOUNGER, _OLDER = slice(None, -1), slice(1, None)  # of each pair of neighbours
_ALL_REPRESENTED = 12  # Up to this many components, each one represents itself.
_BAND = 1.4  # Components whose ages are within this ratio are alike, unless one is negligible.


class Mixture(NamedTuple):
    """Components lie on a first axis, the youngest first."""

    components: Belief
    weights: Array

    def each[Result](self, compute: Callable[[Belief], Result]) -> Result:
        return jax.vmap(compute)(self.components)

    def part(self, index: Any) -> Mixture:
        return _part(self, index)

    def average(self, values: Array) -> Array:
        """A component of no weight may have an infinite moment."""
        weights = along(self.weights, values)
        return cheap_total(weights * jnp.where((weights == 0) & jnp.isinf(values), 0, values))

    def representatives(self) -> Belief:
        """A few components that between them show where all lie: the heaviest in each band of ages."""
        count = len(self.weights)
        if count <= _ALL_REPRESENTED:
            return self.components
        edges = np.unique(np.minimum(np.ceil(_BAND ** np.arange(np.log(count) / np.log(_BAND) + 1)), count))
        bands = zip([0, *edges[:-1].astype(int)], edges.astype(int), strict=True)
        chosen = jnp.stack([start + self.weights[start:end].argmax(axis=0) for start, end in bands])
        return jax.tree.map(lambda leaf: jnp.take_along_axis(leaf, along(chosen, leaf), 0), self.components)


def along(values: Array, like: Array) -> Array:
    """A value for each component and sequence, shaped to broadcast against a leaf."""
    return values.reshape(len(values), *[1] * (like.ndim - 2), values.shape[-1])


def with_one_merged(mixture: Mixture) -> Mixture:
    """Merge the two components, adjacent in age, whose merger loses least.

    The loss is the weighted growth in spread. For Gaussians that is the bound of Runnalls (2007) on the KL
    divergence from the mixture to the smaller one.
    """
    younger, older = mixture.part(_YOUNGER), mixture.part(_OLDER)
    moments = mixture.each(lambda belief: belief.density.moments(belief.origin))
    weights = younger.weights + older.weights
    pooled = jax.vmap(type(moments).merged)(
        *(_part(moments, side) for side in (_YOUNGER, _OLDER)), held(older.weights / off_zero(weights))
    )
    merged = Mixture(jax.vmap(lambda one: Belief(*one.matched()))(pooled), weights)
    if len(weights) == 1:
        return merged

    def spreads(of: Any, weights: Array) -> Array:
        return held(jax.lax.stop_gradient(weights * jax.vmap(lambda one: total(one.log_spread()))(of)))

    apart = spreads(moments, mixture.weights)
    cheapest = least(spreads(pooled, weights) - apart[_YOUNGER] - apart[_OLDER])
    return jax.vmap(
        lambda place, one, both, other: select(place < cheapest, one, select(place == cheapest, both, other))
    )(jnp.arange(len(weights)), younger, merged, older)


def _part[Tree](tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


_MOST_STEPS = 5000
_STEPS_FOR_GRADIENT = 30


def at_the_peak(pairing: Pairing, mixture: Mixture, gradients: bool) -> Belief:
    """A single density whose mode is the mixture's highest peak.

    At any point, weigh the components by how much of the density there is theirs. The mode of their product
    under those weights lies higher (it is a step of EM), so repeating that climbs to a peak.
    """
    origin = mixture.components.origin
    origin = None if origin is None else lax.stop_gradient(mixture.average(origin))

    def densities(components: Belief) -> Any:
        return jax.vmap(lambda belief: pairing.bounded(about(belief, origin)))(components)

    def step(of: tuple[Any, Array], here: Any) -> tuple[Any, Array, Array]:
        parts, weights = of
        heights = log_weights(weights) + jax.vmap(
            lambda part: total(pairing.log_density_at_mode(part, here))
        )(parts)
        shares = jax.nn.softmax(heights, axis=0)
        pooled = jax.tree.map(lambda leaf: (along(shares, leaf) * leaf).sum(axis=0), parts)
        return pooled, shares, jax.nn.logsumexp(heights, axis=0)

    whole = densities(mixture.components), mixture.weights
    frozen, starts = lax.stop_gradient((whole, densities(mixture.representatives())))
    from_each = jax.vmap(lambda here: step(frozen, here))
    resolution = float(jnp.finfo(mixture.weights.dtype).eps) ** 0.7

    def climb(state: tuple[tuple[Any, Array, Array], Array, Array]) -> Any:
        (here, shares, _), _, steps = state
        moved = from_each(here)
        return moved, (jnp.abs(moved[1] - shares) > resolution).any(), steps + 1

    first = from_each(starts), jnp.asarray(True), jnp.asarray(0)
    (peaks, _, heights), _, _ = lax.while_loop(
        lambda state: state[1] & (state[2] < _MOST_STEPS), climb, first
    )
    highest = heights.argmax(axis=0, keepdims=True)
    peak = jax.tree.map(lambda leaf: jnp.take_along_axis(leaf, along(highest, leaf), 0)[0], peaks)
    if gradients:
        peak = lax.fori_loop(0, _STEPS_FOR_GRADIENT, lambda _, here: step(whole, here)[0], peak)
    return Belief(peak, origin)


MOST_LINES = 2
# In widths. A concentration of 0.001 gives log odds a tail of 10⁴.
_REACHES = np.array([1, 2, 3, 4.5, 6.5, 9, 14, 25, 60, 200, 700, 2500, 1e4, 4e4])
_ORDERS = {1: 10, 2: 6}


def overlap_loss(mixture: Mixture) -> Array:
    """Σ wₖ·KL(component k ‖ mixture): what the mixture's entropy exceeds the mean of theirs by."""
    if len(mixture.weights) == 1:
        return jnp.zeros_like(mixture.weights[0])

    def of_sequence(one: tuple[list[Array], Array]) -> Array:
        (log_masses, weights), whole = one, _log_whole(*one)
        own = sum((jnp.exp(of_line) * of_line).sum(axis=-1) for of_line in log_masses)
        return jnp.maximum(weights @ own - held(jnp.exp(whole) * whole).sum(), 0)

    return _by_quadrature(of_sequence, [mixture])


def mixture_divergence(first: Mixture, second: Mixture) -> Array:
    def of_sequence(*both: tuple[list[Array], Array]) -> Array:
        one, other = (_log_whole(*mixture) for mixture in both)
        return jnp.maximum(held(jnp.exp(one) * (one - other)).sum(), 0)

    return _by_quadrature(of_sequence, [first, second])


def _lines(components: Belief) -> Line:
    return jax.vmap(lambda belief: belief.density.lines(belief.origin))(components)


def _by_quadrature(compute: Callable[..., Array], mixtures: Sequence[Mixture]) -> Array:
    """Integrate on panels that fan out from every component, one sequence at a time.

    `compute` gets, for each mixture, its weights and for each line the log masses (components, nodes).
    """
    guides = [_lines(mixture.representatives()) for mixture in mixtures]
    edges = jnp.concatenate([fanned(lines.centre, lines.width, _REACHES) for lines in guides], axis=1)

    @jax.checkpoint
    def of_sequence(sequence: tuple[Array, list[tuple[Line, Array]]]) -> Array:
        edges, parts = sequence
        count = edges.shape[-1]
        nodes, volumes = panel_rule(edges.reshape(-1, count), _ORDERS[count])

        def log_masses(lines: Line) -> list[Array]:
            kernel = lines.log_kernel(nodes[:, None]) + jnp.log(off_zero(volumes))[:, None]
            return list(jax.nn.log_softmax(jnp.maximum(kernel, -1e30), axis=0).T)

        return compute(*((log_masses(lines), weights) for lines, weights in parts))

    parts = [(_lines(mixture.components), mixture.weights) for mixture in mixtures]
    return lax.map(of_sequence, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (edges, parts)))


def _log_whole(log_masses: list[Array], weights: Array) -> Array:
    """A mixture's log mass at every node, or at every pair of nodes."""
    first, *others = log_masses
    first = first + log_weights(weights)[:, None]
    if not others:
        return jax.nn.logsumexp(first, axis=0)
    # The sum over components is a product of two matrices, each scaled to keep it from underflowing.
    peaks = lax.stop_gradient([part.max(axis=0) for part in (first, *others)])
    pairs = jnp.exp(first - peaks[0]).T @ jnp.exp(others[0] - peaks[1])
    return jnp.log(off_zero(pairs)) + peaks[0][:, None] + peaks[1]
