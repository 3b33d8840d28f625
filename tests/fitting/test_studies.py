"""Studies as people run them, simulated and scored by NumPy: covariates, conditions and several responses."""

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.learners import RescorlaWagner
from surprise_ppl.responses import Choice, Custom, Estimate, Linear
from tests.fitting.cases import GAUSSIAN, HALF, NOISE, REPORTS, X, delta_rule, reports, scored, tracker

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")
CELLS = ("subject", "trial")


def tracked(x, rates):
    """The estimate before each trial, at each trial's own rate."""
    before = np.zeros(x.shape)
    for t in range(1, x.shape[1]):
        before[:, t] = before[:, t - 1] + rates[:, t - 1] * (x[:, t - 1] - before[:, t - 1])
    return before


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    age, patient, hot = rng.uniform(20, 70, (16, 1)), np.arange(16)[:, None] % 2, rng.random((16, 60)) < 0.5
    logits = -1 + (0.03 - 0.02 * patient) * (age - age.mean()) + 0.5 * patient + (0.8 - 0.4 * patient) * hot
    x = rng.normal(0, 15, hot.shape)
    columns = {"x": x, "response": tracked(x, special.expit(logits)) + rng.normal(0, 0.3, x.shape)}
    columns |= {"cue": np.where(hot, "hot", "cold"), "rates": special.expit(logits)}
    people = {"age": ("subject", age[:, 0]), "group": ("subject", np.where(patient[:, 0], "ill", "fit"))}
    return xr.Dataset({name: (CELLS, values) for name, values in columns.items()}, people)


DESIGN = {"effects": {"rate": "group:cue"}, "covariates": {"rate": "age:group"}}
SIZES = {
    "rate_age_slope": 0.03,
    "rate_age_group_slope": -0.02,
    "rate_group_effect": 0.5,
    "rate_cue_effect": 0.8,
    "rate_group_cue_effect": -0.4,
}
DELTA = {"rule": sp.rules.Delta(dist.Beta(2.0, 3.0)), "response": Estimate(noise=0.3, degrees=np.inf)}


def test_covariates_interactions_and_a_condition_that_changes_by_trial(cohort, tmp_path):
    fit = sp.fit(tracker, cohort, **DELTA, **DESIGN, method="map", draws=100)
    assert {name: fit["posterior"][name].mean().item() for name in SIZES} == pytest.approx(SIZES, rel=0.08)
    assert_allclose(fit["estimates"]["rate"], cohort["rates"], atol=0.01)
    rates = fit["posterior"]["rate"][0, 7].sel(cue=cohort["cue"].drop_vars(["age", "group"])).values
    expected = stats.norm.logpdf(cohort["response"], tracked(cohort["x"].values, rates), 0.3)
    assert_allclose(fit["log_likelihood"]["response"][0, 7], expected.ravel(), atol=1e-5)
    fit.to_netcdf(tmp_path / "fit.nc")
    result = sp.observe(tracker, cohort, **sp.fitted(sp.load(tmp_path / "fit.nc")), outputs="prediction")
    assert_allclose(
        result["prediction"], tracked(cohort["x"].values, fit["estimates"]["rate"].values), atol=1e-6
    )


def test_effects_are_simulated_at_their_given_sizes(cohort):
    truth = {"rate": special.expit(-1), "noise": 1e-9, **SIZES}
    options = {"response": DELTA["response"], **DESIGN, "truth": truth}
    simulated = sp.simulate(RescorlaWagner(dist.Beta(2.0, 3.0), initial=0.0), cohort, **options)
    assert_allclose(simulated["response"], tracked(cohort["x"].values, cohort["rates"].values), atol=1e-6)
    with pytest.raises(sp.InputError, match="'rate_age_slope'"):
        sp.simulate(tracker, cohort, **DELTA, truth={"rate_age_slope": 0.1})


