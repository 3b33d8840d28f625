"""Cross-validation against ArviZ and sums in NumPy, and model selection against the papers' equations."""

import arviz
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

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
    expected = selected(comparison["subject_elpd"].values.T)
    assert_allclose(comparison["frequency"], expected["frequency"])
    assert_allclose(comparison["protected_exceedance"], expected["protected_exceedance"])
    sp.plot.plot_model_selection(comparison, path=tmp_path / "selection.png")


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


@pytest.mark.parametrize("leave_out", ["trial", "run"])
def test_subjects_and_runs_are_matched_by_id(people, settings, leave_out):
    shuffled = people.isel(subject=[3, 0, 4, 2, 1], run=[1, 0])
    mislabelled = people.assign_coords(subject=shuffled.subject.values)
    options = {**settings, "method": "map", "pooling": "complete", "draws": 200}
    first, second, third = (sp.fit(tracker, data, **options) for data in (people, shuffled, mislabelled))
    comparison = sp.compare({"a": first, "b": second}, leave_out=leave_out)
    # The fits are one model with the same draws, so they must agree on each response.
    assert_allclose(comparison["difference_se"], 0, atol=1e-4)
    assert_allclose(*comparison["subject_elpd"], atol=1e-4)
    with pytest.raises(sp.InputError, match="different data"):
        sp.compare({"a": first, "b": third})


def test_laplace_draws_are_weighted_to_the_exact_leave_one_out(people):
    """The posterior of a noise from a few responses is skewed, so the Laplace approximation is off."""
    few = people.isel(subject=slice(4), run=[0], trial=slice(6, 14))
    prior = stats.lognorm(1.0, scale=3.0)
    response = Estimate(noise=dist.LogNormal(np.log(3.0), 1.0), degrees=np.inf)
    options = {"rule": sp.rules.Delta(0.4), "response": response, "method": "map", "draws": 20_000}
    noise = np.exp(np.linspace(-3, 6, 4001))
    errors = (few.response.values - delta_rule(few.x.values, 0.4))[:, 0, :, None]
    cells = stats.norm.logpdf(errors, 0, noise)
    for pooling, axes in (("none", 1), ("complete", (0, 1))):
        joint = cells.sum(axes, keepdims=True) + prior.logpdf(noise) + np.log(noise)
        exact = (special.logsumexp(joint, axis=-1) - special.logsumexp(joint - cells, axis=-1)).sum(axis=1)
        fit = sp.fit(tracker, few, **options, pooling=pooling)
        found = sp.compare({"weighted": fit, "plain": fit.drop_nodes("laplace")})["subject_elpd"]
        weighted, plain = (np.abs(found.sel(model=name) - exact).sum() for name in ("weighted", "plain"))
        assert weighted < 0.15 * plain and weighted < 0.01 * errors.size


def selected(evidence):
    """Stephan et al. (2009), equation 14, and the free energies of Rigoux et al. (2014), term by term."""
    count = evidence.shape[1]
    alpha = np.ones(count)
    for _ in range(2000):
        log_r = special.digamma(alpha) - special.digamma(alpha.sum())
        g = special.softmax(evidence + log_r, axis=1)
        alpha = 1 + g.sum(axis=0)
    entropy = special.entr(g).sum() + stats.dirichlet(alpha).entropy()
    differing = (g * (evidence + log_r)).sum() + special.gammaln(count) + entropy
    equal = (special.logsumexp(evidence, axis=1) - np.log(count)).sum()
    risk = 1 / (1 + np.exp(differing - equal))

    def greatest(x, k):
        return stats.gamma.pdf(x, alpha[k]) * special.gammainc(np.delete(alpha, k), x).prod()

    exceedance = np.array([integrate.quad(greatest, 0, 300, (k,), points=alpha)[0] for k in range(count)])
    return {
        "frequency": stats.dirichlet(alpha).mean(),
        "frequency_sd": stats.dirichlet(alpha).var() ** 0.5,
        "exceedance": exceedance,
        "omnibus_risk": risk,
        "protected_exceedance": exceedance * (1 - risk) + risk / count,
        "subject_probability": g.T,
    }


@pytest.mark.parametrize(
    ("subjects", "models", "spread"), [(1, 2, 1), (12, 3, 0.5), (30, 5, 4), (100, 4, 50)]
)
def test_selection_follows_the_papers(subjects, models, spread):
    rng = np.random.default_rng(subjects)
    evidence = spread * rng.normal(np.arange(models) / 4, 1, (2, subjects, models))
    evidence -= rng.uniform(0, 5000, (subjects, 1))
    found = sp.select_models(xr.DataArray(evidence, dims=("channel", "subject", "model")))
    for channel in range(2):
        for name, expected in selected(evidence[channel]).items():
            assert_allclose(found[name].isel(channel=channel), expected, atol=1e-7, err_msg=name)


def test_selection_when_each_subjects_model_is_certain():
    """The posterior is then exactly Beta(1 + 9, 1 + 3), and the risk a ratio of Beta functions."""
    evidence = np.array([[0, -np.inf]] * 9 + [[-1e4, 0]] * 3 + [[np.nan, 0]])
    found = sp.select_models(xr.DataArray(evidence, dims=("person", "output")), dim="output", by="person")
    assert_allclose(found["frequency"], [10 / 14, 4 / 14])
    assert_allclose(found["exceedance"][0], stats.beta.sf(0.5, 10, 4), rtol=1e-10)
    assert_allclose(found["omnibus_risk"], 0.5**12 / (0.5**12 + special.beta(10, 4)))
    with pytest.raises(sp.InputError, match="no dimension 'model'"):
        sp.select_models(xr.DataArray(evidence, dims=("subject", "output")))
