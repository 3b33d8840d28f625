"""SMiLe as a researcher would first write it: a NumPy loop over trials, with `brentq` for γ.

Each function takes one sequence and returns the surprise, γ and the prediction for every trial.
"""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, gammaln


def _gamma(divergence_at, surprise, m):
    bound = divergence_at(1.0) * m * surprise / (1 + m * surprise)
    if surprise <= 0 or bound <= 0:
        return 0.0
    return brentq(lambda gamma: divergence_at(gamma) - bound, 0.0, 1.0, xtol=1e-9)


def _normal_divergence(mean, precision, other_mean, other_precision):
    ratio = other_precision / precision
    return 0.5 * (ratio - 1 - math.log(ratio) + other_precision * (mean - other_mean) ** 2)


def _normal_step(mean, precision, x, noise_precision, m):
    def moved(gamma):
        blended = (1 - gamma) * precision + gamma * noise_precision
        return mean + gamma * noise_precision * (x - mean) / blended, blended

    surprise = _normal_divergence(mean, precision, x, noise_precision)
    gamma = _gamma(lambda gamma: _normal_divergence(*moved(gamma), mean, precision), surprise, m)
    return surprise, gamma, *moved(gamma)


def normal(xs, m, prior_sd, noise):
    mean, precision, rows = 0.0, prior_sd**-2, []
    for x in xs:
        prediction = mean
        surprise, gamma, mean, precision = _normal_step(mean, precision, x, noise**-2, m)
        rows.append((surprise, gamma, prediction))
    return tuple(np.array(rows).T)


def _dirichlet_divergence(a, b):
    normalisers = gammaln(a.sum()) - gammaln(b.sum()) + (gammaln(b) - gammaln(a)).sum()
    return normalisers + (a - b) @ (digamma(a) - digamma(a.sum()))


def _dirichlet_step(belief, x, m):
    scaled = np.ones_like(belief)
    scaled[x] += 1
    surprise = _dirichlet_divergence(belief, scaled)
    gamma = _gamma(lambda g: _dirichlet_divergence(belief + g * (scaled - belief), belief), surprise, m)
    return surprise, gamma, belief + gamma * (scaled - belief)


def dirichlet(xs, rows, m, row_count, classes):
    """Trial t updates the Dirichlet `rows[t]`."""
    beliefs, results = np.ones((row_count, classes)), []
    for x, row in zip(xs, rows, strict=True):
        prediction = beliefs[row] / beliefs[row].sum()
        surprise, gamma, beliefs[row] = _dirichlet_step(beliefs[row], x, m)
        results.append((surprise, gamma, prediction))
    return tuple(map(np.array, zip(*results, strict=True)))
