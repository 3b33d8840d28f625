"""`trajectory` under JAX's transformations and inside NumPyro."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers, sample
from numpyro.infer.util import log_density
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.observers import bernoulli, gaussian, transitions
from surprise_ppl.rules import Delta, SMiLe

PARAMS = {"prior_mean": 0.0, "prior_sd": 2.0, "noise": 1.0}
X = np.array([1.0, np.nan, 9.0, 8.0])


def test_it_follows_the_callers_precision_and_matches_observe():
    expected = sp.observe(gaussian, X, rule=SMiLe([0.1, 2]), params=PARAMS)
    for x64, dtype, tolerance in ((False, np.float32, 1e-5), (True, np.float64, 1e-12)):
        with jax.enable_x64(x64):
            outputs = sp.trajectory(gaussian, X, rule=SMiLe([0.1, 2]), params=PARAMS)
        assert list(outputs) == list(expected.data_vars)
        for name, values in outputs.items():
            assert values.dtype == dtype
            assert_allclose(values, expected[name], rtol=tolerance)


def test_rules_and_data_pass_through_jit_and_vmap():
    x = np.random.default_rng(0).integers(3, size=(2, 20))

    @jax.jit
    @jax.vmap
    def gamma(rule, x):
        return sp.trajectory(transitions, x, rule=rule, params={"classes": 3}, outputs="gamma")["gamma"]

    for m, row, values in zip((0.1, 3.0), x, gamma(SMiLe(jnp.array([0.1, 3.0])), x), strict=True):
        assert_allclose(
            values, sp.observe(transitions, row, rule=SMiLe(m), params={"classes": 3})["gamma"], rtol=1e-4
        )


def test_it_runs_inside_a_numpyro_model_without_leaking_sites():
    def subject():
        start = sample("start", dist.Normal())

        def observer(x=None):
            sample("x", dist.Normal(sample("mean", dist.Normal(start, 1.0)), 1.0), obs=x)

        estimate = sp.trajectory(observer, [4.0], rule=Delta(sample("rate", dist.Uniform())))["mean_mean"]
        sample("report", dist.Normal(estimate[0], 1.0), obs=3.0)

    assert list(handlers.trace(handlers.seed(subject, 0)).get_trace()) == ["start", "rate", "report"]
    value, slope = jax.value_and_grad(lambda at: log_density(subject, (), {}, at)[0])(
        {"start": 1.0, "rate": 0.5}
    )
    assert_allclose(value, stats.norm.logpdf(1) + stats.norm.logpdf(0.5), rtol=1e-6)
    assert_allclose([slope["start"], slope["rate"]], [-1 + 0.5 * 0.5, 0.5 * 3], rtol=1e-5)


def test_tables_and_labels_are_accepted():
    outputs = sp.trajectory(bernoulli, pd.DataFrame({"X": ["no", "yes", "yes"]}))
    assert_allclose(outputs["p_mean"], [1 / 3, 2 / 4, 3 / 5], rtol=1e-6)


def test_invalid_values_raise_if_known_and_give_nan_if_traced():
    def run(x, m):
        return sp.trajectory(bernoulli, x, rule=SMiLe(m))["p_mean"]

    with pytest.raises(ValueError, match="x = 2 at trial 1"):
        run([1, 2, 0], 0.1)
    assert_array_equal(np.isnan(jax.jit(run)(jnp.array([1, 2, 0]), 0.1)), [False, True, True])
    assert np.isnan(jax.jit(run)(jnp.array([1, 1, 0]), -0.1)).all()


def test_an_improper_scaled_likelihood_gives_nan():
    def waiting(x=None):
        sample("x", dist.Exponential(sample("rate", dist.Gamma(2, 1))), obs=x)

    x = [1.0, 0.0, 2.0]
    under_bayes = sp.trajectory(waiting, x, outputs=["confidence_corrected", "rate_mean"])
    assert_array_equal(np.isnan(under_bayes["confidence_corrected"]), [False, True, False])
    assert_allclose(under_bayes["rate_mean"], [3 / 2, 4 / 2, 5 / 4], rtol=1e-6)
    assert_array_equal(np.isnan(sp.trajectory(waiting, x, rule=SMiLe(0.1))["gamma"]), [False, True, True])
