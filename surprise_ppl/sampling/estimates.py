"""Monte Carlo estimates from draws: means, normalising constants, marginal densities and entropies.

Their standard errors allow for autocorrelation, and for draws that two estimates share.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.spatial import KDTree
from scipy.special import digamma, gammaln, log_expit, logsumexp, xlogy

from surprise_ppl.sampling.nuts import Draws, effective_size
from surprise_ppl.sampling.peaks import MOST_COORDINATES, Gaussian, Mixture, Peak, climb
from surprise_ppl.sampling.space import Density

LEAST_OVERLAP = 5  # Below this, even the standard error means nothing.
_INNER_DRAWS = (128, 1024)  # The second is used if the first leaves too much bias.
_MOST_PROPOSALS = 32
_SMALL_BIAS = 0.005
_NUMBERS_AT_ONCE = 2**21
_FREEDOM = 5.0
FEWEST_POINTS = 500
_NEIGHBOURS = 24  # With this many, a chain's repeated draws matter little.


def standard_error(values: np.ndarray) -> np.ndarray:
    """The standard error of the mean over the first two axes, (chains, draws)."""
    if values.shape[1] == 1:  # the one point of a space without continuous sites
        return np.zeros(values.shape[2:])
    return values.std(axis=(0, 1), ddof=1) / np.sqrt(effective_size(values))


@dataclass(frozen=True)
class Estimate:
    """To first order, the error is the sum over independent sets of draws of the mean of `influences`."""

    value: float
    influences: Mapping[str, np.ndarray] = field(default_factory=dict)
    bias: float = 0.0  # the size of a systematic error that the scatter of the draws does not show

    @classmethod
    def mean(cls, source: str, values: np.ndarray) -> Estimate:
        value = float(values.mean())
        return cls(value, {source: values - value} if np.isfinite(value) else {})

    @classmethod
    def log_mean_exp(cls, source: str, logs: np.ndarray) -> Estimate:
        weights = np.exp(logs - logs.max())
        return cls(float(logs.max() + np.log(weights.mean())), {source: weights / weights.mean() - 1})

    @property
    def se(self) -> float:
        errors = [float(standard_error(influence)) for influence in self.influences.values()]
        return float(np.linalg.norm([self.bias, *errors]))

    def __add__(self, other: Estimate) -> Estimate:
        influences = {**self.influences}
        for source, influence in other.influences.items():
            influences[source] = influences.get(source, 0) + influence
        return Estimate(self.value + other.value, influences, float(np.hypot(self.bias, other.bias)))

    def __neg__(self) -> Estimate:
        return Estimate(-self.value, {source: -one for source, one in self.influences.items()}, self.bias)

    def __sub__(self, other: Estimate) -> Estimate:
        return self + -other


def tail_index(values: np.ndarray) -> float:
    """Hill's estimate of the tail's weight. From ½ the variance is infinite, and from 1 the mean.

    A far but bounded cluster of values looks heavy at one depth only, so the lesser of two is taken.
    """
    distances = np.sort(np.abs(values - np.median(values)), axis=None)[::-1]
    depths = [int(factor * np.sqrt(values.size)) for factor in (0.5, 3)]
    if depths[0] < 5 or not distances[depths[1]] > 1e-6:
        return 0.0
    return min(float(np.log(distances[:depth] / distances[depth]).mean()) for depth in depths)


class Bridge(NamedTuple):
    log_ratio: Estimate
    overlap: float  # how many of the draws could as well have come from the other side


def bridge(target: tuple[str, np.ndarray], base: tuple[str, np.ndarray]) -> Bridge:
    """log(Z_target/Z_base), by the optimal bridge of Meng & Wong (1996).

    Each side is a name, and log(target/base) at its draws, as (chains, draws).
    """
    (target_name, at_target), (base_name, at_base) = target, base
    odds = np.log(at_target.size / at_base.size)

    def misplaced(log_ratio: float) -> tuple[np.ndarray, np.ndarray]:
        """The log probability with which each draw would be assigned to the other side."""
        return log_expit(at_base + odds - log_ratio), log_expit(log_ratio - odds - at_target)

    def imbalance(log_ratio: float) -> float:
        of_base, of_target = misplaced(log_ratio)
        return logsumexp(of_base) - logsumexp(of_target)

    finite = np.concatenate([logs[np.isfinite(logs)] for logs in (at_target, at_base)])
    if not (np.isfinite(at_base).any() and np.isfinite(at_target).any()):
        return Bridge(Estimate(np.nan), 0.0)
    root = brentq(imbalance, finite.min() - 50, finite.max() + 50, maxiter=2000)
    of_base, of_target = misplaced(root)
    error = Estimate.log_mean_exp(base_name, of_base) - Estimate.log_mean_exp(target_name, of_target)
    return Bridge(Estimate(root, error.influences), float(np.exp(logsumexp(of_base))))


def log_normaliser(
    name: str, density: Density, draws: Draws, peaks: Mixture, rng: np.random.Generator
) -> Bridge:
    """A bridge to a Gaussian, mixed with the `peaks` if there are several.

    Each half of a chain meets the Gaussian that is fitted to the other half, which avoids a bias.
    """
    halves = np.array_split(draws.points, 2, axis=1)
    at_draws, at_proposals = [], []
    for own, other in zip(halves, halves[::-1], strict=True):
        fit = Mixture([Gaussian.fitted(other.reshape(-1, other.shape[-1]))], np.ones(1))
        if len(peaks.weights) > 1:
            fit = Mixture(fit.components + peaks.components, np.append(0.1, 0.9 * peaks.weights))
        proposals = fit.draw(2 * own.shape[0] * own.shape[1], rng)
        at_draws.append(density.log(own) - fit.log(own))
        at_proposals.append(density.log(proposals) - fit.log(proposals))
    proposed = rng.permutation(np.concatenate(at_proposals))[None]
    return bridge((name, np.concatenate(at_draws, axis=1)), (f"proposals for the {name}", proposed))


class Kept(NamedTuple):
    """The coordinates and discrete sites that a marginal keeps."""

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
    density: Density,
    own: np.ndarray,
    peaks: list[Peak],
    points: np.ndarray,
    kept: Kept,
    rng: np.random.Generator,
) -> Marginal:
    """The unnormalised marginal at the kept coordinates of each point, by importance sampling of the others.

    `own` are the density's draws. Each group's greatest peak counts, however slight the group's mass.
    """
    greatest = {kept.groups[peak.configuration]: index for index, peak in reversed(list(enumerate(peaks)))}
    chosen = list(dict.fromkeys([*greatest.values(), *range(len(peaks))]))[:_MOST_PROPOSALS]
    fits = [Gaussian.fitted(own), *(peaks[index].fit for index in chosen if len(peaks) > 1)]
    fits, size = [fit._replace(freedom=_FREEDOM) for fit in fits], points.shape[1]
    for total in _INNER_DRAWS:
        count = max(total // (len(fits) + 1), total // 8)
        numbers = len(points) * max(size, len(kept.groups)) * max((len(fits) + 1) * count, size)
        chunks = np.array_split(points, min(-(-numbers // _NUMBERS_AT_ONCE), len(points)))
        parts = [_integrated(density, fits, chunk, kept, count, rng) for chunk in chunks]
        result = Marginal(*map(np.concatenate, zip(*parts, strict=True)))
        if result.corrections.mean() < _SMALL_BIAS:
            break
    return result


def _integrated(
    density: Density,
    fits: list[Gaussian],
    points: np.ndarray,
    kept: Kept,
    count: int,
    rng: np.random.Generator,
) -> Marginal:
    """The proposal mixes the fits' conditionals with Laplace's at each point, which can follow a funnel."""
    free = np.flatnonzero(~kept.coordinates)
    proposals = [fit.given(kept.coordinates, points) for fit in fits]
    broad = local = proposals[0]
    if len(free) <= MOST_COORDINATES:
        summits = climb(density, points, free=~kept.coordinates, steps=15)
        laplace = summits.laplace(free)
        local = Gaussian(
            np.where(summits.settled[:, None], laplace.mean, broad.mean),
            np.where(summits.settled[:, None, None], laplace.factor, broad.factor),
        )
    proposals.append(local)
    proposed = np.concatenate([one.draw(count, rng) for one in proposals], axis=1)
    whole = np.repeat(points[:, None], proposed.shape[1], axis=1)
    whole[..., free] = proposed
    log_proposal = functools.reduce(np.logaddexp, (one.log(proposed) for one in proposals)) - np.log(
        len(proposals)
    )
    weights = kept.summed(density.log_joint(whole)) - log_proposal[..., None]

    logs = logsumexp(weights, axis=1) - np.log(proposed.shape[1])
    with np.errstate(invalid="ignore"):
        relative = np.nan_to_num(np.exp(weights - logs[:, None])).reshape(
            len(points), len(proposals), count, -1
        )
    corrections = relative.var(axis=2, ddof=1).mean(axis=1) / (2 * proposed.shape[1])
    return Marginal(logs + corrections, corrections)


def log_densities(points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The log density at each draw by nearest neighbours (Kozachenko & Leonenko), and their likely bias.

    The method's error on a Gaussian sample of the same size is taken off.
    """
    normal = rng.standard_normal(points.shape)
    error = _log_densities(normal).mean() - Gaussian.fitted(normal).log(normal).mean()
    return _log_densities(points) - error, float(np.hypot(error / 2, len(points) ** -0.5 / 2))


