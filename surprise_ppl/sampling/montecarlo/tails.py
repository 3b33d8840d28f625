"""Whether a density has a finite integral. This is a numerical check, not a proof.

Each coordinate in turn is pushed far out, both ways, while the others follow the ridge. The mass in
each stretch, by Laplace's method, must still be falling at the farthest point that can be computed.
"""

import numpy as np

from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.nuts import Draws
from surprise_ppl.sampling.montecarlo.peaks import climb
from surprise_ppl.sampling.montecarlo.space import Space

_STRETCHES = 9
_REAL_REACH = 1e10  # in widths; beyond it, rounding would pass for a fall
_LOG_REACH = 30.0  # of a logarithm or logit
_LEAST_FALL = 0.1  # nats from one stretch to the next


def unbounded_site(density: Density, space: Space, near: Draws) -> str | None:
    """A site along which the integral diverges, if there is one. `near` are draws of a similar density."""
    size = space.size
    if not size:
        return None
    peak = climb(density, near.rows[[density.log(near.rows).argmax()]])
    curvatures = np.abs(np.diagonal(density.derivatives(peak.points)[1][0]))
    with np.errstate(divide="ignore"):
        widths = np.where(curvatures > 1e-100, curvatures**-0.5, near.rows.std(axis=0))
    is_real = np.isin(space.owners, space.named("real"))
    farthest = np.where(is_real, _REAL_REACH * widths, _LOG_REACH)
    reaches = np.geomspace(np.minimum(widths, farthest / _LOG_REACH), farthest, _STRETCHES)

    pushed, signs = np.tile(np.arange(size), 2), np.repeat([1, -1], size)
    free = np.array([np.delete(np.arange(size), index) for index in pushed])
    paths, points = np.arange(2 * size), np.repeat(peak.points, 2 * size, axis=0)
    last, falling = np.full(2 * size, np.inf), np.ones(2 * size, bool)
    for reach in reaches[:, pushed]:
        points[paths, pushed] = peak.points[0, pushed] + signs * reach
        ridge = climb(density, points, free, steps=60)
        points, masses = ridge.points, ridge.logs + ridge.laplace.log_volume + np.log(reach)
        known = np.isfinite(masses)
        falling[known], last[known] = masses[known] < last[known] - _LEAST_FALL, masses[known]
    return None if falling.all() else str(space.owners[pushed[falling.argmin()]])
