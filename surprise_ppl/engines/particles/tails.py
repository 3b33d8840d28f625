"""Whether the scaled likelihood, or a divergence that involves it, fails to be finite.

Draws can't show that: they would give a plausible number. So the densities are followed along their
axes, out to 10⁸ widths. This is a numerical check, not a proof.

A belief's moments may diverge too. Draws can't show that, since they always give a finite number.

The belief is probed at two points far out along each coordinate, on both sides. A moment diverges if its
integrand has not fallen from the nearer point to the farther. The other coordinates may spread as this one
grows, as a mean's spread does with a variance, so they are integrated out along lines through each point.
This is a numerical check, not a proof.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.interface import Needs
from surprise_ppl.engines.nodes.filtering import Targets
from surprise_ppl.engines.nodes.history import Replay
from surprise_ppl.engines.nodes.space import floored, is_ruled_out
from surprise_ppl.engines.particles.proposal import LOG_CELL_LENGTHS, Components, along_axes
from surprise_ppl.model.graph import Slot
from surprise_ppl.numerics.newton import ridge


def examine_tails(main: Components, others: Targets, needs: Needs) -> tuple[Array, Array]:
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
    if needs.reference == "flat":
        factor = main.factor[1, 0]
        singular = (jnp.diagonal(factor) ** 2 < 100 * ridge(factor) * (factor**2).sum(axis=-1)).any()
        improper = runs_off(own)[1] | singular | space.underdetermined

    other = along_axes(main, others.log_density)
    ratio = jnp.where(is_ruled_out(other) | is_ruled_out(own), 0, own - other)
    ratio -= ratio[..., ratio.shape[-1] // 2, None]
    divergent = runs_off(own + jnp.log1p(jnp.abs(ratio)))[: 1 + needs.bound].any()
    return improper, divergent & ~improper


_LOG_DISTANCES = np.array([32.0, 64.0])
_LOG_STEPS = np.arange(-8.0, 72.0, 2.0)  # along the lines
_FLAT = 1e-3  # An integrand that falls more slowly than this power of the distance does not converge.
_MOST_LINES = 32  # Beyond this many, the other coordinates are held fixed.


def diverges(replay: Replay, centre: Array, axes: Sequence[int], value: Slot, power: int) -> Array:
    """Whether E|value|^power is infinite, for each element, judging by the tails along these axes."""
    space, settings = replay.space, replay.settings
    dimensions, directions = len(space.extents), np.eye(len(centre))
    # A positive latent's coordinate is already a logarithm.
    is_real = np.array([space.extents[axis] == "real" for axis in axes])[:, None, None]
    distances = np.where(is_real, np.exp(_LOG_DISTANCES), _LOG_DISTANCES) * np.array([[-1], [1]])
    probes = directions[:, axes, None, None] * distances

    lines = dimensions if len(axes) * dimensions <= _MOST_LINES else 1
    others = (directions[:, :lines] * (lines > 1))[:, None] * (1 - directions[:, axes, None])
    steps = np.exp(_LOG_STEPS if lines > 1 else _LOG_STEPS[:1])
    # The axes are (coordinates, probed axes, sides, distances, lines, steps).
    offsets = probes[..., None, None] + others[:, :, None, None, :, None] * (steps - steps[0])
    position = centre.reshape(-1, 1, 1, 1, 1, 1) + offsets

    log_density = replay.log_belief(position, pooled=True) + floored(space.log_jacobian(settings, position))
    at_probe = log_density[..., :1, :1]
    log_mass = log_density - at_probe + np.log(steps)
    log_widths = jax.nn.logsumexp(log_mass, axis=-1, keepdims=True)
    log_marginal = (at_probe + log_widths.sum(axis=-2, keepdims=True))[..., 0, 0] + is_real * _LOG_DISTANCES

    log_size = power * jnp.log(jnp.abs(space.value(settings, value, position)))
    terms = jnp.where(is_ruled_out(log_mass), -jnp.inf, log_mass - log_widths + log_size)
    near, far = jnp.unstack(log_marginal + jax.nn.logsumexp(terms, axis=(-2, -1)), axis=-1)
    persists = (far - near > -_FLAT * np.ptp(_LOG_DISTANCES)) & ~is_ruled_out(at_probe[..., 1, 0, 0])
    return persists.any(axis=(-2, -1))
