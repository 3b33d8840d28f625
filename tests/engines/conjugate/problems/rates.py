"""Gamma and inverse-Gamma beliefs."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import surprise_ppl as sp
from tests.engines.conjugate.problems.base import Case, Problem, log_uniform
from tests.oracle import distributions, likelihoods


class _Rate(Problem):
    sites = ("intensity",)
    family = distributions.Gamma

    def draw(self, rng, scales, length):
        shape, expected = scales.counts * log_uniform(rng, 0.5, 2), self.expected(scales)
        truth = expected * np.exp(scales.conflict * rng.normal())
        return Case({"shape": shape, "rate": shape / expected}, self.trials(rng, scales, truth, length))

    def expected(self, scales):
        return 1 / scales.unit

    def prior(self, given):
        return self.family(given.shape, given.rate)


class Poisson(_Rate):
    model = staticmethod(sp.observers.poisson)

    def trials(self, rng, scales, intensity, length):
        exposure = scales.events * scales.unit * rng.uniform(0.3, 1, length)
        return {"x": rng.poisson(intensity * exposure), "exposure": exposure}

    def without_prediction_error(self, case):
        return case.with_values(shape=4, rate=2, exposure=1, x=2)

    def likelihood(self, given):
        return likelihoods.Poisson(given.x, given.exposure)


class WeightedPoisson(Poisson):
    @staticmethod
    def model(x=None, *, shape, rate, exposure, weight):
        intensity = numpyro.sample("intensity", dist.Gamma(shape, rate))
        with numpyro.handlers.scale(scale=weight):
            numpyro.sample("x", dist.Poisson(intensity * exposure), obs=x)

    def trials(self, rng, scales, intensity, length):
        return super().trials(rng, scales, intensity, length) | {"weight": log_uniform(rng, 0.1, 10, length)}

    def likelihood(self, given):
        return likelihoods.Weighted(super().likelihood(given), given.weight)


class Exponential(_Rate):
    @staticmethod
    def model(x=None, *, shape, rate):
        intensity = numpyro.sample("intensity", dist.Gamma(shape, rate))
        numpyro.sample("x", dist.Exponential(intensity), obs=x)

    def trials(self, rng, scales, intensity, length):
        return {"x": rng.exponential(1 / intensity, length)}

    def without_prediction_error(self, case):
        return case.with_values(shape=2, rate=3, x=3)

    def likelihood(self, given):
        return likelihoods.GammaOfKnownShape(given.x, 1)


class WaitingTimes(_Rate):
    @staticmethod
    def model(x=None, *, shape, rate, stages):
        intensity = numpyro.sample("intensity", dist.Gamma(shape, rate))
        numpyro.sample("x", dist.Gamma(stages, intensity), obs=x)

    def trials(self, rng, scales, intensity, length):
        stages = scales.events * rng.uniform(0.5, 1, length)
        return {"x": rng.gamma(stages, 1 / intensity), "stages": stages}

    def without_prediction_error(self, case):
        return case.with_values(shape=3, rate=2, stages=2, x=2)

    def likelihood(self, given):
        return likelihoods.GammaOfKnownShape(given.x, given.stages)


class Precision(_Rate):
    sites = ("precision",)
    rows = ()

    @staticmethod
    def model(x=None, *, shape, rate, centre):
        precision = numpyro.sample("precision", dist.Gamma(shape, rate))
        numpyro.sample("x", dist.Normal(centre, 1 / jnp.sqrt(precision)), obs=x)

    def expected(self, scales):
        return scales.unit**-2

    def trials(self, rng, scales, precision, length):
        centre = scales.offset + scales.unit * rng.normal(size=length)
        return {"x": rng.normal(centre, precision**-0.5, (*self.rows, length)).T, "centre": centre}

    def likelihood(self, given):
        return likelihoods.NormalOfKnownMean(np.atleast_1d(given.x), given.centre, self.family)


class Variance(Precision):
    sites = ("variance",)
    family = distributions.InverseGamma
    references = ("prior",)

    @staticmethod
    def model(x=None, *, shape, rate, centre):
        variance = numpyro.sample("variance", dist.InverseGamma(shape, rate))
        numpyro.sample("x", dist.Normal(centre, jnp.sqrt(variance)), obs=x)

    def without_prediction_error(self, case):
        return None if self.rows else case.with_values(centre=1, x=1)


class VarianceOfBatches(Variance):
    references = ("flat", "prior")
    rows = (3,)
    dims = (("x", ("row",)),)

    @staticmethod
    def model(x=None, *, shape, rate, centre):
        variance = numpyro.sample("variance", dist.InverseGamma(shape, rate))
        with numpyro.plate("row", 3):
            numpyro.sample("x", dist.Normal(centre, jnp.sqrt(variance)), obs=x)
