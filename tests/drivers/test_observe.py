"""The shapes, labels and conventions of `observe`."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import plate, sample
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.observers import bernoulli, categorical, gaussian, poisson, transitions
from surprise_ppl.rules import Bayes, Delta, Leaky, SMiLe

PRIOR = {"prior_mean": 0.0, "prior_sd": 2.0}
PARAMS = {**PRIOR, "noise": 2.0}
X = np.array([1.0, -2.0, 9.0, 8.0, 7.5])


def delta_rule(xs, rate, start=0.0):
    estimates = [start]
    for x in xs:
        estimates.append(estimates[-1] + rate * (x - estimates[-1]))
    return np.array(estimates[1:])


@pytest.mark.parametrize(
    "data",
    [
        X,
        X.tolist(),
        jnp.asarray(X),
        pd.Series(X, index=[9, 3, 4, 1, 0]),
        {"x": X},
        pd.DataFrame({" X": X, "other": list("abcde")}),
        xr.DataArray(X, dims="trial"),
        xr.Dataset({"x": ("trial", X)}),
    ],
    ids=lambda data: type(data).__name__,
)
def test_every_form_of_data(data):
    result = sp.observe(gaussian, data, rule=Delta(0.25), params=PARAMS)
    assert_allclose(result["mean_mean"], delta_rule(X, 0.25), rtol=1e-13)


def test_default_outputs_attributes_and_precision():
    result = sp.observe(gaussian, {"x": X, "noise": 2.0}, rule=SMiLe(0.1), params=PRIOR)
    names = ["shannon", "bayesian", "confidence_corrected", "gamma", "prediction", "mean_mean", "mean_sd"]
    assert list(result.data_vars) == names
    assert all(result[name].dtype == np.float64 and result[name].attrs["formula"] for name in names)
    assert not jax.config.jax_enable_x64
    assert result.attrs["engine"] == "conjugate"
    assert result.attrs["rule"] == "SMiLe(m=0.1)"
    assert (result.attrs["argument_noise"], result.attrs["argument_prior_sd"]) == (
        "data: noise",
        "params: 2.0",
    )
    assert "gamma" not in sp.observe(gaussian, X, params=PARAMS)


def stored(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder, sp.observe(*arguments, **options, store=f"{folder}/r") as r:
        xr.testing.assert_identical(r.load(), sp.observe(*arguments, **options))
    return r


@pytest.mark.parametrize("driver", [sp.observe, sp.summarise, stored])
def test_only_observed_trials_can_show_that_a_default_is_undefined(driver):
    params = {"shape": 2, "rate": 1}
    assert "confidence_corrected" not in driver(poisson, {"x": [0, 0], "exposure": [0.0, 0.0]}, params=params)
    assert "confidence_corrected" in driver(
        poisson, {"x": [np.nan] * 2, "exposure": [1.0, 1.0]}, params=params
    )


def test_confidence_corrected_is_a_default_only_where_defined():
    params = {**PRIOR, "prior_noise": 1.0}
    model = sp.observers.gaussian_unknown_variance
    assert "confidence_corrected" not in sp.observe(model, X, params=params)
    data = {"x": [1, 0, 2], "exposure": [1.0, 0.0, 1.0]}
    result = sp.observe(poisson, data, params={"shape": 2, "rate": 1})
    assert_array_equal(result["confidence_corrected"].isnull(), [False, True, False])
    assert result["shannon"][1] == result["bayesian"][1] == 0


def test_units_rescale_surprise_and_not_learning():
    nats, bits, wows = (
        sp.observe(gaussian, X, rule=SMiLe(0.1), params=PARAMS, units=units)
        for units in ("nats", "bits", "wows")
    )
    assert_allclose(bits["shannon"], nats["shannon"] / np.log(2), rtol=1e-14)
    assert_allclose(bits["gamma"], nats["gamma"], rtol=1e-14)
    assert_array_equal(wows["bayesian"], bits["bayesian"])
    assert wows["bayesian"].attrs["units"] == "wows"


def test_sweeps_form_a_grid_of_named_dimensions():
    rates = np.array([0.1, 0.7], np.float32)
    data = xr.Dataset({"x": (("trial", "subject"), np.stack([X, -X], 1))}, {"subject": ["a", "b"]})
    result = sp.observe(gaussian, data, rule=Delta(rates), params={**PARAMS, "prior_mean": [0, 5, 6]})
    assert result["mean_mean"].dims == ("rate", "prior_mean", "subject", "trial")
    chosen = result["mean_mean"].sel(rate=0.7, prior_mean=5, subject="b")
    assert_allclose(chosen, delta_rule(-X, 0.7, 5), rtol=1e-6)


def test_clashing_names_get_a_prefix():
    data = pd.DataFrame({"x": [3, 1], "prediction": [7.0, 8.0]})
    result = sp.observe(poisson, data, rule=Delta([0, 1]), params={"shape": 2, "rate": [1, 4]})
    assert result["prediction"].dims == ("rule_rate", "observer_rate", "trial")
    assert_allclose(result["prediction"].sel(observer_rate=4), [[0.5, 0.5], [0.5, 4]])
    assert_array_equal(result["data_prediction"], [7, 8])


def test_a_dataarray_gives_each_subject_their_own_value():
    data = xr.Dataset({"x": (("subject", "trial"), [X, X])}, {"subject": ["a", "b"]})
    rate = xr.DataArray([0.9, 0.5, 0.2], coords={"subject": ["c", "b", "a"]})
    result = sp.observe(gaussian, data, rule=Delta(rate), params=PARAMS)
    assert_allclose(result["mean_mean"], [delta_rule(X, 0.2), delta_rule(X, 0.5)], rtol=1e-13)
    with pytest.raises(ValueError, match="rate has no value for subject 'a'"):
        sp.observe(gaussian, data, rule=Delta(rate[:2]), params=PARAMS)


def test_a_selected_subject_takes_their_own_value_alone():
    data = xr.Dataset({"x": (("subject", "trial"), [X, X])}, {"subject": ["a", "b"]})
    rate = xr.DataArray([0.9, 0.5, 0.2], coords={"subject": ["c", "b", "a"]})
    result = sp.observe(gaussian, data.sel(subject="b"), rule=Delta(rate), params=PARAMS)
    assert result["mean_mean"].dims == ("trial",) and result["subject"] == "b"
    assert_allclose(result["mean_mean"], delta_rule(X, 0.5), rtol=1e-13)
    outputs = sp.trajectory(gaussian, data.sel(subject="b"), rule=Delta(rate), params=PARAMS)
    assert_allclose(outputs["mean_mean"], delta_rule(X, 0.5), rtol=1e-5)
    with pytest.raises(ValueError, match="rate has no value for subject 'a'"):
        sp.observe(gaussian, data.sel(subject="a"), rule=Delta(rate[:2]), params=PARAMS)


def test_ragged_sequences_with_their_own_priors():
    table = pd.DataFrame(
        {
            "subject": list("aaabb"),
            "run": [1, 1, 2, 1, 1],
            "x": X,
            "prior_mean": [1, 1, 2, 3, 3],
            "note": list("vwxyz"),
        }
    )
    trials = sp.read_trials(table, groups=["subject", "run"])
    result = sp.observe(gaussian, trials, rule=Delta(0.5), params={"prior_sd": 2, "noise": 2})
    gap = np.nan
    assert_allclose(result["mean_mean"], [[[1, -0.5], [5.5, gap]], [[5.5, 6.5], [gap, gap]]])
    assert all(result[name].where(result["padding"]).isnull().all() for name in result.data_vars)
    assert result["note"].sel(subject="b", run=1).values.tolist() == ["y", "z"]


def test_a_multiindex_splits_sequences():
    index = pd.MultiIndex.from_product([["a", "b"], [0, 1]], names=["subject", "trial"])
    result = sp.observe(gaussian, pd.DataFrame({"x": X[:4]}, index), rule=Delta(1), params=PARAMS)
    assert_allclose(result["prediction"], [[0, 1], [0, 9]], atol=1e-14)


@pytest.mark.parametrize("rule", [Bayes(), Delta(0.3), SMiLe(0.2)], ids=repr)
def test_a_missing_trial_changes_nothing(rule):
    data = {"x": np.insert(X, 2, np.nan), "noise": np.insert(np.full(5, 2.0), 2, np.nan)}
    gapped, whole = (
        sp.observe(gaussian, data, rule=rule, params=PRIOR),
        sp.observe(gaussian, X, rule=rule, params=PARAMS),
    )
    for name in whole.data_vars:
        assert_allclose(np.delete(gapped[name].values, 2), whole[name], rtol=1e-13)
    missed = gapped.isel(trial=2)
    assert all(np.isnan(missed[name]) for name in ("shannon", "bayesian", "confidence_corrected"))
    assert missed["prediction"] == missed["mean_mean"] == gapped["mean_mean"][1]


def test_leaky_forgets_through_missing_trials():
    result = sp.observe(bernoulli, [1, None, None], rule=Leaky(0.5))
    assert_allclose(result["p_mean"], [2 / 3, 1.5 / 2.5, 1.25 / 2.25])


def test_absent_elements_of_a_trial_are_left_out():
    def model(x=None):
        mean = sample("mean", dist.Normal(0, 1))
        with plate("item", 2):
            sample("x", dist.Normal(mean, 1), obs=x)

    data = xr.Dataset({"x": (("trial", "item"), [[3, np.nan], [np.nan, np.nan], [1, 4]])})
    result = sp.observe(model, data)
    assert_allclose(result["mean_mean"], [1.5, 1.5, 2])
    assert_allclose(result["shannon"][:2], [-stats.norm.logpdf(3, 0, 2**0.5), np.nan])
    assert result["prediction"].dims == ("trial", "item")


def test_covariates_keep_their_own_dimension():
    def model(x=None, features=None):
        weights = sample("weights", dist.Normal(0, 1).expand([2]).to_event())
        sample("x", dist.Normal(jnp.sum(features * weights), 1), obs=x)

    rng = np.random.default_rng(0)
    features, x = rng.normal(size=(5, 2)), rng.normal(size=(3, 5))
    data = xr.Dataset({"x": (("subject", "trial"), x), "features": (("trial", "feature"), features)})
    ridge = np.linalg.solve(features.T @ features + np.eye(2), features.T @ x.T).T
    assert_allclose(sp.observe(model, data)["weights_mean"].isel(trial=-1), ridge, rtol=1e-12)


def test_labels_stay_labels():
    tones = ["low", "high", "high", None, "low", "=mid", "low"]
    result = sp.observe(transitions, tones, params={"classes": 3})
    assert result["class"].values.tolist() == result["previous"].values.tolist() == ["=mid", "high", "low"]
    assert result["x"].values.tolist() == tones
    assert_array_equal(result["shannon"].isnull(), [1, 0, 0, 1, 1, 0, 0])
    assert_allclose(result["p_mean"].sel(previous="low", trial=6), [0.4, 0.4, 0.2])
    assert_allclose(result["prediction"].sel(trial=3, **{"class": "high"}), 0.5)


def test_a_fixed_vector_is_not_swept():
    result = sp.observe(categorical, [0, 2], params={"concentration": sp.fixed([1, 2, 5])})
    assert_allclose(result["prediction"], [[1 / 8, 2 / 8, 5 / 8], [2 / 9, 2 / 9, 5 / 9]])


def test_boolean_columns_are_booleans_to_the_model():
    def model(x=None, reversed_=False):
        p = sample("p", dist.Beta(1, 1))
        sample("x", dist.Bernoulli(jnp.where(~reversed_, p, 1 - p)), obs=x)

    result = sp.observe(model, {"x": [True, True, False], "reversed_": [False, True, True]})
    assert_allclose(result["p_mean"], [2 / 3, 2 / 4, 3 / 5])


def test_new_values_and_a_redefined_model_compile_nothing(compilations):
    def run(scale, m, length):
        weights = np.array([scale, 1.0])

        def model(x=None, noise=1):
            sample("x", dist.Normal(sample("mean", dist.Normal(0, weights[0])), noise), obs=x)

        return sp.observe(model, np.ones(length) * scale, rule=SMiLe([m, 0.5]), params={"noise": scale})

    run(3, 0.1, 50)
    assert compilations
    compilations.clear()
    run(2.5, 2, 70)
    assert not compilations


def test_a_changed_global_is_never_served_stale():
    settings = {"noise": 1.0}

    def model(x=None):
        sample("x", dist.Normal(sample("mean", dist.Normal(0, 1)), settings["noise"]), obs=x)

    for settings["noise"] in (1.0, 3.0):
        expected = -stats.norm.logpdf(2, 0, np.hypot(1, settings["noise"]))
        assert_allclose(sp.observe(model, [2.0], outputs="shannon")["shannon"], expected)


def test_no_trial_depends_on_later_trials_or_other_sequences():
    x = np.random.default_rng(1).normal(0, 5, (300, 700))
    updates = []
    batch = sp.observe(
        gaussian,
        xr.DataArray(x, dims=("run", "trial")),
        rule=SMiLe(0.1),
        params=PARAMS,
        progress=lambda *counts: updates.append(counts),
    )
    assert updates[-1] == (x.size, x.size)
    for run in (0, 151, 299):
        alone = sp.observe(gaussian, x[run, :650], rule=SMiLe(0.1), params=PARAMS)
        for name in alone.data_vars:
            assert_allclose(batch[name][run, :650], alone[name], rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("rate", [0.3, 0.01, 1e-5], ids=["forgets", "forgets slowly", "remembers"])
def test_long_sequences_are_exact_however_slowly_they_forget(rate):
    x = np.random.default_rng(2).normal(50, 5, 30_011)
    result = sp.observe(gaussian, x, rule=Delta(rate), params=PARAMS, outputs="mean_mean")
    assert_allclose(result["mean_mean"], delta_rule(x, rate), rtol=1e-11)


def test_a_long_sequence_of_transitions_matches_one_scan():
    x = np.random.default_rng(3).integers(3, size=20_000).astype(float)
    x[::97] = np.nan
    settings = {"rule": SMiLe([0.01, 1.0]), "params": {"classes": 3}, "outputs": ["gamma", "p_mean"]}
    result = sp.observe(transitions, x, **settings)
    with jax.enable_x64(True):
        for name, values in sp.trajectory(transitions, x, **settings).items():
            assert_allclose(result[name], values, rtol=1e-9, atol=1e-12)
