import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.fitting.behaviour import Behaviour, Options, read_data
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.responses import Custom, Estimate
from tests.fitting.cases import delta_rule, reports, tracker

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


def test_recovery_tells_models_apart_and_measures_on_the_unconstrained_scale(people, settings, tmp_path):
    rules = {
        "precise": settings["rule"],
        "vague": {**settings, "response": Estimate(noise=12.0, degrees=np.inf)},
    }
    data = people.drop_vars("response")
    found = sp.recover(tracker, data, rule=rules, response=settings["response"], method="map", draws=400)
    assert_allclose(found["confusion"], np.eye(2))
    own = found.sel(model="precise", parameter="rate")
    errors = special.logit(own["estimate"]) - special.logit(own["truth"])
    assert_allclose([own["bias"], own["rmse"]], [errors.mean(), np.sqrt((errors**2).mean())])
    assert (
        own["correlation"] > 0.95 and own["rmse"] < found["rmse"].sel(model="vague") and own["coverage"] > 0.5
    )
    sp.plot.plot_recovery(found, path=tmp_path / "recovery.png")


def test_simulating_from_a_fit_keeps_its_values_and_the_gaps(people, settings, sampled):
    simulated = sp.simulate(tracker, people, **settings, truth=sampled, subjects=7)
    assert_allclose(simulated["true_rate"], sampled["estimates"]["rate"][[0, 1, 2, 3, 4, 0, 1]])
    assert (simulated["response"][:5].isnull().values == people["response"].isnull().values).all()
    residuals = simulated["response"] - delta_rule(
        simulated["x"].values, simulated["true_rate"].values[:, None]
    )
    assert_allclose(residuals.std(), 3, rtol=0.1)


@pytest.mark.parametrize("timing", ["before", "after"])
def test_a_delta_rule_has_one_learning_rate(timing):
    data = reports([[0.2, 0.2], [0.6, 0.6]], trials=200, noise=0)
    if timing == "after":
        data["response"] = data["response"].shift(trial=-1)
    data = (data % 360).assign(jump=("trial", np.arange(200) % 5 == 0))
    rates = sp.learning_rates({"delta": data}, timing=timing, change="jump", period=360)
    assert rates["since_change"].values.tolist() == [0, 1, 2, 3, 4]
    for name in ("by_error", "by_change"):
        assert_allclose(rates[name], 0.4)
        assert_allclose(rates[f"{name}_se"], 0.2)


@pytest.mark.slow
def test_a_bandit_is_recovered_through_its_environment():
    import numpyro

    from tests.fitting.cases import bandit

    def environment(response, best):
        chance = 0.2 + 0.6 * (response == best)
        return {"arm": response, "x": numpyro.sample("x", dist.Bernoulli(chance))}

    found = sp.recover(
        bandit,
        {"best": np.arange(1000) // 25 % 2},
        rule=sp.rules.Leaky(dist.Beta(4.0, 2.0)),
        response=sp.responses.Choice(lapse=0.02),
        truth={"inverse_temperature": dist.LogNormal(2.2, 0.3)},
        subjects=30,
        environment=environment,
        method="map",
    )
    assert (found["correlation"] > 0.85).all() and (found["coverage"] > 0.75).all()


def with_repeats(prediction, previous_response):
    chance = jnp.where(jnp.isnan(previous_response), 0, 0.3)
    parts = [dist.Delta(jnp.nan_to_num(previous_response)), dist.Normal(prediction, 3.0)]
    weights = dist.Categorical(jnp.stack([chance, 1 - chance]))
    return dist.MixtureGeneral(weights, parts, support=dist.constraints.real)


class Sticky(dist.Normal):
    """The same by hand, with a point mass at 1."""

    def log_prob(self, value):
        return jnp.where(jnp.isclose(value, 1.0), np.log(0.3), np.log(0.7) + super().log_prob(value))


class Slider(dist.Normal):
    def log_prob(self, value):
        return jnp.where(value >= 6, jnp.log(1 - self.cdf(6)), super().log_prob(value))


def spiked(width):
    return lambda prediction: dist.MixtureSameFamily(
        dist.Categorical(jnp.array([0.3, 0.7])),
        dist.Normal(jnp.stack([1.0, prediction]), jnp.array([width, 3.0])),
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (with_repeats, "DMDDDD"),
        (lambda prediction: Sticky(prediction, 3.0), "MMDDDD"),
        (lambda prediction: Slider(prediction, 3.0), "DDDDDM"),
        (lambda response: dist.RightCensoredDistribution(dist.Normal(0.0, 3.0), response >= 6), "DDDDDM"),
        (spiked(1e-4), "SSDDDD"),
        (spiked(1e-15), "SSDDDD"),
        (lambda x: dist.Normal(0.0, 3.0).mask(x > 0), "DSDDDD"),
        (lambda: dist.Laplace(1.0, 0.5), "DDDDDD"),
        (lambda: dist.Normal(1.0, 500.0), "DDDDDD"),
        (lambda: dist.Uniform(1e-6, 6.0), "DDDDDD"),
        (lambda: dist.Gamma(0.5, 1.0), "DDDDDD"),
    ],
)
def test_each_response_of_a_custom_model_is_a_density_a_mass_or_a_spike(function, expected):
    data = {"x": [4.0, -2, 9, 3, 7, 1], "response": [1.0, 1, 1e-6, 2, 4, 6]}
    with jax.enable_x64(True):
        candidate = Candidate(tracker, sp.rules.Delta(0.5), {}, Custom(function))
        options = Options(None, "auto", "flat", 0)
        found = Behaviour.of(candidate, read_data(candidate, data, options), options)
        kinds = found.scorer.kinds(found.pilot, found.pilot.inputs, found.fixed)
    assert "".join("DMS"[kind] for kind in kinds[0]) == expected


@pytest.mark.slow
def test_a_custom_point_mass_is_compared_only_with_the_same_point_mass(settings):
    data = reports([[0.3], [0.5]], trials=60)
    data["response"][..., 1::3] = data["response"][..., ::3].values

    def fitted(response):
        return sp.fit(tracker, data, rule=settings["rule"], response=response, method="map", draws=200)

    fits = {"custom": fitted(Custom(with_repeats))}
    for repeat in (0, 0.3):
        fits["built-in"] = fitted(Estimate(noise=3.0, degrees=np.inf, repeat=repeat))
        if not repeat:
            with pytest.raises(sp.InputError, match="gives 40 responses a probability where"):
                sp.compare(fits)
    assert_allclose(sp.compare(fits)["difference"], 0, atol=1e-4)
    data["response"][..., :6] = 1.0
    with pytest.raises(sp.InputError, match="far narrower than they are precise"):
        sp.compare({"spiked": fitted(Custom(spiked(1e-6))), "plain": fitted(settings["response"])})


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
