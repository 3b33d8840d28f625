"""Small data sets, and the textbook models that they come from, in NumPy."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr

NOISE = 5.0
DIMS = ("subject", "run", "trial")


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
