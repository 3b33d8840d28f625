"""The highest peak of a mixture.

At any point, weigh the components by how much of the density there is theirs. The mode of their product
under those weights lies higher (it is a step of EM), so repeating that climbs to a peak.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.conjugate.encounter import about
from surprise_ppl.engines.conjugate.mixtures.mixture import Mixture, along
from surprise_ppl.engines.conjugate.pairing import Belief, Pairing
from surprise_ppl.numerics.arrays import total
from surprise_ppl.numerics.special import log_weights

_MOST_STEPS = 5000
_STEPS_FOR_GRADIENT = 30


def at_the_peak(pairing: Pairing, mixture: Mixture, gradients: bool) -> Belief:
    """A single density whose mode is the mixture's."""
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
