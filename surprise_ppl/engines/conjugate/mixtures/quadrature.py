"""What a mixture has no closed form for, by quadrature on panels that fan out from every component."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.engines.conjugate.families.lines import Line
from surprise_ppl.engines.conjugate.mixtures.mixture import Mixture
from surprise_ppl.engines.conjugate.pairing import Belief
from surprise_ppl.numerics.arrays import fanned, held, panel_rule
from surprise_ppl.numerics.special import log_weights, off_zero

MOST_LINES = 2
# In widths. A concentration of 0.001 gives log odds a tail of 10⁴.
_REACHES = np.array([1, 2, 3, 4.5, 6.5, 9, 14, 25, 60, 200, 700, 2500, 1e4, 4e4])
_ORDERS = {1: 10, 2: 6}


def overlap_loss(mixture: Mixture) -> Array:
    """Σ wₖ·KL(component k ‖ mixture): what the mixture's entropy exceeds the mean of theirs by."""
    if len(mixture.weights) == 1:
        return jnp.zeros_like(mixture.weights[0])

    def in_lane(one: tuple[list[Array], Array]) -> Array:
        (log_masses, weights), whole = one, _log_whole(*one)
        own = sum((jnp.exp(of_line) * of_line).sum(axis=-1) for of_line in log_masses)
        return jnp.maximum(weights @ own - held(jnp.exp(whole) * whole).sum(), 0)

    return _lane_by_lane(in_lane, [mixture])


def divergence(first: Mixture, second: Mixture) -> Array:
    def in_lane(*both: tuple[list[Array], Array]) -> Array:
        one, other = (_log_whole(*mixture) for mixture in both)
        return jnp.maximum(held(jnp.exp(one) * (one - other)).sum(), 0)

    return _lane_by_lane(in_lane, [first, second])


def _lines(components: Belief) -> Line:
    return jax.vmap(lambda belief: belief.density.lines(belief.origin))(components)


def _lane_by_lane(compute: Callable[..., Array], mixtures: Sequence[Mixture]) -> Array:
    """`compute` gets, for each mixture, its weights and for each line the log masses (components, nodes)."""
    guides = [_lines(mixture.representatives()) for mixture in mixtures]
    edges = jnp.concatenate([fanned(lines.centre, lines.width, _REACHES) for lines in guides], axis=1)

    @jax.checkpoint
    def in_lane(lane: tuple[Array, list[tuple[Line, Array]]]) -> Array:
        edges, parts = lane
        count = edges.shape[-1]
        nodes, volumes = panel_rule(edges.reshape(-1, count), _ORDERS[count])

        def log_masses(lines: Line) -> list[Array]:
            kernel = lines.log_kernel(nodes[:, None]) + jnp.log(off_zero(volumes))[:, None]
            return list(jax.nn.log_softmax(jnp.maximum(kernel, -1e30), axis=0).T)

        return compute(*((log_masses(lines), weights) for lines, weights in parts))

    parts = [(_lines(mixture.components), mixture.weights) for mixture in mixtures]
    return lax.map(in_lane, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (edges, parts)))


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
