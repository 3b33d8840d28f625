"""What can be learnt of a density from its draws alone, by nearest neighbours in a few dimensions."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import digamma, gammaln, xlogy

from surprise_ppl.sampling.montecarlo.estimates import Estimate
from surprise_ppl.sampling.montecarlo.gaussians import Gaussian

FEWEST_POINTS = 500
_NEIGHBOURS = 24  # enough that a chain's repeated draws matter little


def log_densities(points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The log density at each draw (Kozachenko & Leonenko), and the likely bias of their mean.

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
