"""Estimates of scale that outliers, jumps and ties do not upset."""

import math
from statistics import NormalDist

import numpy as np

_SD_PER_MEDIAN_DEVIATION = 1 / NormalDist().inv_cdf(0.75)


def spread(values: np.ndarray) -> float:
    """The standard deviation, if the values are Normal. It is 0 only if they are all equal."""
    return _normal_sd(values - np.median(values))


def noise(sequences: np.ndarray) -> float:
    """The same for the noise about a mean that seldom moves, from steps within rows of (sequence, trial)."""
    rows, trials = np.nonzero(np.isfinite(sequences))
    steps = np.diff(sequences[rows, trials])[np.diff(rows) == 0]
    return _normal_sd(steps) / math.sqrt(2)


def _normal_sd(deviations: np.ndarray) -> float:
    if not deviations.size:
        return 0.0
    # Rounding makes ties of deviations that differ only by floating-point error.
    mantissas, exponents = np.frexp(np.abs(deviations))
    sizes, counts = np.unique(np.ldexp(mantissas.round(6), exponents), return_counts=True)
    # Parzen's mid-median interpolates between tied values, where the plain one would often be 0.
    median = np.interp(deviations.size / 2, counts.cumsum() - counts / 2, sizes)
    return float(median) * _SD_PER_MEDIAN_DEVIATION
