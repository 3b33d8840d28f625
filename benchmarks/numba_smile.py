"""SMiLe as a skilled user would write it in Numba, with one thread for each core.

It uses the package's own algorithm: Newton's method on the odds of γ, from the same start and to the
same tolerance. lnΓ, ψ and ψ′ come from one fused routine. It is spared what the package also does:
checking the input, and guarding the divergences against cancellation at large counts.

Each function takes (sequences, trials) and returns the surprise, γ and the prediction.
"""

import math

import numpy as np
from numba import njit, prange

_TOLERANCE = 6e-6  # on Newton's step; the error left is its square
_inlined = njit(inline="always", fastmath=True, error_model="numpy")
_threaded = njit(parallel=True, fastmath=True, error_model="numpy")


@_inlined
def _start(surprise, most, m):
    drive = m * surprise
    root = math.sqrt(drive / (1 + drive))
    target = root * (1 + root) * (1 + drive)
    return target, target * most / surprise


@_inlined
def _newton(odds, target, divergence, curvature, most):
    rest = 1 / (1 + odds)
    reached = math.sqrt(divergence / most)
    slope = (odds * rest) ** 2 * rest * curvature / (2 * divergence * (1 - reached))
    shortfall = target * (1 - reached) / reached
    step = (max(shortfall, 1 / shortfall) - 1) / slope
    return odds * (1 + step) if shortfall > 1 else odds / (1 + step), step


@_threaded
def normal(xs, m, prior_sd, noise):
    surprises, gammas, predictions = np.empty(xs.shape), np.empty(xs.shape), np.empty(xs.shape)
    sharp = noise**-2
    for sequence in prange(len(xs)):
        mean, precision = 0.0, prior_sd**-2
        for trial in range(xs.shape[1]):
            error, ratio = xs[sequence, trial] - mean, sharp / precision
            log_ratio = math.log(ratio)
            surprise = 0.5 * (ratio - 1 - log_ratio + sharp * error**2)
            most = 0.5 * (1 / ratio - 1 + log_ratio + precision * error**2)
            odds = 0.0
            if surprise > 1e-14:
                target, odds = _start(surprise, most, m)
                for _ in range(60):
                    gamma = odds / (1 + odds)
                    variance = 1 / (precision + gamma * (sharp - precision))
                    shift, ratio = gamma * sharp * error * variance, precision * variance
                    divergence = 0.5 * (ratio - 1 - math.log(ratio) + precision * shift**2)
                    force = sharp * error - (sharp - precision) * shift
                    curvature = 0.5 * ((sharp - precision) * variance) ** 2 + force**2 * variance
                    odds, step = _newton(odds, target, divergence, curvature, most)
                    if step < _TOLERANCE:
                        break
            gamma = odds / (1 + odds)
            surprises[sequence, trial], gammas[sequence, trial] = surprise, gamma
            predictions[sequence, trial] = mean
            precision += gamma * (sharp - precision)
            mean += gamma * sharp * error / precision
    return surprises, gammas, predictions


@_inlined
def _gamma_functions(x):
    """lnΓ less ½·log 2π, ψ and ψ′: a shift by six in one product, then Stirling's series."""
    pair = x * (x + 5)
    product = pair * (pair + 4) * (pair + 6)
    inner = (3 * pair + 20) * pair + 24
    first = inner * (2 * x + 5) / product
    second = ((6 * pair + 20) * (2 * x + 5) ** 2 + 2 * inner) / product
    y = x + 6
    log_y, w = math.log(y), 1 / y
    v = w * w
    tail = 1 / 12 + v * (-1 / 360 + v * (1 / 1260 + v * (-1 / 1680 + v * (1 / 1188 - v * 691 / 360360))))
    slope = 1 / 12 + v * (-1 / 120 + v * (1 / 252 + v * (-1 / 240 + v * (1 / 132 - v * 691 / 32760))))
    bend = 1 / 6 + v * (-1 / 30 + v * (1 / 42 + v * (-1 / 30 + v * 5 / 66)))
    log_gamma = (y - 0.5) * log_y - y + w * tail - math.log(product)
    return log_gamma, log_y - 0.5 * w - v * slope - first, w + v * (0.5 + w * bend) + first**2 - second


@_inlined
def _log_normaliser(belief, step, gamma):
    """log B(belief + γ·step), with its first two derivatives in γ."""
    value = slope = bend = whole = whole_step = 0.0
    for k in range(len(belief)):
        concentration = belief[k] + gamma * step[k]
        log_gamma, digamma, trigamma = _gamma_functions(concentration)
        value, slope, bend = value + log_gamma, slope + step[k] * digamma, bend + step[k] ** 2 * trigamma
        whole, whole_step = whole + concentration, whole_step + step[k]
    log_gamma, digamma, trigamma = _gamma_functions(whole)
    return value - log_gamma, slope - whole_step * digamma, bend - whole_step**2 * trigamma


@_threaded
def dirichlet(xs, rows, m, row_count, classes):
    """Trial t updates the Dirichlet `rows[t]`."""
    surprises, gammas, predictions = np.empty(xs.shape), np.empty(xs.shape), np.empty((*xs.shape, classes))
    # The scaled likelihood is the same for every class but for order, so its terms are found once.
    one, two, whole = _gamma_functions(1.0), _gamma_functions(2.0), _gamma_functions(classes + 1.0)
    far_value = (classes - 1) * one[0] + two[0] - whole[0]
    for sequence in prange(len(xs)):
        beliefs, step = np.ones((row_count, classes)), np.empty(classes)
        for trial in range(xs.shape[1]):
            belief, x = beliefs[rows[sequence, trial]], xs[sequence, trial]
            total = belief.sum()
            for k in range(classes):
                step[k] = 1 + (k == x) - belief[k]
                predictions[sequence, trial, k] = belief[k] / total
            value, slope, _ = _log_normaliser(belief, step, 0.0)
            far_slope = (classes + 1 - total) * (one[1] - whole[1]) + step[x] * (two[1] - one[1])
            surprise, most = far_value - value - slope, value - far_value + far_slope
            odds = 0.0
            if surprise > 1e-12:
                target, odds = _start(surprise, most, m)
                for _ in range(60):
                    gamma = odds / (1 + odds)
                    there, rise, curvature = _log_normaliser(belief, step, gamma)
                    odds, change = _newton(odds, target, value - there + gamma * rise, curvature, most)
                    if change < _TOLERANCE:
                        break
            gamma = odds / (1 + odds)
            surprises[sequence, trial], gammas[sequence, trial] = surprise, gamma
            for k in range(classes):
                belief[k] += gamma * step[k]
    return surprises, gammas, predictions
