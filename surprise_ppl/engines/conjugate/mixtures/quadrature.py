"""What a mixture has no closed form for, by quadrature on panels that fan out from every component."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.engines.conjugate.families.lines import Line
from surprise_ppl.engines.conjugate.mixtures.mixture import Mixture
from surprise_ppl.engines.conjugate.pairing import Belief
from surprise_ppl.numerics.panels import fanned, panel_rule
from surprise_ppl.numerics.series import log_weights, off_zero

MOST_LINES = 2
# In widths. A concentration of 0.001 gives log odds a tail of 10⁴.
_REACHES = np.array([1, 2, 3, 4.5, 6.5, 9, 14, 25, 60, 200, 700, 2500, 1e4, 4e4])
_ORDERS = {1: 10, 2: 6}


def overlap_loss(mixture: Mixture) -> Array:
    """Σ wₖ·KL(component k ‖ mixture): what the mixture's entropy exceeds the mean of theirs by."""
    if len(mixture.weights) == 1:
        return jnp.zeros_like(mixture.weights[0])

    def in_lane(one: tuple[list[Array], Array]) -> Array:
        log_masses, weights = one
        own = sum((jnp.exp(of_line) * of_line).sum(axis=-1) for of_line in log_masses)
        return jnp.maximum(weights @ own - _sum_on_nodes(lambda whole: jnp.exp(whole) * whole, one), 0)

    return _lane_by_lane(in_lane, [mixture])


def divergence(first: Mixture, second: Mixture) -> Array:
    def in_lane(*both: tuple[list[Array], Array]) -> Array:
        return jnp.maximum(_sum_on_nodes(lambda one, other: jnp.exp(one) * (one - other), *both), 0)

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


def _sum_on_nodes(integrand: Callable[..., Array], *mixtures: tuple[list[Array], Array]) -> Array:
    """`integrand` gets each mixture's log mass at the nodes, in two dimensions a row at a time."""

    @jax.checkpoint
    def of_row(*offsets: Array) -> Array:
        wholes = (
            jax.nn.logsumexp(log_weights(weights)[:, None] + offset[:, None] + log_masses[-1], axis=0)
            for (log_masses, weights), offset in zip(mixtures, offsets, strict=True)
        )
        return integrand(*wholes).sum()

    if len(mixtures[0][0]) == 1:
        return of_row(*(jnp.zeros_like(weights) for _, weights in mixtures))
    return lax.map(lambda row: of_row(*row), [log_masses[0].T for log_masses, _ in mixtures]).sum()