@pytest.mark.slow
def test_recovery_gives_the_power_to_find_each_effect(cohort):
    truth = {"rate": dist.Beta(20.0, 30.0), "rate_group_effect": 1.5, "rate_cue_effect": -0.7}
    options = {"effects": {"rate": ["group", "cue"]}, "studies": 2, "method": "map", "draws": 100}
    found = sp.recover(tracker, cohort, **DELTA, truth=truth, **options).isel(model=0)
    assert_allclose(found["effect_truth"].sel(effect="rate_group_effect"), [1.5, 1.5])
    assert_allclose(found["effect_estimate"], found["effect_truth"], atol=0.4)
    assert (found["power"] == 1).all() and (found["rmse"] < 0.05).all()


@pytest.mark.slow
def test_an_observers_argument_and_the_noise_may_change_by_trial(cohort):
    def model(x=None, width=1.0, start=0.0):
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(start, NOISE)), width), obs=x)

    hot, x = (cohort["cue"] == "hot").values, cohort["x"].values
    precisions = np.where(hot, 40.0, 10.0) ** -2
    before = ((precisions * x).cumsum(1) - precisions * x) / (NOISE**-2 + precisions.cumsum(1) - precisions)
    data = cohort.assign(response=(CELLS, np.random.default_rng(1).normal(before, np.where(hot, 0.2, 0.1))))
    options = {"response": Estimate(degrees=np.inf), "pooling": "complete", "method": "map", "draws": 100}
    fit = sp.fit(
        model,
        data,
        params={"width": dist.LogNormal(3.0, 1.0)},
        effects={"width": "cue", "noise": "cue"},
        **options,
    )
    found = [fit["posterior"][f"{name}_cue_effect"].mean() for name in ("width", "noise")]
    assert_allclose(found, np.log([4, 2]), atol=0.12)
    with pytest.raises(sp.InputError, match="start reaches the prior"):
        sp.fit(model, data, params={"start": dist.Normal()}, effects={"start": "cue"}, **options)


def test_learning_rates_by_group(tmp_path):
    data = reports([[0.2], [0.6], [0.3], [0.7]], trials=200, noise=0).assign(group=("subject", list("abab")))
    rates = sp.learning_rates({"people": data}, timing="before", group="group")
    assert_allclose(rates["by_error"].sel(source="people", group=["a", "b"]).T, [[0.25, 0.65]] * 8)
    sp.plot.plot_learning_rates(rates, path=tmp_path / "rates.png")