def _log_densities(points: np.ndarray) -> np.ndarray:
    (count, size), fit = points.shape, Gaussian.fitted(points)
    standard = fit.whitened(points)
    radii = KDTree(standard).query(standard, [_NEIGHBOURS + 1])[0][:, 0]
    ball = size / 2 * np.log(np.pi) - gammaln(size / 2 + 1) + fit.log_volume
    with np.errstate(divide="ignore"):
        return digamma(_NEIGHBOURS) - digamma(count) - ball - size * np.log(radii)


def reweighting_divergence(source: str, points: np.ndarray, weights: np.ndarray) -> Estimate:
    """KL(reweighted ‖ unweighted) of these coordinates alone. `weights` are (chains, draws), with mean 1.

    The density ratio at a point is its neighbours' mean weight. Counting the point's own weight biases
    the result upward, and leaving it out biases it as far downward.
    """
    flat, standard = weights.ravel(), Gaussian.fitted(points).whitened(points)
    count = int(np.sqrt(len(flat)))
    around = flat[KDTree(standard).query(standard, count + 1)[1]].sum(axis=1)
    others = np.maximum(around - flat, 1e-300)
    high, low = xlogy(flat, around / (count + 1)), xlogy(flat, others / count)
    terms = (high + low) / 2
    influence = terms - flat * terms.mean() + flat - around / (count + 1) - (flat - 1)
    bias = float((high - low).mean() / 2)
    return Estimate(
        float(terms.mean()), {source: (influence - influence.mean()).reshape(weights.shape)}, bias
    )
