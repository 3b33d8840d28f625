"""Monte Carlo estimates whose standard errors allow for autocorrelation and for shared draws."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpyro.diagnostics import effective_sample_size


def effective_size(values: np.ndarray) -> np.ndarray:
    """Of the mean over the first two axes, (chains, draws). Halving the chains lets drift count."""
    half = values.shape[1] // 2
    count = 2 * half * len(values)
    with np.errstate(all="ignore"):
        size = effective_sample_size(np.concatenate([values[:, :half], values[:, -half:]]))
    # Antithetic chains can make the estimate huge or negative. The cap is Stan's.
    most = count * np.log10(count)
    return np.where(size > 0, np.minimum(size, most), most)


def standard_error(values: np.ndarray) -> np.ndarray:
    """Of the mean over the first two axes, (chains, draws)."""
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
