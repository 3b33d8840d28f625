"""Normal–inverse-Gamma and Normal–Gamma beliefs."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import surprise_ppl as sp
from tests.engines.conjugate.problems.base import Case, Problem, log_uniform
from tests.engines.conjugate.problems.locations import centre_and_truth
from tests.oracle import distributions, likelihoods
from tests.oracle.arithmetic import exact, identity


class _Joint(Problem):
    sites = ("mean", "variance")
    references = ("prior",)
    family = distributions.NormalInverseGamma
    size = None
    rows = ()

    def draw(self, rng, scales, length):
        if (
            self.rows
        ):  # Farther data cost a batch's scatter its digits: test_hard_cases.py records that limit.
            scales = scales._replace(distance=min(scales.distance, 30))
        centre, mean = centre_and_truth(rng, scales, self.size)
        shape, counts = scales.counts * log_uniform(rng, 0.1, 10, 2)
        params = {"prior_mean": centre, "counts": counts, "shape": shape, "rate": shape * scales.unit**2}
        trials = {}
        if self.size:
            trials["features"] = rng.normal(size=(length, *self.rows, self.size))
            mean = trials["features"] @ mean
        noise = scales.unit * np.exp(scales.conflict * rng.normal() / 2)
        return Case(params, {"x": rng.normal(mean, noise, (length, *self.rows)), **trials})

    def prior(self, given):
        mean = np.atleast_1d(given.prior_mean)
        location = distributions.Normal(mean, identity(len(mean)) * given.counts)
        return self.family(location, self.family.SPREAD(given.shape, given.rate))

    def without_prediction_error(self, case):
        # A batch of equal values has no scaled likelihood under the flat reference.
        return None if self.rows else case.with_values(prior_mean=0, x=0)

    def likelihood(self, given):
        x = np.atleast_1d(given.x)
        design = np.atleast_2d(given.features) if self.size else exact(np.ones((len(x), 1)))
        return likelihoods.LinearOfUnknownSpread(x, design, self.family.SPREAD)


class UnknownVariance(_Joint):
    model = staticmethod(sp.observers.gaussian_unknown_variance)

    def draw(self, rng, scales, length):
        params, trials = super().draw(rng, scales, length)
        own = {
            "prior_mean": params["prior_mean"],
            "prior_sd": scales.unit / np.sqrt(params["counts"]),
            "prior_noise": scales.unit,
            "noise_trials": 2 * params["shape"],
        }
        return Case(own, trials)

    def prior(self, given):
        shape, counts = given.noise_trials / 2, (given.prior_noise / given.prior_sd) ** 2
        location = distributions.Normal(exact([given.prior_mean]), exact([[counts]]))
        return self.family(location, distributions.InverseGamma(shape, shape * given.prior_noise**2))


class UnknownVarianceOfBatches(_Joint):
    references = ("flat", "prior")
    rows = (4,)
    dims = (("x", ("row",)),)

    @staticmethod
    def model(x=None, *, prior_mean, counts, shape, rate):
        variance = numpyro.sample("variance", dist.InverseGamma(shape, rate))
        mean = numpyro.sample("mean", dist.Normal(prior_mean, jnp.sqrt(variance / counts)))
        with numpyro.plate("row", 4):
            numpyro.sample("x", dist.Normal(mean, jnp.sqrt(variance)), obs=x)


class UnknownPrecision(_Joint):
    sites = ("mean", "precision")
    family = distributions.NormalGamma

    @staticmethod
    def model(x=None, *, prior_mean, counts, shape, rate):
        precision = numpyro.sample("precision", dist.Gamma(shape, rate))
        mean = numpyro.sample("mean", dist.Normal(prior_mean, (counts * precision) ** -0.5))
        numpyro.sample("x", dist.Normal(mean, precision**-0.5), obs=x)


class UnknownPrecisionOfBatches(UnknownPrecision):
    references = ("flat", "prior")
    rows = (3,)
    dims = (("x", ("row",)),)

    @staticmethod
    def model(x=None, *, prior_mean, counts, shape, rate):
        precision = numpyro.sample("precision", dist.Gamma(shape, rate))
        mean = numpyro.sample("mean", dist.Normal(prior_mean, (counts * precision) ** -0.5))
        with numpyro.plate("row", 3):
            numpyro.sample("x", dist.Normal(mean, precision**-0.5), obs=x)


class RegressionOfUnknownVariance(_Joint):
    sites = ("weights", "variance")
    size = 2
    dims = (("prior_mean", ("feature",)), ("features", ("feature",)))

    @staticmethod
    def model(x=None, *, prior_mean, counts, shape, rate, features):
        variance = numpyro.sample("variance", dist.InverseGamma(shape, rate))
        weights = numpyro.sample("weights", dist.Normal(prior_mean, jnp.sqrt(variance / counts)).to_event(1))
        numpyro.sample("x", dist.Normal(features @ weights, jnp.sqrt(variance)), obs=x)


class RegressionOfUnknownVarianceOnBatches(RegressionOfUnknownVariance):
    references = ("flat", "prior")
    rows = (5,)
    dims = (("prior_mean", ("feature",)), ("features", ("row", "feature")), ("x", ("row",)))

    @staticmethod
    def model(x=None, *, prior_mean, counts, shape, rate, features):
        variance = numpyro.sample("variance", dist.InverseGamma(shape, rate))
        weights = numpyro.sample("weights", dist.Normal(prior_mean, jnp.sqrt(variance / counts)).to_event(1))
        with numpyro.plate("row", 5):
            numpyro.sample("x", dist.Normal(features @ weights, jnp.sqrt(variance)), obs=x)
