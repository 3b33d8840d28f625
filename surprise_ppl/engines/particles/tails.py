"""Whether the scaled likelihood, or a divergence that involves it, fails to be finite.

Draws can't show that: they would give a plausible number. So the densities are followed along their
axes, out to 10⁸ widths. This is a numerical check, not a proof.
"""

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import Demands
from surprise_ppl.engines.nodes.space import is_ruled_out
from surprise_ppl.engines.nodes.targets import Targets
from surprise_ppl.engines.particles.proposal import LOG_CELL_LENGTHS, Components, along_axes
from surprise_ppl.numerics.newton import ridge


def examine_tails(main: Components, others: Targets, demands: Demands) -> tuple[Array, Array]:
    """`main` has the chief components of the belief and the scaled likelihood; `others`, the reverse."""
    space, own = others.replay.space, main.log_profile
    overflowed = jnp.isnan(along_axes(main, lambda at: space.log_likelihood(others.trial, at)[0]))
    # The last cell before the model overflows is an end like any other.
    padded = jnp.pad(overflowed, [(0, 0)] * 3 + [(1, 1)], constant_values=True)
    ends = padded[..., 2:] | padded[..., :-2]

    def runs_off(log_integrand: Array) -> Array:
        shares = jax.nn.softmax(log_integrand + LOG_CELL_LENGTHS, axis=-1)
        return (jnp.where(ends, shares, 0).sum(axis=-1) > 1e-3).any(axis=(1, 2))

    improper = jnp.asarray(False)
    if demands.reference == "flat":
        factor = main.factor[1, 0]
        singular = (jnp.diagonal(factor) ** 2 < 100 * ridge(factor) * (factor**2).sum(axis=-1)).any()
        improper = runs_off(own)[1] | singular | space.underdetermined

    other = along_axes(main, others.log_density)
    ratio = jnp.where(is_ruled_out(other) | is_ruled_out(own), 0, own - other)
    ratio -= ratio[..., ratio.shape[-1] // 2, None]
    divergent = runs_off(own + jnp.log1p(jnp.abs(ratio)))[: 1 + demands.bound].any()
    return improper, divergent & ~improper
