import arviz
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.responses import Estimate
from tests.fitting.cases import NOISE, delta_rule, reports, tracker

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")
LOGITS = np.linspace(-7, 7, 1401)


def log_likelihoods(data):
    """(logits, subjects)."""
    before = delta_rule(data.x.values, special.expit(LOGITS)[:, None, None])
    return np.nansum(stats.norm.logpdf(data.response.values, before, 3.0), axis=(2, 3))


def log_prior(logits):
    rate = special.expit(logits)
    return stats.beta.logpdf(rate, 2, 3) + np.log(rate * (1 - rate))


def moments(values, weights):
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights) ** 0.5


def assert_draws_match(draws, values, weights):
    mean, sd = moments(values, weights)
    assert abs(draws.mean() - mean) < 0.1 * sd
    assert_allclose(draws.std(), sd, rtol=0.08)


def test_the_hierarchical_posterior_matches_quadrature(people, sampled):
    log_likelihood = log_likelihoods(people)
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=0))
    medians, spreads = LOGITS[300:-300:10], np.linspace(0.02, 4, 120)
    population = stats.norm.pdf(LOGITS, medians[:, None, None], spreads[:, None])
    each = population @ likelihood + 1e-300
    joint = each.prod(axis=-1) * np.exp(log_prior(medians))[:, None] * stats.halfnorm.pdf(spreads)
    posterior = sampled["posterior"]
    assert_draws_match(posterior["rate_median"].values, special.expit(medians), joint.sum(axis=1))
    assert_draws_match(posterior["rate_spread"].values, spreads, joint.sum(axis=0))
    for subject in range(5):
        weights = np.tensordot(joint / each[..., subject], population, 2) * likelihood[:, subject]
        assert_draws_match(posterior["rate"][..., subject].values, special.expit(LOGITS), weights)


def test_the_tree_is_labelled_scores_each_response_and_suits_arviz(people, sampled):
    assert sampled["posterior"]["rate"].subject.values.tolist() == ["s0", "s1", "s2", "s3", "s4"]
    rates = sampled["posterior"]["rate"][1, 17].values
    expected = stats.norm.logpdf(people.response, delta_rule(people.x.values, rates[:, None]), 3.0)
    pointwise = sampled["log_likelihood"]["response"][1, 17]
    assert_allclose(pointwise, expected[~np.isnan(expected)], rtol=1e-6)
    assert (pointwise.subject[3], pointwise.run[3], pointwise.trial[3]) == ("s0", 1, 6)
    residuals = sampled["posterior_predictive"]["response"] - sampled["observed_data"]["response"]
    assert_allclose(residuals.std(), 3 * 2**0.5, rtol=0.1)
    assert sampled["prior_predictive"]["response"].sizes["observation"] == pointwise.size
    assert stats.kstest(sampled["prior"]["rate_median"][0], stats.beta(2, 3).cdf).pvalue > 0.01
    assert "rate[s2]" in arviz.summary(sampled).index


def test_diagnostics_agree_with_arviz_and_name_the_unidentified(sampled):
    found = sampled["diagnostics"]
    assert found["identified"].sel(parameter="rate").values.tolist() == [True] * 4 + [False]
    assert "subject 's4' don't identify rate" in sampled.attrs["warnings"]
    assert_allclose(found["r_hat"].sel(variable="rate"), arviz.rhat(sampled)["rate"].max())
    assert_allclose(found["ess_bulk"].sel(variable="rate"), arviz.ess(sampled)["rate"].min())
    assert found["r_hat"].max() <= 1.01 and found["divergences"] == 0


def test_poor_mixing_is_reported(people, settings):
    with pytest.warns(sp.DrawsWarning) as caught:
        sp.fit(tracker, people, **settings, draws=20, chains=2)
    assert any("effective sample size" in str(warning.message) for warning in caught)


def test_a_saved_fit_gives_each_subjects_trajectory(people, sampled, tmp_path):
    sampled.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    result = sp.observe(tracker, people, **sp.fitted(sp.load(tmp_path / "fit.nc")))
    rates = sampled["posterior"]["rate"].median(["chain", "draw"]).values
    assert_allclose(result["prediction"], delta_rule(people.x.values, rates[:, None]), atol=1e-4)


