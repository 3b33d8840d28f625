"""One trial's likelihood: its logarithm, its exponents, and the predictive mean under a belief.

`outcome` is the observation in the prediction's shape.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.oracle.arithmetic import exact, inverse_and_determinant, mp


@dataclass
class Multinomial:
    outcome: Any
    total: Any

    def exponents(self):
        return (self.outcome,)

    def log(self, p):
        terms = (n * mp.log(p_k) - mp.loggamma(n + 1) for n, p_k in zip(self.outcome, p, strict=True))
        return mp.loggamma(self.total + 1) + sum(terms)

    def prediction(self, belief):
        return belief.mean * self.total


def categorical(label, classes):
    one_hot = np.full(classes, np.nan) if mp.isnan(label) else np.eye(classes)[int(label)]
    return Multinomial(exact(one_hot), 1)


@dataclass
class Binomial:
    outcome: Any
    total: Any

    def exponents(self):
        return (np.array([self.outcome, self.total - self.outcome]),)

    def log(self, p):
        return Multinomial(*self.exponents(), self.total).log(p)

    def prediction(self, belief):
        return belief.mean[0] * self.total


@dataclass
class Geometric:
    """The failures before the first success."""

    outcome: Any

    def exponents(self):
        return (np.array([mp.one, self.outcome]),)

    def log(self, p):
        return mp.log(p[0]) + self.outcome * mp.log(p[1])

    def prediction(self, belief):
        successes, failures = belief.alpha
        return failures / (successes - 1) if successes > 1 else mp.inf


@dataclass
class Poisson:
    outcome: Any
    exposure: Any

    def exponents(self):
        return self.outcome, -self.exposure

    def log(self, intensity):
        mean = intensity * self.exposure
        return self.outcome * mp.log(mean) - mean - mp.loggamma(self.outcome + 1)

    def prediction(self, belief):
        return belief.mean * self.exposure


@dataclass
class GammaOfKnownShape:
    """Exponential when the shape is 1."""

    outcome: Any
    shape: Any

    def exponents(self):
        return self.shape, -self.outcome

    def log(self, rate):
        k, x = self.shape, self.outcome
        return k * mp.log(rate) - mp.loggamma(k) + (k - 1) * mp.log(x) - rate * x

    def prediction(self, belief):
        return self.shape * belief.mean_variance


@dataclass
class NormalOfKnownMean:
    """`spread` is Gamma if the latent is the precision, and InverseGamma if it is the variance."""

    outcome: Any
    mean: Any
    spread: type

    def exponents(self):
        errors = self.outcome - self.mean
        return self.spread.exponents_of_precision(mp.mpf(len(errors)) / 2, -errors @ errors / 2)

    def log(self, value):
        tau = self.spread.precision_at(value)
        return sum(mp.log(tau / (2 * mp.pi)) - tau * (x - self.mean) ** 2 for x in self.outcome) / 2

    def prediction(self, belief):
        return np.full(len(self.outcome), self.mean)


@dataclass
class Linear:
    """outcome ~ Normal(design · w, covariance)."""

    outcome: Any
    design: Any
    covariance: Any

    def exponents(self):
        weighted = self.design.T @ inverse_and_determinant(self.covariance)[0]
        return weighted @ self.outcome, weighted @ self.design

    def log(self, w):
        precision, determinant = inverse_and_determinant(self.covariance)
        errors = self.outcome - self.design @ w
        return -(len(errors) * mp.log(2 * mp.pi) + mp.log(determinant) + errors @ precision @ errors) / 2

    def prediction(self, belief):
        return self.design @ belief.mean


@dataclass
class LinearOfUnknownSpread:
    outcome: Any
    design: Any
    spread: type

    def exponents(self):
        x, design = self.outcome, self.design
        return design.T @ x, design.T @ design, *NormalOfKnownMean(x, 0, self.spread).exponents()

    def log(self, value):
        w, spread = value
        return NormalOfKnownMean(self.outcome - self.design @ w, 0, self.spread).log(spread)

    def prediction(self, belief):
        return self.design @ belief.mean


@dataclass
class Weighted:
    """A likelihood raised to a power, as by `handlers.scale`."""

    likelihood: Any
    weight: Any

    @property
    def outcome(self):
        return self.likelihood.outcome

    def exponents(self):
        return tuple(exponent * self.weight for exponent in self.likelihood.exponents())

    def log(self, value):
        return self.weight * self.likelihood.log(value)

    def prediction(self, belief):
        return self.likelihood.prediction(belief)
