"""Small data sets, and the textbook models that they come from, in NumPy."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr

import surprise_ppl as sp
from surprise_ppl.fitting.behaviour import Behaviour
from surprise_ppl.fitting.observer import Candidate, Options

NOISE = 5.0
DIMS = ("subject", "run", "trial")
X = np.array([4.0, -2.0, 9.0, np.nan, 7.0, 1.0])
COINS = np.array([1, 1, 0, 1, 1, 0])
HEADS = np.cumsum(COINS)
HALF = sp.rules.Delta(0.5)
REPORTS = np.linspace(-3, 5, 6)
GAUSSIAN = {"noise": 2.0, "degrees": np.inf}


def tracker(x=None):
    """Its prior is as wide as the noise, so Delta is the textbook delta rule."""
    mean = numpyro.sample("mean", dist.Normal(0.0, NOISE))
    numpyro.sample("x", dist.Normal(mean, NOISE), obs=x)


def bandit(x=None, arm=0):
    with numpyro.plate("arms", 2):
        p = numpyro.sample("p", dist.Beta(1.0, 1.0))
    numpyro.sample("x", dist.Bernoulli(p[arm]), obs=x)


def delta_rule(x, rate):
    """The estimate before each trial. `rate` broadcasts against all but the trials' axis."""
    estimate, before = 0 * x[..., 0] * rate, []
    for outcome in np.moveaxis(x, -1, 0):
        before.append(estimate)
        estimate = np.where(np.isnan(outcome), estimate, estimate + rate * (outcome - estimate))
    return np.stack(before, axis=-1)


def reports(rates, trials=30, noise=3.0, seed=0):
    """`rates` is (subjects, runs)."""
    rng, rates = np.random.default_rng(seed), np.asarray(rates)
    x = np.repeat(rng.normal(0, 15, (*rates.shape, trials // 5)), 5, axis=-1)
    x += rng.normal(0, NOISE, x.shape)
    response = delta_rule(x, rates) + rng.normal(0, noise, x.shape)
    coords = {"subject": [f"s{n}" for n in range(len(x))], "run": 1 + np.arange(x.shape[1])}
    return xr.Dataset({"x": (DIMS, x), "response": (DIMS, response)}, coords)


def checked(model, data, response, rule=HALF, params=None):
    rule = sp.rules.Bayes() if isinstance(model, sp.Learner) else rule
    candidate = Candidate(model, rule, params or {}, response)
    return Behaviour(candidate, candidate.read(data, None), Options(by=None)).parts[0]


def scored(*arguments, **options):
    """The package's log-likelihood of each response of one sequence, with every parameter fixed."""
    with jax.enable_x64(True):
        found = checked(*arguments, **options)
        density = jax.jit(found.scorer.log_density)(found.pilot.inputs, found.fixed, found.prepared)
        return np.where(found.scored, density, np.nan)[0]
