"""Observed sites that read no trial's data belong to the prior. Each model has a twin that declares it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.rules import Bayes, ChangePoint, Delta, Leaky, SMiLe, VariationalSMiLe

X = np.array([2.5, np.nan, 4.0, -3.0])
OUTPUTS = ["shannon", "bayesian", "log_bayes_factor", "prediction", "entropy_before"]
slow = pytest.mark.slow


def calibrated(x=None, calibration=3.0, noise=2.0):
    mean = sample("mean", dist.Normal(0.0, 4.0))
    sample("calibration", dist.Normal(mean, noise), obs=calibration)
    sample("x", dist.Normal(mean, 1.0), obs=x)


def declared(x=None, calibration=3.0):
    sample("x", dist.Normal(sample("mean", dist.Normal(0.8 * calibration, 3.2**0.5)), 1.0), obs=x)


def penalised(x=None, calibration=3.0):
    mean = sample("mean", dist.Normal(0.0, 4.0))
    numpyro.factor("penalty", -((mean - calibration) ** 2) / 8)
    sample("x", dist.Normal(mean, 1.0), obs=x)


def hierarchy(x=None):
    centre = sample("centre", dist.StudentT(3.0, 0.0, 10.0))
    sample("x", dist.Normal(sample("mean", dist.Normal(centre, 3.2**0.5)), 1.0), obs=x)


def coins(x=None, arm=0, practised=True):
    with numpyro.plate("arms", 2):
        p = sample("p", dist.Beta(1.0 + (not practised) * jnp.array([0, 2]), 1.0 + (not practised)))
    if practised:
        sample("practice", dist.Bernoulli(p[jnp.array([0, 1, 1, 1])]), obs=jnp.array([0, 1, 1, 0]))
    sample("x", dist.Bernoulli(p[arm]), obs=x)


def assert_same(result, expected, rtol=1e-9):
    for name in expected:
        assert_allclose(result[name], expected[name], rtol=rtol, atol=rtol, err_msg=name)


@pytest.mark.parametrize("handler", [handlers.condition, handlers.substitute, handlers.do])
def test_a_fixed_hyperparameter_is_not_scored(handler):
    result = sp.observe(handler(hierarchy, {"centre": 2.4}), X, outputs=["shannon", "prediction"])
    assert (result.attrs["engine"], result.attrs["latent_sites"]) == ("conjugate", "mean")
    assert_allclose(result["shannon"][0], -stats.norm.logpdf(2.5, 2.4, 4.2**0.5))
    assert_allclose(result["prediction"][:2], [2.4, 2.4 + 0.1 * 3.2 / 4.2])


@pytest.mark.parametrize(
    ("model", "engine", "rule", "reference"),
    [
        (calibrated, "conjugate", Leaky(0.5), "flat"),
        *(
            pytest.param(model, engine, rule, reference, marks=slow)
            for model, engine in [(calibrated, "conjugate"), (penalised, "grid"), (calibrated, "particles")]
            for rule, reference in [
                (Leaky(0.7), "flat"),
                (ChangePoint(0.2), "flat"),
                (SMiLe(0.3), "prior"),
                (VariationalSMiLe(0.3), "flat"),
            ]
        ),
    ],
)
def test_a_calibration_counts_once(model, engine, rule, reference):
    settings = {"rule": rule, "reference": reference, "outputs": OUTPUTS}
    settings["params"] = {"calibration": [3.0, -20.0]}
    tolerance = {"conjugate": 1e-9, "grid": 1e-5, "particles": 2e-2}[engine]
    assert_same(
        sp.observe(model, X, engine=engine, **settings), sp.observe(declared, X, **settings), tolerance
    )


def test_a_factor_reweights_hypotheses():
    def model(x=None):
        kind = sample("kind", dist.Bernoulli(0.5))
        numpyro.factor("preference", jnp.log(3.0) * kind + 7)
        sample("x", dist.Normal(3.0 * kind, 1.0), obs=x)

    result = sp.observe(model, [1.0, 2.5], rule=Leaky(0.0), outputs="shannon")
    expected = -np.log(0.25 * stats.norm.pdf([1.0, 2.5]) + 0.75 * stats.norm.pdf([1.0, 2.5], 3))
    assert_allclose(result["shannon"], expected)


@pytest.mark.parametrize("rule", [Delta(0.3), pytest.param(ChangePoint(0.2), marks=slow)])
def test_practice_trials_inform_their_own_blocks(rule):
    data = {"x": [1, 0, 1, 1], "arm": [0, 1, 1, 0]}
    settings = {"rule": rule, "reference": "prior", "outputs": ["shannon", "p_mean"], "engine": "conjugate"}
    assert_same(
        sp.observe(coins, data, **settings), sp.observe(coins, data, params={"practised": False}, **settings)
    )


@slow
@pytest.mark.parametrize("offset", [0, 1e6])
def test_conditions_equal_earlier_trials(offset):
    earlier = offset + np.array([1.0, 2.5, 0.5])

    def model(x=None, seen=False):
        sd = sample("precision", dist.Gamma(2.0, 1.0)) ** -0.5
        mean = sample("mean", dist.Normal(0.0, 1e7 * sd))
        if seen:
            sample("earlier", dist.Normal(mean, sd), obs=earlier)
        sample("x", dist.Normal(mean, sd), obs=x)

    settings = {"outputs": ["shannon", "bayesian", "precision_mean"], "engine": "conjugate"}
    expected = sp.observe(model, [*earlier, *offset + X], **settings).isel(trial=slice(3, None))
    assert_same(sp.observe(model, offset + X, params={"seen": True}, **settings), expected, 1e-7)


def test_columns_that_hold_for_a_whole_sequence_reach_the_prior():
    variables = {
        "x": ("trial", X),
        "calibration": ("subject", [3.0, 1.0]),
        "noise": ("trial", np.full(4, 2.0)),
    }
    result = sp.observe(calibrated, xr.Dataset(variables), outputs="shannon")
    assert_same(result, sp.observe(declared, X, params={"calibration": [3.0, 1.0]}, outputs="shannon"))


def test_a_constant_observation_that_reads_the_trial_is_scored_on_each():
    def model(x=None, cue=0.0):
        mean = sample("mean", dist.Normal(0.0, 4.0))
        sample("zero", dist.Normal(mean - cue, 2.0), obs=0.0)
        sample("x", dist.Normal(mean, 1.0), obs=x)

    result = sp.observe(model, {"x": X, "cue": [1.0, np.nan, 2.0, 3.0]}, outputs=["mean_mean", "prediction"])
    assert_allclose(result["mean_mean"][-1], (3.5 + 6 / 4) / (1 / 16 + 3 + 3 / 4))
    assert_allclose(result["prediction"][1:], result["mean_mean"][:-1])


@slow
def test_streams_gradients_and_simulations():
    rule, outputs = Leaky(0.5), ["shannon"]
    streams = [sp.Stream(model, rule, outputs=outputs) for model in (calibrated, declared)]
    assert_allclose(*([stream.update(x)["shannon"] for x in X] for stream in streams))

    def surprise(calibration, model):
        result = sp.trajectory(model, X, rule=rule, params={"calibration": calibration}, outputs=outputs)
        return jnp.nansum(result["shannon"])

    slopes = [jax.grad(surprise)(1.0, model) for model in (declared, calibrated, penalised)]
    assert_allclose(slopes[1:], slopes[0], rtol=1e-3)

    data, response = xr.Dataset({"x": ("trial", X)}), sp.responses.Estimate(noise=0.1)
    assert_allclose(
        *(sp.simulate(m, data, rule=rule, response=response).response for m in (calibrated, declared))
    )


def test_a_batch():
    settings = {"given": [1.0], "reference": "prior"}
    assert_same(sp.surprise(calibrated, X, **settings), sp.surprise(declared, X, **settings))


@slow
@pytest.mark.parametrize("model", [penalised, lambda x: calibrated(np.asarray(x))])
def test_a_batch_by_draws(model):
    result, exact = sp.surprise(model, X[2:], engine="draws"), sp.surprise(declared, X[2:])
    for name in ("shannon", "bayesian", "confidence_corrected"):
        assert abs(result[name] - exact[name]) < 4 * result[f"{name}_se"]
    assert_same(sp.surprise(calibrated, 3), sp.surprise(declared, 3.0))


@slow
def test_draws_of_the_belief_and_of_the_prior():
    draws = sp.belief_draws(coins, {"x": [1, 0, 1, 1], "arm": [0, 1, 1, 1]}, rule=Delta(0.3))
    assert sp.check_engine(draws)["agrees"].all()
    assert_allclose(draws["prior"]["p"].mean(["chain", "draw"]), [1 / 3, 3 / 5], atol=0.02)


def test_an_invalid_condition_is_refused():
    with pytest.raises(sp.InputError, match=r"argument of the prior can't be NaN.*calibration"):
        sp.observe(calibrated, X, params={"calibration": np.nan}, rule=Bayes(), outputs="shannon")
