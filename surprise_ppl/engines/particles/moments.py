"""Whether a belief's moments diverge. Draws can't show that, since they always give a finite number.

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

from surprise_ppl.engines.nodes.replay import Replay
from surprise_ppl.engines.nodes.space import floored, is_ruled_out
from surprise_ppl.model.graph import Slot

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
