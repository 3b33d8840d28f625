"""The conjugate families, as in Bishop's Pattern Recognition and Machine Learning, appendix B.

`exponents` are the coefficients of a log density's terms in θ. Multiplying densities adds them, and those
of the flat reference are 0. `summaries` has the mean, sd and mode of each site's marginal.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tests.oracle.arithmetic import inverse, inverse_and_determinant, mp


def _summary(mean, variance, mode):
    return {"mean": mean, "sd": np.frompyfunc(mp.sqrt, 1, 1)(variance), "mode": mode}


def _require_positive(*values):
    if not all(value > 0 for value in values):
        raise ValueError("The density is improper.")


@dataclass
class Dirichlet:
    alpha: Any

    def __post_init__(self):
        _require_positive(*self.alpha)

    def exponents(self):
        return (self.alpha - 1,)

    @classmethod
    def from_exponents(cls, powers):
        return cls(powers + 1)

    @cached_property
    def log_beta(self):
        return sum(map(mp.loggamma, self.alpha)) - mp.loggamma(sum(self.alpha))

    @cached_property
    def mean_log(self):
        return np.array([mp.digamma(a) for a in self.alpha]) - mp.digamma(sum(self.alpha))

    @property
    def mean(self):
        return self.alpha / sum(self.alpha)

    def point(self):
        return self.mean

    def log_density(self, p):
        return sum((a - 1) * mp.log(p_k) for a, p_k in zip(self.alpha, p, strict=True)) - self.log_beta

    def entropy(self):
        return self.log_beta - (self.alpha - 1) @ self.mean_log

    def kl(self, other):
        return other.log_beta - self.log_beta + (self.alpha - other.alpha) @ self.mean_log

    def summaries(self):
        excess = np.maximum(self.alpha - 1, mp.zero)
        mode = excess / sum(excess) if sum(excess) else (excess + 1) / len(excess)
        return [_summary(self.mean, self.mean * (1 - self.mean) / (sum(self.alpha) + 1), mode)]


class Beta(Dirichlet):
    """The Dirichlet of (p, 1 − p)."""

    def summaries(self):
        return [{name: values[0] for name, values in super().summaries()[0].items()}]


@dataclass
class Gamma:
    shape: Any
    rate: Any

    def __post_init__(self):
        _require_positive(self.shape, self.rate)

    def exponents(self):
        return self.shape - 1, -self.rate

    @classmethod
    def from_exponents(cls, power, linear):
        return cls(power + 1, -linear)

    @property
    def mean(self):
        return self.shape / self.rate

    @property
    def mean_precision(self):
        return self.mean

    @property
    def mean_log_precision(self):
        return mp.digamma(self.shape) - mp.log(self.rate)

    @property
    def mean_variance(self):
        return self.rate / (self.shape - 1) if self.shape > 1 else mp.inf

    @staticmethod
    def precision_at(value):
        return value

    @staticmethod
    def exponents_of_precision(power, linear):
        """Those of τ^power · exp(linear · τ), where τ is the precision."""
        return power, linear

    def point(self):
        return self.mean

    def log_density(self, value):
        a, b = self.shape, self.rate
        return a * mp.log(b) - mp.loggamma(a) + (a - 1) * mp.log(value) - b * value

    def entropy(self):
        a = self.shape
        return a - mp.log(self.rate) + mp.loggamma(a) + (1 - a) * mp.digamma(a)

    def kl(self, other):
        a, b, c, d = self.shape, self.rate, other.shape, other.rate
        return (a - c) * mp.digamma(a) - mp.loggamma(a) + mp.loggamma(c) + c * mp.log(b / d) + a * (d - b) / b

    def summaries(self):
        return [_summary(self.mean, self.shape / self.rate**2, max(self.shape - 1, 0) / self.rate)]


class InverseGamma(Gamma):
    """The reciprocal of a Gamma variable. KL is the same for both."""

    def exponents(self):
        return -self.shape - 1, -self.rate

    @classmethod
    def from_exponents(cls, power, reciprocal):
        return cls(-power - 1, -reciprocal)

    @property
    def mean(self):
        return self.mean_variance

    @property
    def mean_precision(self):
        return self.shape / self.rate

    @staticmethod
    def precision_at(value):
        return 1 / value

    @staticmethod
    def exponents_of_precision(power, linear):
        return -power, linear

    def point(self):
        return self.rate / self.shape

    def log_density(self, value):
        a, b = self.shape, self.rate
        return a * mp.log(b) - mp.loggamma(a) - (a + 1) * mp.log(value) - b / value

    def entropy(self):
        a = self.shape
        return a + mp.log(self.rate) + mp.loggamma(a) - (1 + a) * mp.digamma(a)

    def summaries(self):
        variance = self.mean**2 / (self.shape - 2) if self.shape > 2 else mp.inf
        return [_summary(self.mean, variance, self.rate / (self.shape + 1))]


@dataclass
class Normal:
    """Of any dimension: `mean` is a vector and `precision` a matrix."""

    mean: Any
    precision: Any

    def __post_init__(self):
        self.covariance, determinant = inverse_and_determinant(self.precision)
        self.log_determinant = mp.log(determinant)

    def exponents(self):
        return self.precision @ self.mean, self.precision

    @classmethod
    def from_exponents(cls, linear, precision):
        return cls(inverse(precision) @ linear, precision)

    def distance(self, value):
        return (value - self.mean) @ self.precision @ (value - self.mean)

    def point(self):
        return self.mean

    def log_density(self, value):
        return (self.log_determinant - len(value) * mp.log(2 * mp.pi) - self.distance(value)) / 2

    def entropy(self):
        return (len(self.mean) * mp.log(2 * mp.pi * mp.e) - self.log_determinant) / 2

    def kl(self, other):
        trace = np.trace(other.precision @ self.covariance)
        volume = self.log_determinant - other.log_determinant
        return (trace - len(self.mean) + other.distance(self.mean) + volume) / 2

    def summaries(self):
        return [_summary(self.mean, np.diag(self.covariance), self.mean)]


@dataclass
class NormalGamma:
    """τ ~ `spread`, and w | τ ~ Normal(mean, precision · τ), where `location` holds mean and precision."""

    location: Normal
    spread: Gamma

    SPREAD = Gamma

    @property
    def mean(self):
        return self.location.mean

    def exponents(self):
        linear, precision = self.location.exponents()
        power, rest = self.spread.exponents()
        more_power, more = self.SPREAD.exponents_of_precision(
            mp.mpf(len(linear)) / 2, -linear @ self.mean / 2
        )
        return linear, precision, power + more_power, rest + more

    @classmethod
    def from_exponents(cls, linear, precision, power, rest):
        location = Normal.from_exponents(linear, precision)
        more_power, more = cls.SPREAD.exponents_of_precision(
            mp.mpf(len(linear)) / 2, -linear @ location.mean / 2
        )
        return cls(location, cls.SPREAD.from_exponents(power - more_power, rest - more))

    def given(self, spread):
        return Normal(self.mean, self.location.precision * self.SPREAD.precision_at(spread))

    def point(self):
        return self.mean, self.spread.point()

    def log_density(self, value):
        location, spread = value
        return self.spread.log_density(spread) + self.given(spread).log_density(location)

    def entropy(self):
        conditional = self.location.entropy() - len(self.mean) * self.spread.mean_log_precision / 2
        return self.spread.entropy() + conditional

    def kl(self, other):
        # The conditional KL is linear in τ, so its mean is its value at the mean of τ.
        tau = self.spread.mean_precision
        first, second = (Normal(d.mean, d.location.precision * tau) for d in (self, other))
        return self.spread.kl(other.spread) + first.kl(second)

    def summaries(self):
        variance = np.diag(self.location.covariance) * self.spread.mean_variance
        return [_summary(self.mean, variance, self.mean), *self.spread.summaries()]


class NormalInverseGamma(NormalGamma):
    """The same, as a density of the variance 1/τ."""

    SPREAD = InverseGamma


def product(family, *factors):
    """The normalised product of (power, factor) pairs. A factor is a density or a likelihood."""
    terms = [[exponent * power for exponent in factor.exponents()] for power, factor in factors]
    return family.from_exponents(*map(sum, zip(*terms, strict=True)))
