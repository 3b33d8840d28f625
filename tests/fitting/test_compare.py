"""Cross-validation against ArviZ and against sums in NumPy."""

import arviz
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.responses import Estimate
from tests.fitting.cases import (
    delta_rule,
    tracker,
)

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")


@pytest.fixture(scope="module")
def noisier(people, settings):
    return sp.fit(tracker, people, **settings | {"response": Estimate(noise=4.5, degrees=np.inf)})


def test_the_ranking_is_arvizs(sampled, noisier, tmp_path):
    # No parameter reaches a first trial, and ArviZ refuses a likelihood that is constant.
    seen = sampled["observed_data"]
    later = {"observation": seen["trial"].values > 0}
    fits = {"noisier": noisier.isel(later), "true": sampled.isel(later)}
    comparison, table = sp.compare(fits), arviz.compare(fits, round_to="none")
    whole = sp.compare({"noisier": noisier, "true": sampled})["elpd"][0]
    first = sampled["observed_data"]["response"][~later["observation"]]
    assert_allclose(whole - comparison["elpd"][0], stats.norm.logpdf(first, 0, 3).sum(), rtol=1e-6)
    assert comparison["model"].values.tolist() == list(table.index) == ["true", "noisier"]
    for ours, theirs in {"elpd": "elpd", "p_loo": "p", "se": "se", "difference_se": "dse"}.items():
        assert_allclose(comparison[ours], table[theirs], rtol=0.01)
    pointwise = arviz.loo(fits["noisier"], pointwise=True).elpd_i
    own = pointwise.groupby(fits["noisier"]["observed_data"]["subject"]).sum()
    assert_allclose(comparison["subject_elpd"].sel(model="noisier"), own, atol=0.02)
    assert (comparison["winner"] == "true").sum() == comparison["subjects_won"][0] == 4
    sp.plot.plot_comparison(comparison, path=tmp_path / "comparison.png")


def test_a_held_out_run_is_scored_jointly_and_not_fitted(people, settings, sampled, noisier):
    spoilt = people.copy(deep=True)
    spoilt["response"][:, 1] += 2
    options = {**settings, "holdout": {"run": 2}}
    first, second = (sp.fit(tracker, data, **options) for data in (people, spoilt))
    xr.testing.assert_allclose(first["posterior"].to_dataset(), second["posterior"].to_dataset())

    other = sp.fit(tracker, people, **options | {"response": Estimate(noise=4.5, degrees=np.inf)})
    rates = first["posterior"]["rate"].values.reshape(-1, 5)
    before = delta_rule(people.x.values[:, 1], rates)
    joint = np.nansum(stats.norm.logpdf(people.response.values[:, 1], before, 3.0), axis=-1)
    expected = (special.logsumexp(joint, axis=0) - np.log(len(rates))).sum()
    assert_allclose(sp.compare({"a": first, "b": other})["held_out"].sel(model="a"), expected, rtol=1e-6)

    by_run = sp.compare({"a": sampled, "b": noisier}, leave_out="run")
    assert by_run.attrs["compared"] == 9
    runs = sampled["log_likelihood"]["response"].astype(float).groupby(["subject", "run"]).sum().fillna(0)
    assert_allclose(by_run["elpd"][0], -np.log(np.exp(-runs).mean(["chain", "draw"])).sum(), rtol=0.005)

    shifted = sp.fit(tracker, people.assign(x=people["x"] + 1), **options, draws=20)
    for fits, message in (
        ((first, second), "different data"),
        ((first, shifted), "different data"),
        ((first, sampled), "hold out different"),
    ):
        with pytest.raises(sp.InputError, match=message):
            sp.compare(dict(zip("ab", fits, strict=True)))


def test_probabilities_are_not_compared_with_densities(sampled):
    other = sampled.copy(deep=True)
    other["log_likelihood"]["is_mass"][0] = True
    with pytest.raises(sp.InputError, match="`repeat` in both or in neither"):
        sp.compare({"a": sampled, "b": other})


@pytest.mark.parametrize("leave_out", ["trial", "run"])
@pytest.mark.parametrize(("value", "draws"), [(-np.inf, 1), (-np.inf, None), (np.nan, 50), (-1e200, 3)])
def test_a_fit_that_rules_a_response_out_is_ranked_last(sampled, noisier, leave_out, value, draws):
    broken = sampled.copy(deep=True)
    broken["log_likelihood"]["response"][:, :draws, 70] = value
    comparison = sp.compare({"broken": broken, "noisier": noisier}, leave_out=leave_out)
    assert comparison["model"].values.tolist() == ["noisier", "broken"]
    assert comparison["difference"][1] < -1e100 and comparison["unreliable"][1] >= 1
    assert comparison["winner"].values.tolist()[:3] == ["broken", "noisier", "broken"]
    if not np.isfinite(value):
        assert "'broken' is -inf" in comparison.attrs["warnings"] and "'s1'" in comparison.attrs["warnings"]
        with pytest.raises(sp.InputError, match="none has a finite elpd"):
            sp.compare({"a": broken, "b": broken}, leave_out=leave_out)
