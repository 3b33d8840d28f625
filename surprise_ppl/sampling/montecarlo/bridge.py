"""Ratios of normalising constants, by the optimal bridge of Meng & Wong (1996)."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_expit, logsumexp

from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.estimates import Estimate
from surprise_ppl.sampling.montecarlo.gaussians import Gaussian
from surprise_ppl.sampling.montecarlo.nuts import Draws

LEAST_OVERLAP = 5  # below this, even the standard error means nothing


class Bridge(NamedTuple):
    log_ratio: Estimate
    overlap: float  # how many of the draws could as well have come from the other side


def bridge(target: tuple[str, np.ndarray], base: tuple[str, np.ndarray]) -> Bridge:
    """log(Z_target/Z_base). Each side is a name, and log(target/base) at its draws, as (chains, draws)."""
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


def log_normaliser(name: str, density: Density, draws: Draws, rng: np.random.Generator) -> Bridge:
    """A bridge to a Gaussian. Each half of a chain meets the one fitted to the other half, to avoid bias."""
    halves = np.array_split(draws.points, 2, axis=1)
    at_draws, at_proposals = [], []
    for own, other in zip(halves, halves[::-1], strict=True):
        fit = Gaussian.fitted(other.reshape(-1, other.shape[-1]))
        proposals = fit.draw(2 * own.shape[0] * own.shape[1], rng)
        at_draws.append(density.log(own) - fit.log(own))
        at_proposals.append(density.log(proposals) - fit.log(proposals))
    proposed = rng.permutation(np.concatenate(at_proposals))[None]
    return bridge((name, np.concatenate(at_draws, axis=1)), (f"proposals for the {name}", proposed))