def replay(arm, x, offers, rate, sharpness, stay, biases, rng=None):
    """One subject's chances and prediction errors. Given `rng`, it plays, filling in `arm` and `x`."""
    values, last, chances, errors = np.full(3, 0.5), None, [], []
    for t, offered in enumerate(offers):
        logits = sharpness * values + biases + stay * (np.arange(3) == last)
        chances.append(np.zeros(3))
        chances[t][offered] = 0.95 * special.softmax(logits[offered]) + 0.025
        if rng:
            arm[t] = rng.choice(3, p=chances[t])
            x[t] = rng.random() < (0.8 if arm[t] == t // 30 % 3 else 0.2)
        errors.append(x[t] - values[last := arm[t]])
        values[last] += rate * errors[t]
    return np.array(chances), np.array(errors)


def log_times(errors, times, intercept, slope, rho, noise):
    """AR(1) noise about a regression on the last trial's error. A first trial has none."""
    residuals = np.log(times[1:]) - intercept - slope * errors[:-1]
    first = stats.norm.logpdf(residuals[0], 0, noise / np.sqrt(1 - rho**2))
    return np.append(first, stats.norm.logpdf(residuals[1:], rho * residuals[:-1], noise)) - np.log(times[1:])


ARMS = np.array(list("XYZ"), object)
JOINT = {
    "choice": Choice(lapse=0.05, perseveration=dist.Normal(), bias=dist.Normal(), offered=["left", "right"]),
    "rt": Linear(
        sp.lagged("prediction_error"),
        log=True,
        centre=False,
        degrees=np.inf,
        autocorrelation=dist.Uniform(-1, 1),
    ),
}
LEARNER = RescorlaWagner(dist.Beta(2.0, 2.0), arms=3)
TRUTH = {"rate": 0.3, "inverse_temperature": 4.0, "perseveration": 0.8, "bias_Y": 0.5, "bias_Z": -0.5}
TRUTH |= {"intercept": -1.0, "slope_prediction_error_lag1": 0.2, "autocorrelation": 0.5, "noise": 0.1}


@pytest.fixture(scope="module")
def players():
    rng = np.random.default_rng(0)
    offers = rng.random((6, 120, 3)).argsort(axis=-1)[..., :2]
    arm, x, noise = np.zeros((6, 120), int), np.zeros((6, 120)), rng.normal(0, 0.1, (6, 120))
    errors = np.array(
        [replay(*own, 0.3, 4, 0.8, [0, 0.5, -0.5], rng)[1] for own in zip(arm, x, offers, strict=True)]
    )
    for t in range(1, 120):
        noise[:, t] += 0.5 * noise[:, t - 1]
    columns = {
        "x": x,
        "arm": ARMS[arm],
        "choice": ARMS[arm],
        "left": ARMS[offers[..., 0]],
        "right": ARMS[offers[..., 1]],
    }
    columns["rt"] = np.exp(-1 + 0.2 * np.roll(errors, 1, axis=1) + noise)
    data = xr.Dataset({name: (CELLS, values) for name, values in columns.items()})
    return data.assign(best=("trial", np.arange(120) // 30 % 3))


def coded(data):
    offers = np.searchsorted(ARMS, np.stack([data["left"], data["right"]], axis=-1))
    return np.searchsorted(ARMS, data["choice"].values), data["x"].values, offers


@pytest.fixture(scope="module")
def joint(players):
    return sp.fit(LEARNER, players, response=JOINT, pooling="complete", method="map", draws=100)


@pytest.mark.slow
def test_choices_and_times_share_a_likelihood(players, joint, tmp_path):
    posterior = joint["posterior"]
    for name, value in TRUTH.items():
        assert abs(posterior[name].mean() - value) < 3.5 * posterior[name].std() < 1.5 * abs(value)
    rate, sharpness, stay, y, z, *of_times = (posterior[name][0, 3].item() for name in TRUTH)
    arm, x, offers = (values[2] for values in coded(players))
    chances, errors = replay(arm, x, offers, rate, sharpness, stay, [0, y, z])
    logs = joint["log_likelihood"].to_dataset().isel(chain=0, draw=3)
    assert_allclose(logs["choice"][logs["choice_subject"] == 2], np.log(chances[range(120), arm]), atol=1e-8)
    assert_allclose(
        logs["rt"][logs["rt_subject"] == 2], log_times(errors, players["rt"][2].values, *of_times), atol=1e-6
    )
    joint.to_netcdf(tmp_path / "fit.nc")
    saved = sp.load(tmp_path / "fit.nc")
    comparison = sp.compare({"a": joint, "b": saved})
    assert comparison.attrs["compared"] == 6 * 239 and comparison["difference"][1] == 0
    assert_allclose(comparison["elpd"], sum(arviz.loo(saved, var_name=name).elpd for name in JOINT), atol=2)
    assert 0 < arviz.loo_pit(saved)["rt"].mean() < 1 and np.isfinite(arviz.psense(saved)["rate"])


@pytest.mark.slow
def test_choices_and_times_are_simulated_in_one_loop(players):
    def environment(choice, best):
        return {"arm": choice, "x": numpyro.sample("x", dist.Bernoulli(0.2 + 0.6 * (choice == best)))}

    played = sp.simulate(LEARNER, players, response=JOINT, truth=TRUTH, environment=environment, subjects=30)
    arm, x, offers = coded(played)
    replayed = [replay(*own, 0.3, 4, 0.8, [0, 0.5, -0.5]) for own in zip(arm, x, offers, strict=True)]
    chances, errors = map(np.array, zip(*replayed, strict=True))
    assert (offers == arm[..., None]).any(axis=-1).all()
    for option in (np.roll(arm, 1, axis=1), 0 * arm + 1, 0 * arm + 2):
        chance = np.take_along_axis(chances, option[..., None], -1)[..., 0]
        assert abs(((arm == option) - chance).sum()) < 3.5 * np.sqrt((chance * (1 - chance)).sum())
    noise = np.log(played["rt"].values[:, 1:]) + 1 - 0.2 * errors[:, :-1]
    assert stats.kstest((noise[:, 1:] - 0.5 * noise[:, :-1]).ravel(), stats.norm(0, 0.1).cdf).pvalue > 0.01


def test_perseveration_bias_and_offers(players):
    own = players.isel(subject=0)
    response = Choice(
        inverse_temperature=4.0, lapse=0.05, perseveration=0.8, bias={"Z": -0.5}, offered=["left", "right"]
    )
    arm, x, offers = coded(own)
    chances = replay(arm, x, offers, 0.3, 4, 0.8, [0, 0, -0.5])[0]
    learner = RescorlaWagner(0.3, arms=3)
    assert_allclose(scored(learner, own, {"choice": response}), np.log(chances[range(120), arm]))
    with pytest.raises(sp.InputError, match="one of the options that `offered` names"):
        scored(learner, own, {"choice": Choice(offered="left")})


def test_noise_is_carried_over_gaps_and_repeats_depend_on_the_error():
    said, centre = np.array([1.0, 3.0, np.nan, 3.0, 5.0, -2.0]), delta_rule(X, 0.5)
    response = Estimate(autocorrelation=-0.6, repeat=0.4, repeat_slope=-0.5, **GAUSSIAN)
    fresh, repeat = (
        [0, 1, 4, 5],
        special.expit(special.logit(0.4) - 0.5 * abs([np.inf, 1, 3, 3, 3, 5] - centre)),
    )
    covariance = 4 / (1 - 0.36) * (-0.6) ** abs(np.subtract.outer(fresh, fresh))
    expected = stats.multivariate_normal.logpdf(said[fresh], centre[fresh], covariance)
    expected += np.log(repeat[3]) + np.log1p(-repeat[fresh]).sum()
    assert_allclose(np.nansum(scored(tracker, {"x": X, "response": said}, response)), expected)


def test_a_lag_stands_for_a_predictor_a_readout_or_an_argument():
    data, earlier = {"x": X, "response": REPORTS}, np.append([np.nan] * 2, delta_rule(X, 0.5)[:-2])
    lag = sp.lagged("prediction", 2)
    for response in (
        Estimate(readout=lag, **GAUSSIAN),
        Linear(lag, intercept=0, slopes={lag: 1}, **GAUSSIAN),
        Custom(lambda prediction_lag2: dist.Normal(prediction_lag2, 2.0)),
    ):
        assert_allclose(scored(tracker, data, response), stats.norm.logpdf(REPORTS, earlier, 2))


@pytest.mark.slow
def test_lags_are_simulated_from_what_was_simulated():
    exact, lag = {"noise": 1e-9, "degrees": np.inf}, sp.lagged("response")
    halving = Linear(lag, centre=False, intercept=0.0, slopes={lag: 0.5}, **exact)
    simulated = sp.simulate(tracker, {"x": X, "response": REPORTS}, rule=HALF, response=halving)
    assert_allclose(simulated["response"][0], -3 * 0.5 ** np.arange(6), atol=1e-7)
    echo = Estimate(readout=lambda x_lag1, prediction_lag1: x_lag1 + prediction_lag1, **exact)
    drops = np.nan_to_num(X)
    looped = sp.simulate(
        tracker, {"drop": drops}, rule=HALF, response=echo, environment=lambda response, drop: {"x": drop}
    )
    assert_allclose(looped["response"][0], [np.nan, *(drops + delta_rule(drops, 0.5))[:-1]], atol=1e-6)


def test_a_column_may_index_and_a_code_is_not_taken_for_a_label():
    side = np.array([0, 1, 1, 0, 1, 0])
    lookup = Estimate(readout=lambda side: jnp.array([3.0, 7.0])[side], **GAUSSIAN)
    data = xr.Dataset({"x": ("trial", X), "response": ("trial", REPORTS), "side": ("trial", side)})
    assert_allclose(scored(tracker, data, lookup), stats.norm.logpdf(REPORTS, 3 + 4 * side, 2))
    with pytest.raises(sp.InputError, match="'side' as an index, but some value is out of range"):
        scored(tracker, data.assign(side=data["side"] + 1), lookup)
    keys = data.assign(side=("trial", side + 1, {"categories": [1, 2]}))
    with pytest.raises(sp.InputError, match=r"jnp.array\(\[1, 2\]\)\[side\] == 1"):
        scored(tracker, keys, Estimate(readout=lambda side: jnp.where(side == 1, 3.0, 7.0)))
    cured = Estimate(readout=lambda side: jnp.where(jnp.array([1, 2])[side] == 1, 3.0, 7.0), **GAUSSIAN)
    assert_allclose(scored(tracker, keys, cured), stats.norm.logpdf(REPORTS, 3 + 4 * side, 2))


@pytest.mark.slow
def test_a_fit_is_kept_if_its_distribution_cannot_be_sampled(people):
    class Scored(dist.Normal):
        sample = dist.Distribution.sample

    options = {"rule": DELTA["rule"], "response": Custom(lambda prediction: Scored(prediction, 3.0))}
    fit = sp.fit(tracker, people, **options, method="map", draws=20)
    assert "posterior_predictive" not in fit.children and "has no `sample`" in fit.attrs["warnings"]
    with pytest.raises(sp.InputError, match="has no `sample`"):
        sp.simulate(tracker, people, **options)


def test_arviz_cross_validates_and_power_scales_a_fit(people, sampled):
    fit = sampled.isel(observation=slice(40))  # No parameter reaches its two first trials.
    first = stats.norm.logpdf(people["response"][0, 0, 0], 0, 3)
    assert_allclose(arviz.loo(fit, pointwise=True).elpd_i[0], first)
    assert stats.kstest(arviz.loo_pit(fit)["response"], "uniform").pvalue > 0.01
    assert 2 < arviz.loo_metrics(fit, kind="rmse").mean < 4
    posterior, logs = fit["posterior"], fit["log_prior"]
    assert_allclose(logs["rate_median"], stats.beta.logpdf(posterior["rate_median"], 2, 3), atol=1e-6)
    assert_allclose(logs["rate_spread"], stats.halfnorm.logpdf(posterior["rate_spread"]), atol=1e-6)
    assert np.isfinite(arviz.psense(fit)["rate_median"])


@pytest.mark.slow
def test_a_bandit_suits_arviz_and_reports_draws_at_the_depth_limit(players):
    from matplotlib import pyplot

    data = players.isel(trial=slice(12)).rename(choice="response")
    fit = sp.fit(
        LEARNER, data, response=Choice(lapse=0.05), pooling="complete", draws=100, chains=2, max_tree_depth=2
    )
    deep = int((fit["sample_stats"]["n_steps"] >= 2).sum())
    assert fit["diagnostics"]["reached_max_treedepth"] == deep > 0
    assert f"{deep} draws hit the limit of the tree depth" in fit.attrs["warnings"]
    assert_allclose(arviz.loo(fit, pointwise=True).elpd_i[0], np.log(1 / 3))
    for call in (arviz.loo_pit, arviz.loo_metrics, arviz.psense_summary):
        call(fit)
    for plot in (arviz.plot_ppc_dist, arviz.plot_ppc_rootogram, arviz.plot_loo_pit):
        plot(fit, backend="matplotlib")
    pyplot.close("all")


@pytest.mark.slow
def test_a_rules_parameter_changes_by_trial_on_the_grid(cohort):
    data = cohort.isel(subject=[0], trial=slice(8))
    result = sp.observe(
        tracker, data, rule=sp.rules.Delta(data["rates"]), engine="grid", outputs="prediction"
    )
    assert_allclose(result["prediction"], tracked(data["x"].values, data["rates"].values), atol=1e-4)
    with pytest.raises(sp.InputError, match="rate varies by trial"):
        sp.Stream(tracker, rule=sp.rules.Delta(data["rates"]))


def test_signals_are_regressed_on_a_lag(cohort):
    signals = 2 * cohort["x"].roll(trial=1).reset_coords(drop=True)
    assert_allclose(sp.regress(cohort, signals, sp.lagged("x"))["slope"], 2)
