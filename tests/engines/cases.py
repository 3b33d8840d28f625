"""Conjugate observers with data that jump, for holding the other engines to the closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

import surprise_ppl as sp
from surprise_ppl.rules import Bayes, Delta, Leaky, SMiLe, VariationalSMiLe

RULES = [Bayes(), Leaky(0.9), Delta(0.2), SMiLe(0.1), VariationalSMiLe(0.02)]
MEASURES = ["shannon", "bayesian", "confidence_corrected", "log_bayes_factor", "belief_shift", "entropy"]


def regimes(rng, trials):
    return np.cumsum(rng.random(trials) < 0.02)


def jumping(rng, trials, dimensions=()):
    """Unit noise about a mean that jumps by 20."""
    direction = np.ones(dimensions) / np.sqrt(np.prod(dimensions))
    return np.multiply.outer(20.0 * (regimes(rng, trials) % 2), direction) + rng.normal(
        size=(trials, *dimensions)
    )


def classes(rng, trials, count):
    favourite = regimes(rng, trials) % count
    return np.where(rng.random(trials) < 0.7, favourite, rng.integers(count, size=trials))


def vector_mean(x=None):
    mean = sample("mean", dist.Normal(jnp.zeros(jnp.shape(x)), 5.0).to_event())
    sample("x", dist.Normal(mean, 1.0).to_event(), obs=x)


def regression(x=None, time=0.0):
    level, slope = sample("level", dist.Normal(0, 5)), sample("slope", dist.Normal(0, 2))
    sample("x", dist.Normal(level + slope * time, 1.0), obs=x)


def case(name, trials, seed=0):
    """The model, the data and the other settings."""
    rng, observers = np.random.default_rng(seed), sp.observers
    normal = {"prior_mean": 0.0, "prior_sd": 5.0, "noise": 1.0}
    match name.split():
        case ["normal"]:
            return observers.gaussian, jumping(rng, trials), {"params": normal}
        case ["normal", count]:
            return vector_mean, jumping(rng, trials, (int(count),)), {}
        case ["beta"]:
            return observers.bernoulli, classes(rng, trials, 2), {"params": {"concentration1": 0.6}}
        case ["dirichlet", count]:
            return (
                observers.categorical,
                classes(rng, trials, int(count)),
                {"params": {"classes": int(count)}},
            )
        case ["poisson"]:
            counts = rng.poisson(np.where(regimes(rng, trials) % 2, 400, 4))
            return observers.poisson, counts, {"params": {"shape": 2.0, "rate": 0.1}}
        case ["variance"]:
            params = {"prior_mean": 0.0, "prior_sd": 5.0, "prior_noise": 1.0, "noise_trials": 6.0}
            return (
                observers.gaussian_unknown_variance,
                jumping(rng, trials),
                {"params": params, "reference": "prior"},
            )
        case ["regression"]:
            return (
                regression,
                {"x": jumping(rng, trials), "time": rng.normal(1, 1, trials)},
                {"reference": "prior"},
            )


def all_outputs(model, data, rule, settings):
    """The defaults and every measure."""
    return list(dict.fromkeys([*sp.observe(model, data, rule=rule, **settings).data_vars, *MEASURES]))
