"""Normal beliefs about means and regression coefficients, where the noise is known."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import surprise_ppl as sp
from tests.engines.conjugate.problems.base import Case, Problem, log_uniform
from tests.oracle import distributions, likelihoods
from tests.oracle.arithmetic import exact, identity, inverse


def centre_and_truth(rng, scales, size=None):
    centre = scales.offset + scales.unit * rng.normal(size=size)
    return centre, centre + scales.unit * scales.distance * rng.normal(size=size)


def _noise(rng, scales, length):
    return scales.unit * log_uniform(rng, 0.5, 2, length)


def _covariance(rng, size):
    factor = rng.normal(size=(size, size + 2))
    product = factor @ factor.T / size
    return (product + product.T) / 2


class Gaussian(Problem):
    model = staticmethod(sp.observers.gaussian)
    sites = ("mean",)
    size = None
    rows = ()

    def draw(self, rng, scales, length):
        centre, truth = centre_and_truth(rng, scales, self.size)
        params = {"prior_mean": centre, "prior_sd": scales.unit / np.sqrt(scales.counts)}
        noise = _noise(rng, scales, length)
        covariates, mean = self.covariates(rng, truth, length)
        x = mean + rng.normal(0, noise, (*self.rows, length)).T
        return Case(params, {"x": x, "noise": noise, **covariates})

    def covariates(self, rng, truth, length):
        """The trials' other arguments, and the mean of x."""
        return {}, truth

    def prior(self, given):
        mean = np.atleast_1d(given.prior_mean)
        return distributions.Normal(mean, identity(len(mean)) / given.prior_sd**2)

    def design(self, given):
        return exact(np.ones((np.size(given.x), 1)))

    def without_prediction_error(self, case):
        # With one row, the belief is then also the scaled likelihood, where γ has its kink.
        return case.with_values(prior_mean=0, prior_sd=2, noise=2, x=0)

    def likelihood(self, given):
        x = np.atleast_1d(given.x)
        return likelihoods.Linear(x, self.design(given), identity(len(x)) * given.noise**2)


class WeightedGaussian(Gaussian):
    @staticmethod
    def model(x=None, *, prior_mean, prior_sd, noise, weight):
        mean = numpyro.sample("mean", dist.Normal(prior_mean, prior_sd))
        with numpyro.handlers.scale(scale=weight):
            numpyro.sample("x", dist.Normal(mean, noise), obs=x)

    def covariates(self, rng, truth, length):
        return {"weight": log_uniform(rng, 0.1, 10, length)}, truth

    def likelihood(self, given):
        return likelihoods.Weighted(super().likelihood(given), given.weight)


class GaussianBatches(Gaussian):
    rows = (3,)
    dims = (("x", ("row",)),)

    @staticmethod
    def model(x=None, *, prior_mean, prior_sd, noise):
        mean = numpyro.sample("mean", dist.Normal(prior_mean, prior_sd))
        with numpyro.plate("row", 3):
            numpyro.sample("x", dist.Normal(mean, noise), obs=x)


class Arms(Gaussian):
    size = 3
    dims = (("prior_mean", ("option",)),)

    @staticmethod
    def model(x=None, *, prior_mean, prior_sd, noise, arm):
        with numpyro.plate("arms", 3):
            mean = numpyro.sample("mean", dist.Normal(prior_mean, prior_sd))
        numpyro.sample("x", dist.Normal(mean[arm], noise), obs=x)

    def covariates(self, rng, truth, length):
        arm = rng.choice(3, length)
        return {"arm": arm}, truth[arm]

    def priors(self, given):
        return [distributions.Normal(exact([m]), identity(1) / given.prior_sd**2) for m in given.prior_mean]

    def block(self, given):
        return None if np.isnan(float(given.arm)) else int(given.arm)


class Slope(Gaussian):
    sites = ("weights",)

    @staticmethod
    def model(x=None, *, prior_mean, prior_sd, noise, features):
        weights = numpyro.sample("weights", dist.Normal(prior_mean, prior_sd))
        numpyro.sample("x", dist.Normal(weights * features, noise), obs=x)

    def covariates(self, rng, truth, length):
        features = rng.normal(size=(length, *self.rows, *np.shape(truth)))
        return {"features": features}, np.dot(features, truth)

    def design(self, given):
        return np.atleast_2d(given.features)


class Regression(Slope):
    size = 3
    references = ("prior",)
    dims = (("prior_mean", ("feature",)), ("features", ("feature",)))

    @staticmethod
    def model(x=None, *, prior_mean, prior_sd, noise, features):
        weights = numpyro.sample("weights", dist.Normal(prior_mean, prior_sd).to_event(1))
        numpyro.sample("x", dist.Normal(features @ weights, noise), obs=x)


class RegressionOnBatches(Slope):
    size = 2
    rows = (4,)
    dims = (("prior_mean", ("feature",)), ("features", ("row", "feature")), ("x", ("row",)))

    @staticmethod
    def model(x=None, *, prior_mean, prior_sd, noise, features):
        weights = numpyro.sample("weights", dist.Normal(prior_mean, prior_sd).to_event(1))
        with numpyro.plate("row", 4):
            numpyro.sample("x", dist.Normal(features @ weights, noise), obs=x)


class Multivariate(Problem):
    sites = ("mean",)
    dims = (
        ("x", ("axis",)),
        ("prior_mean", ("axis",)),
        ("prior_covariance", ("axis", "other")),
        ("covariance", ("axis", "other")),
    )

    @staticmethod
    def model(x=None, *, prior_mean, prior_covariance, covariance):
        mean = numpyro.sample("mean", dist.MultivariateNormal(prior_mean, prior_covariance))
        numpyro.sample("x", dist.MultivariateNormal(mean, covariance), obs=x)

    def draw(self, rng, scales, length):
        centre, truth = centre_and_truth(rng, scales, 3)
        prior, noise = (_covariance(rng, 3) * scales.unit**2 for _ in range(2))
        params = {"prior_mean": centre, "prior_covariance": prior / scales.counts, "covariance": noise}
        return Case(params, {"x": rng.multivariate_normal(truth, noise, length, method="cholesky")})

    # Only a covariance's symmetric part counts, which matters when one entry is varied.
    def prior(self, given):
        covariance = (given.prior_covariance + given.prior_covariance.T) / 2
        return distributions.Normal(given.prior_mean, inverse(covariance))

    def without_prediction_error(self, case):
        params = {**case.params, "prior_covariance": case.params["covariance"]}
        return Case(params, case.trials).with_values(prior_mean=0, x=0)

    def likelihood(self, given):
        return likelihoods.Linear(given.x, identity(3), (given.covariance + given.covariance.T) / 2)
