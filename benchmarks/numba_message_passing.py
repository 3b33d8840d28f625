"""MP-N of Liakoni et al. (2021) as a skilled user would write it in Numba, with one thread for each core.

Before each trial the prior joins the mixture, every component takes a Bayes step, and the lightest is
dropped. Its slot is reused, so nothing is ever moved. Each function takes (sequences, trials) and returns
the belief's mean after each trial.
"""

import math

import numpy as np
from numba import njit, prange

_threaded = njit(parallel=True, fastmath=True, error_model="numpy")


@njit(inline="always", fastmath=True, error_model="numpy")
def _drop_lightest(weights):
    """Returns its slot, and the weight that is left."""
    lightest = 0
    for slot in range(1, len(weights)):
        if weights[slot] < weights[lightest]:
            lightest = slot
    weights[lightest] = 0.0
    return lightest, weights.sum()


@_threaded
def gaussian(xs, hazard, kept, prior_sd, noise):
    estimates = np.empty(xs.shape)
    for sequence in prange(len(xs)):
        means, variances, weights = np.zeros(kept + 1), np.full(kept + 1, prior_sd**2), np.zeros(kept + 1)
        weights[1], free, whole = 1.0, 0, 1.0
        for trial in range(xs.shape[1]):
            means[free], variances[free], weights[free] = 0.0, prior_sd**2, whole * hazard / (1 - hazard)
            x, scale = xs[sequence, trial], 1 / whole
            for slot in range(kept + 1):
                precision, error = 1 / (variances[slot] + noise**2), x - means[slot]
                weights[slot] *= scale * math.sqrt(precision) * math.exp(-0.5 * precision * error**2)
                means[slot] += variances[slot] * precision * error
                variances[slot] *= noise**2 * precision
            free, whole = _drop_lightest(weights)
            mean = 0.0
            for slot in range(kept + 1):
                mean += weights[slot] * means[slot]
            estimates[sequence, trial] = mean / whole
    return estimates


@_threaded
def categorical(xs, hazard, kept, concentration, classes):
    estimates = np.empty((xs.shape[0], xs.shape[1], classes))
    for sequence in prange(len(xs)):
        counts, weights = np.full((classes, kept + 1), concentration), np.zeros(kept + 1)
        totals, shares = np.full(kept + 1, concentration * classes), np.empty(kept + 1)
        weights[1], free, whole = 1.0, 0, 1.0
        for trial in range(xs.shape[1]):
            counts[:, free], totals[free] = concentration, concentration * classes
            weights[free] = whole * hazard / (1 - hazard)
            x, scale = xs[sequence, trial], 1 / whole
            for slot in range(kept + 1):
                weights[slot] *= scale * counts[x, slot] / totals[slot]
                counts[x, slot] += 1
                totals[slot] += 1
            free, whole = _drop_lightest(weights)
            for slot in range(kept + 1):
                shares[slot] = weights[slot] / (totals[slot] * whole)
            for outcome in range(classes):
                mean = 0.0
                for slot in range(kept + 1):
                    mean += shares[slot] * counts[outcome, slot]
                estimates[sequence, trial, outcome] = mean
    return estimates
