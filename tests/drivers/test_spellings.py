"""Flags, labels, gaps and dimensions that could be misread in silence."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample

import surprise_ppl as sp


def level():
    return sample("mean", dist.Normal(0, 1))


@pytest.mark.parametrize("ones", [np.ones(4, bool), np.ones(4)], ids=["booleans", "numbers"])
def test_a_negated_previous(ones):
    def repeats(x=None, previous=False):
        p = sample("p", dist.Beta(1, 1))
        sample("x", dist.Bernoulli(jnp.where(~previous, 1 - p, p)), obs=x)

    assert_allclose(sp.observe(repeats, ones)["p_mean"], [1 / 2, 2 / 3, 3 / 4, 4 / 5])


@pytest.mark.parametrize("flags", [[True, False], [1, 0], ["yes", "no"]])
def test_a_flag_in_any_coding_beside_an_index(flags):
    def model(x=None, catch=False, size=0):
        mean = level()
        with handlers.mask(mask=~catch):
            sample("x", dist.Normal(mean, jnp.array([3.0, 1.0])[size]), obs=x)

    result = sp.observe(model, {"x": [9.0, 4.0], "catch": flags, "size": [0, 1]})
    assert_allclose(result["mean_mean"], [0, 2])
    with pytest.raises(ValueError, match=r"catch is a flag.*trial 1"):
        sp.observe(model, {"x": [9.0, 4.0], "catch": [1, 2], "size": [0, 1]})


def shifted(x=None, offset=0.0):
    sample("x", dist.Normal(level(), 1), obs=x - offset)


def test_labels_are_never_amounts_or_shifted_indices():
    for offset in (pd.Categorical([10, 25]), ["10", "25"]):
        with pytest.raises(ValueError, match="uses it as a number"):
            sp.observe(
                lambda x, offset: sample("x", dist.Normal(level() + offset), obs=x),
                {"x": [1, 2], "offset": offset},
            )

    def sized(x=None, size=0):
        sample("x", dist.Normal(level(), jnp.array([1.0, 5, 25])[size]), obs=x)

    with pytest.raises(ValueError, match="chooses among 3 entries"):
        sp.observe(sized, {"x": [1.0], "size": ["c"]})


def test_only_the_observation_may_be_absent():
    assert_allclose(sp.observe(shifted, {"x": [3, np.nan], "offset": [1, np.nan]})["mean_mean"], [1, 1])
    with pytest.raises(ValueError, match="offset = nan at trial 1"):
        sp.observe(shifted, {"x": [3, 3], "offset": [1, np.nan]})


@pytest.mark.parametrize(
    "transform", [lambda x: jnp.array([1.0, 2, 3])[x], lambda x: jnp.where(x > 1, x + 1, 0)]
)
def test_gaps_survive_a_transform_that_swallows_nan(transform):
    def model(x=None):
        mean = level()
        with plate("item", 2):
            sample("x", dist.Normal(mean, 1), obs=transform(x))

    result = sp.observe(model, [[2, 2], [np.nan, np.nan], [np.nan, 2]])
    assert_allclose(result["mean_mean"], [2, 2, 9 / 4])


def test_several_draws_from_one_probability():
    def pooled(x=None):
        p = sample("p", dist.Dirichlet(jnp.ones(3)))
        with plate("draw", 2):
            sample("x", dist.Categorical(p), obs=x)

    result = sp.observe(pooled, [[1, 1], [1, 0]], outputs=["prediction", "prediction_error", "learning_rate"])
    assert_allclose(result["prediction"][1], [[0.2, 0.6, 0.2]] * 2)
    assert_allclose(result["prediction_error"][1], [[-0.2, 0.4, -0.2], [0.8, -0.6, -0.2]])
    assert_allclose(result["learning_rate"][1, 1, 0], (2 / 7 - 0.2) / 0.8)


def test_event_dimensions_match_by_name():
    def grid(x=None, noise=1.0):
        mean = level()
        with plate("row", 2, dim=-2), plate("column", 2, dim=-1):
            sample("x", dist.Normal(mean, noise), obs=x)

    x, noise = np.array([[0.0, 8], [0, 0]]), np.array([[1.0, 0.5], [1, 1]])
    data = xr.Dataset({"x": (("trial", "row", "column"), x[None]), "noise": (("column", "row"), noise.T)})
    assert_allclose(sp.observe(grid, data)["mean_mean"], 32 / 8)
    with pytest.raises(ValueError, match="Transpose the data"):
        sp.observe(grid, data.transpose("trial", "column", "row"))
    with pytest.raises(ValueError, match="axis of each trial's values"):
        sp.observe(grid, data[["x"]], params={"noise": xr.DataArray([1.0, 2.0], dims="row")})


def test_a_supplied_previous_takes_the_observations_labels():
    def cued(cue=0, tone=None, previous=0):
        p = sample("p", dist.Dirichlet(jnp.ones((2, 2, 2))))
        sample("tone", dist.Categorical(p[cue, previous]), obs=tone)

    result = sp.observe(cued, {"cue": ["L", "R"], "tone": ["a", "b"], "previous": ["b", "b"]})
    assert_allclose(result["p_mean"][-1, :, 1, 0], [2 / 3, 1 / 3])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keyword_arguments_and_plain_mistakes():
    def flexible(x=None, **options):
        sample("x", dist.Normal(level(), options["noise"]), obs=x)

    assert_allclose(sp.observe(flexible, [5.0], params={"noise": 2})["mean_mean"], 1)
    for settings in (
        {"params": {"noise": None}},
        {"params": pd.Series({"noise": 1, "y": 2})},
        {"outputs": 3},
    ):
        with pytest.raises(sp.InputError):
            sp.observe(flexible, [5.0], **settings)


def test_a_stream_keeps_its_flags_labels_and_likelihood(tmp_path):
    stream = sp.Stream(sp.observers.bernoulli)
    stream.update(True)
    with pytest.raises(ValueError, match="x = 2 at trial 1"):
        stream.update(2)

    by_subject, path = xr.DataArray([0.0, 1.0], coords={"subject": ["a", "b"]}), tmp_path / "stream.json"
    stream = sp.Stream(shifted, sp.rules.Delta(by_subject), params={"offset": by_subject})
    stream.update(3.0)
    stream.save(path)
    assert_allclose(sp.Stream.load(path, shifted).update(np.nan)["mean_mean"], [0, 2], atol=1e-14)
    with pytest.raises(ValueError, match="another model"):
        sp.Stream.load(path, lambda x=None, offset=0: sample("x", dist.Normal(level(), 30), obs=x - offset))


@pytest.mark.slow
def test_a_summary_of_angles_goes_the_short_way_round():
    settings = {"params": {"period": 360, "concentration": 50}}
    data = xr.Dataset({"x": ("trial", [359.0, 357.0]), "direction": 1.0})
    summary = sp.summarise(sp.observers.von_mises, data, truth={"mean_mean": "direction"}, **settings)
    assert_allclose(summary["mse"], (2**2 + 3**2) / 2, rtol=1e-6)