@pytest.mark.parametrize(("pooling", "tabulate"), [("none", True), ("complete", False)])
def test_the_peak_is_that_of_a_fine_grid(people, settings, pooling, tabulate):
    fit = sp.fit(tracker, people, **settings, pooling=pooling, method="map", tabulate=tabulate)
    log_likelihood = log_likelihoods(people)
    if pooling == "complete":
        log_likelihood = log_likelihood.sum(axis=1, keepdims=True)
    density = log_likelihood + log_prior(LOGITS)[:, None]
    assert_allclose(special.logit(fit["estimates"]["rate"]), LOGITS[density.argmax(axis=0)], atol=0.008)
    sd = moments(special.expit(LOGITS), special.softmax(density[:, 0]))[1]
    assert_allclose(fit["posterior"]["rate"].std(["chain", "draw"]).values.ravel()[0], sd, rtol=0.1)
    if tabulate:
        assert 0 < fit["diagnostics"]["table_error"].max() < 0.01


def test_effects_of_group_and_condition(settings):
    group, rng = np.repeat([0, 1], 12), np.random.default_rng(1)
    logits = rng.normal(-1, 0.2, (24, 1)) + 1.2 * group[:, None] + np.array([0, -0.7])
    data = reports(special.expit(logits), trials=60)
    data = data.assign_coords(group=("subject", np.where(group, "patient", "control")))
    fit = sp.fit(tracker, data, **settings, effects={"rate": ["group", "run"]}, method="map")
    posterior = fit["posterior"]
    between = logits[12:].mean() - logits[:12].mean()
    assert_allclose(posterior["rate_group_effect"].sel(group_contrast="patient").mean(), between, atol=0.1)
    assert_allclose(posterior["rate_run_effect"].sel(run_contrast=2).mean(), -0.7, atol=0.1)
    assert posterior["rate"].dims == ("chain", "draw", "subject", "run")
    for estimates in (fit["estimates"]["rate"], posterior["rate"].median(["chain", "draw"])):
        assert_allclose(estimates, special.expit(logits), atol=0.06)


def test_an_observers_parameter_is_fitted_beside_the_rules_and_clashing_names_get_prefixes():
    def starting(x=None, rate=0.0):
        mean = numpyro.sample("mean", dist.Normal(rate, NOISE))
        numpyro.sample("x", dist.Normal(mean, NOISE), obs=x)

    data = reports([[0.3] * 12], trials=10, noise=1.0).isel(subject=0, drop=True) + 20
    fit = sp.fit(
        starting,
        data,
        rule=sp.rules.Delta(dist.Uniform()),
        params={"rate": dist.Normal(0.0, 30.0)},
        response=Estimate(degrees=np.inf),
        method="map",
    )
    found = {name: value.item() for name, value in fit["estimates"].items()}
    assert found == pytest.approx({"rule_rate": 0.3, "observer_rate": 20, "noise": 1}, rel=0.12)
    assert sp.fitted(fit)["params"] == {"rate": found["observer_rate"]}


@pytest.mark.slow
def test_unpooled_draws_follow_the_given_prior_where_data_are_silent(people, settings):
    fit = sp.fit(tracker, people, **settings, pooling="none")
    density = log_likelihoods(people) + log_prior(LOGITS)[:, None]
    for subject in range(5):
        weights = special.softmax(density[:, subject])
        assert_draws_match(fit["posterior"]["rate"][..., subject].values, special.expit(LOGITS), weights)


@pytest.mark.slow
def test_chains_resume_from_a_checkpoint(people, settings, tmp_path):
    def fitted(data, draws, **options):
        done = []
        options |= {"warmup": 20, "chains": 1, "progress": lambda *report: done.append(report)}
        rates = sp.fit(tracker, data, **settings, draws=draws, **options)["posterior"]["rate"].values
        return rates, [steps for stage, steps, _ in done if stage == "Sampling"][1]

    fitted(people, 20, checkpoint=tmp_path)
    resumed, first_report = fitted(people, 50, checkpoint=tmp_path)
    assert first_report == 40 and (resumed == fitted(people, 50)[0]).all()
    assert fitted(people.assign(x=people["x"] + 1), 20, checkpoint=tmp_path)[1] == 10


@pytest.mark.slow
def test_simulation_based_calibration():
    """Each unpooled subject is one replicate, so the ranks of the true values among its draws are uniform."""
    rng = np.random.default_rng(0)
    truth = {"rate": rng.beta(2, 3, 200), "noise": rng.lognormal(1.5, 0.5, 200)}
    data = reports(truth["rate"][:, None], trials=10, noise=truth["noise"][:, None, None])
    response, rule = (
        Estimate(noise=dist.LogNormal(1.5, 0.5), degrees=np.inf),
        sp.rules.Delta(dist.Beta(2.0, 3.0)),
    )
    fit = sp.fit(tracker, data, rule=rule, response=response, pooling="none", chains=1, draws=500)
    for name, values in truth.items():
        ranks = (fit["posterior"][name].values[0, ::5][:99] < values).sum(axis=0)
        assert stats.chisquare(np.bincount(ranks // 10, minlength=10)).pvalue > 0.01
