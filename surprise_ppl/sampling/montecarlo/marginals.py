"""A density with some coordinates integrated out, by importance sampling at each point."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.gaussians import Gaussian
from surprise_ppl.sampling.montecarlo.peaks import MOST_COORDINATES, climb

_INNER_DRAWS = (64, 512)  # from each proposal; the second is used if the first leaves too much bias
_SMALL_BIAS = 0.005
_NUMBERS_AT_ONCE = 2**21
_FREEDOM = 5.0


class Kept(NamedTuple):
    """The part of a space that stays."""

    coordinates: np.ndarray  # a mask
    groups: np.ndarray  # for each configuration of the discrete sites, that of the kept ones

    def summed(self, logs: np.ndarray) -> np.ndarray:
        """Log densities by configuration, on the last axis, as log densities by group."""
        if len(self.groups) == self.groups.max() + 1:
            return logs[..., np.argsort(self.groups)]
        return logsumexp(
            logs[..., np.argsort(self.groups)].reshape(*logs.shape[:-1], self.groups.max() + 1, -1), -1
        )


class Marginal(NamedTuple):
    logs: np.ndarray  # (points, groups)
    corrections: np.ndarray  # what was added for the bias of a logarithm of a mean


def marginal(
    density: Density, own: np.ndarray, points: np.ndarray, kept: Kept, rng: np.random.Generator
) -> Marginal:
    """The unnormalised marginal at the kept coordinates of each point. `own` are the density's draws."""
    fit = Gaussian.fitted(own)._replace(freedom=_FREEDOM)
    size = points.shape[1]
    for count in _INNER_DRAWS:
        pieces = np.ceil(len(points) * max(size, len(kept.groups)) * max(2 * count, size) / _NUMBERS_AT_ONCE)
        parts = [
            _integrated(density, fit, part, kept, count, rng)
            for part in np.array_split(points, min(int(pieces), len(points)))
        ]
        result = Marginal(*map(np.concatenate, zip(*parts, strict=True)))
        if result.corrections.mean() < _SMALL_BIAS:
            break
    return result


def _integrated(
    density: Density, fit: Gaussian, points: np.ndarray, kept: Kept, count: int, rng: np.random.Generator
) -> Marginal:
    """The proposal mixes the fit's conditional with Laplace's at each point, which can follow a funnel."""
    free = np.flatnonzero(~kept.coordinates)
    broad = local = fit.given(kept.coordinates, points)
    if len(free) <= MOST_COORDINATES:
        summits = climb(density, points, free, steps=15)
        local = Gaussian(
            np.where(summits.settled[:, None], summits.laplace.mean, broad.mean),
            np.where(summits.settled[:, None, None], summits.laplace.factor, broad.factor),
        )
    proposed = np.concatenate([broad.draw(count, rng), local.draw(count, rng)], axis=1)
    whole = np.repeat(points[:, None], 2 * count, axis=1)
    whole[..., free] = proposed
    proposal = np.logaddexp(broad.log(proposed), local.log(proposed)) - np.log(2)
    weights = kept.summed(density.log_joint(whole)) - proposal[..., None]

    logs = logsumexp(weights, axis=1) - np.log(2 * count)
    with np.errstate(invalid="ignore"):
        relative = np.nan_to_num(np.exp(weights - logs[:, None])).reshape(len(points), 2, count, -1)
    corrections = relative.var(axis=2, ddof=1).sum(axis=1) / (8 * count)
    return Marginal(logs + corrections, corrections)
