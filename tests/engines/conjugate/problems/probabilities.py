"""Beta and Dirichlet beliefs."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import surprise_ppl as sp
from tests.engines.conjugate.problems.base import Case, Problem, log_uniform
from tests.oracle import distributions, likelihoods


def _concentrations_and_truth(rng, scales, shape):
    concentrations = scales.counts * log_uniform(rng, 1 / scales.imbalance, scales.imbalance, shape)
    concentrations = np.clip(concentrations, 1e-3, 1e8)
    truth = concentrations * np.exp(scales.conflict * rng.normal(size=shape))
    return concentrations, truth / truth.sum(-1, keepdims=True)


def _totals(rng, scales, length):
    return np.ceil(scales.events * rng.uniform(0.3, 1, length))


class Bernoulli(Problem):
    model = staticmethod(sp.observers.bernoulli)
    sites = ("p",)

    def draw(self, rng, scales, length):
        (ones, zeros), (p, _) = _concentrations_and_truth(rng, scales, 2)
        return Case({"concentration1": ones, "concentration0": zeros}, self.trials(rng, scales, p, length))

    def trials(self, rng, scales, p, length):
        return {"x": rng.binomial(1, p, length)}

    def prior(self, given):
        return distributions.Beta(np.array([given.concentration1, given.concentration0]))

    def likelihood(self, given):
        return likelihoods.Binomial(given.x, 1)


class WeightedBernoulli(Bernoulli):
    @staticmethod
    def model(x=None, *, concentration1, concentration0, weight):
        p = numpyro.sample("p", dist.Beta(concentration1, concentration0))
        with numpyro.handlers.scale(scale=weight):
            numpyro.sample("x", dist.Bernoulli(p), obs=x)

    def trials(self, rng, scales, p, length):
        return super().trials(rng, scales, p, length) | {"weight": log_uniform(rng, 0.1, 10, length)}

    def likelihood(self, given):
        return likelihoods.Weighted(super().likelihood(given), given.weight)


class Binomial(Bernoulli):
    @staticmethod
    def model(x=None, *, concentration1, concentration0, total):
        p = numpyro.sample("p", dist.Beta(concentration1, concentration0))
        numpyro.sample("x", dist.Binomial(total, p), obs=x)

    def trials(self, rng, scales, p, length):
        total = _totals(rng, scales, length)
        return {"x": rng.binomial(total.astype(int), p), "total": total}

    def without_prediction_error(self, case):
        # The belief is then also the scaled likelihood, where γ has its kink.
        return case.with_values(concentration1=3, concentration0=3, total=4, x=2)

    def likelihood(self, given):
        return likelihoods.Binomial(given.x, given.total)


class Geometric(Bernoulli):
    @staticmethod
    def model(x=None, *, concentration1, concentration0):
        p = numpyro.sample("p", dist.Beta(concentration1, concentration0))
        numpyro.sample("x", dist.Geometric(p), obs=x)

    def draw(self, rng, scales, length):
        (ones, zeros), (p, _) = _concentrations_and_truth(rng, scales, 2)
        params = {"concentration1": ones, "concentration0": min(zeros * scales.events, 1e8)}
        return Case(params, {"x": rng.geometric(max(p / scales.events, 1e-8), length) - 1})

    def without_prediction_error(self, case):
        return case.with_values(concentration1=2, concentration0=2, x=2)

    def likelihood(self, given):
        return likelihoods.Geometric(given.x)


class Categorical(Problem):
    model = staticmethod(sp.observers.categorical)
    sites = ("p",)
    dims = (("concentration", ("kind",)),)

    def draw(self, rng, scales, length):
        concentration, p = _concentrations_and_truth(rng, scales, 4)
        return Case({"concentration": concentration}, {"x": rng.choice(4, length, p=p)})

    def prior(self, given):
        return distributions.Dirichlet(given.concentration)

    def likelihood(self, given):
        return likelihoods.categorical(given.x, len(given.concentration))


class Multinomial(Categorical):
    dims = (("concentration", ("kind",)), ("x", ("kind",)))

    @staticmethod
    def model(x=None, *, concentration, total):
        p = numpyro.sample("p", dist.Dirichlet(concentration))
        numpyro.sample("x", dist.Multinomial(total, p), obs=x)

    def draw(self, rng, scales, length):
        concentration, p = _concentrations_and_truth(rng, scales, 3)
        total = _totals(rng, scales, length)
        return Case(
            {"concentration": concentration}, {"x": rng.multinomial(total.astype(int), p), "total": total}
        )

    def without_prediction_error(self, case):
        return case.with_values(concentration=3, total=6, x=2)

    def likelihood(self, given):
        return likelihoods.Multinomial(given.x, given.total)


class Transitions(Categorical):
    model = staticmethod(sp.observers.transitions)
    dims = (("concentration", ("source", "target")),)

    def draw(self, rng, scales, length):
        concentration, _ = _concentrations_and_truth(rng, scales, (3, 3))
        return Case({"concentration": concentration}, {"x": rng.choice(3, length, p=[0.6, 0.2, 0.2])})

    def priors(self, given):
        return [distributions.Dirichlet(row) for row in given.concentration]

    def block(self, given):
        return None if np.isnan(given.previous) else int(given.previous)
