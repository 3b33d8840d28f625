"""`sp.state` and `sp.local` in plain NumPyro, and their misuse."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

import surprise_ppl as sp

WALK = {"prior_mean": 0.0, "prior_sd": 2.0, "step": 0.3, "noise": 1.0}


def test_in_plain_numpyro_a_model_is_its_first_trial():
    def model(x=None):
        mean = sp.state("mean", dist.Normal(1.0, 2.0), lambda last: dist.Normal(last, 0.3))
        numpyro.sample("x", dist.Normal(mean + sp.local("error", dist.Normal(0.0, 0.5)), 1.0), obs=x)

    ours, _ = log_density(model, (1.5,), {}, {"mean_last": 0.4, "mean": 0.6, "error": 0.2})
    assert ours == pytest.approx(
        stats.norm.logpdf([0.4, 0.6, 0.2, 1.5], [1, 0.4, 0, 0.8], [2, 0.3, 0.5, 1]).sum()
    )


def moving(initial, step):
    def model(x=None):
        numpyro.sample("x", dist.Normal(jnp.sum(sp.state("level", initial, step)), 1.0), obs=x)

    return model


def started_from_a_state(x=None):
    first = sp.state("first", dist.Normal(), dist.Normal)
    numpyro.sample("x", dist.Normal(sp.state("level", dist.Normal(first), dist.Normal)), obs=x)


def fixed_from_a_state(x=None):
    numpyro.sample(
        "x",
        dist.Normal(numpyro.sample("level", dist.Normal(sp.state("first", dist.Normal(), dist.Normal)))),
        obs=x,
    )


MISUSES = {
    r"shape \(2,\) from the first trial": moving(dist.Normal(), lambda last: dist.Normal(last * jnp.ones(2))),
    "support real numbers from 0 to inf": moving(dist.Normal(), dist.LogNormal),
    "support real numbers from -inf to inf": moving(dist.Beta(1.0, 1.0), dist.Normal),
    "support whole numbers from 0 to 2": moving(
        dist.Bernoulli(0.5), lambda last: dist.Categorical(jnp.eye(3)[last])
    ),
    "must be a function": moving(dist.Normal(), dist.Normal()),
    "must be a NumPyro distribution": moving(dist.Normal(), lambda last: last + 1),
    "can't be conditioned": handlers.condition(moving(dist.Normal(), dist.Normal), {"level": 1.0}),
    "Read that in its step": started_from_a_state,
    "Make it an sp.local": fixed_from_a_state,
}


@pytest.mark.parametrize(("message", "model"), MISUSES.items())
def test_a_misused_state_is_named(message, model):
    with pytest.raises(sp.InputError, match=f"'level'.*{message}"):
        sp.observe(model, np.zeros(3))


@pytest.mark.parametrize("elapsed", [-1.0, np.nan, np.inf])
@pytest.mark.parametrize("x", [0.5, np.nan])
def test_an_invalid_time_names_the_site_and_the_trial(elapsed, x):
    data = {"x": [0.0, 1.0, x, 0.0], "elapsed": [1.0, 0.0, elapsed, 1.0]}
    with pytest.raises(sp.InputError, match=rf"step of site 'mean'.*elapsed = {elapsed:g}.* trial 2"):
        sp.observe(sp.observers.random_walk, data, params=WALK, outputs="shannon")


def test_a_negative_scale_is_refused():
    data = {"x": [0.0, 1.0, 0.5, 0.0], "elapsed": [1.0, 0.0, 2.0, 1.0]}
    with pytest.raises(sp.InputError, match=r"scale of the step of site 'mean'.*step = -0.3.* trial 0"):
        sp.observe(sp.observers.random_walk, data, params=WALK | {"step": -0.3}, outputs="shannon")


def test_one_batch_has_no_trials_to_move_over():
    with pytest.raises(sp.InputError, match="has a state or a local"):
        sp.surprise(sp.observers.random_walk, {"x": 0.5}, params=WALK)
