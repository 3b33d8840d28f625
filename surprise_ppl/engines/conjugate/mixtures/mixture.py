"""A mixture of conjugate beliefs, and keeping it small."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.conjugate.pairing import Belief
from surprise_ppl.numerics.arrays import cheap_total, held, least, select, total
from surprise_ppl.numerics.special import off_zero

_YOUNGER, _OLDER = slice(None, -1), slice(1, None)  # of each pair of neighbours
_ALL_REPRESENTED = 12  # components
_BAND = 1.4  # the ratio of ages within which components are alike, unless one of them is negligible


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
    """A value for each component and lane, shaped to broadcast against a leaf."""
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
