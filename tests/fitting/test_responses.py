"""Each response model's density against SciPy, and its draws against its density."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.fitting.behaviour import Behaviour, Options, read_data
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.responses import Choice, Custom, Estimate, Linear, noise
from tests.fitting.cases import bandit, delta_rule, tracker

X = np.array([4.0, -2.0, 9.0, np.nan, 7.0, 1.0])
COINS = np.array([1, 1, 0, 1, 1, 0])
HEADS = np.cumsum(COINS)
HALF = sp.rules.Delta(0.5)


def scored(model, data, response, rule=HALF, params=None):
    with jax.enable_x64(True):
        candidate, options = Candidate(model, rule, params or {}, response), Options(None, "auto", "flat", 0)
        found = Behaviour.of(candidate, read_data(candidate, data, options), options)
        prepared = found.scorer.prepared(np.nan_to_num(found.responses), found.pilot.previous)
        density = jax.jit(found.scorer.log_density)(found.pilot.inputs, found.fixed, prepared)
        return np.where(found.scored, density, np.nan)[0]


def test_the_tail_of_the_noise_and_its_gradient():
    z, degrees = np.meshgrid([-300, -3, -1.7, -0.4, 0, 1e-3, 1, 1.74, 5, 40], [0.5, 1, 3.3, 30, 100])

    def tail(z, degrees):
        return noise.log_tail(z, degrees, noise.log_density(0 * z, degrees))

    with jax.enable_x64(True):
        values, slopes = jax.jit(lambda: jax.jvp(tail, (z, degrees), (1 + 0 * z, 1 + 0 * z)))()
    assert_allclose(values, stats.t.logsf(z, degrees), atol=1e-6)
    step = stats.t.logsf(z + 1e-6, degrees + 1e-6) - stats.t.logsf(z - 1e-6, degrees - 1e-6)
    assert_allclose(slopes, step / 2e-6, atol=1e-5)


def test_an_estimate_with_repeats_and_ends():
    reports = np.array([1.0, 1.0, np.nan, 1.0, 6.0, 6.0])
    response = Estimate(noise=2.0, degrees=3.0, repeat=0.3, bounds=(-6, 6))
    spread = stats.t(3, delta_rule(X, 0.5), 2)
    at_the_end = 0.7 * spread.sf(6)
    expected = [spread.pdf(1)[0], 0.3, np.nan, 0.3, at_the_end[4], 0.3 + at_the_end[5]]
    assert_allclose(scored(tracker, {"x": X, "response": reports}, response), np.log(expected))


@pytest.mark.parametrize(
    ("readout", "timing", "belief"),
    [
        ("mean", "before", (HEADS - COINS + 1) / np.arange(2, 8)),
        ("mode", "after", HEADS / np.arange(1, 7)),
        (lambda p_mean: p_mean**2, "after", ((HEADS + 1) / np.arange(3, 9)) ** 2),
    ],
)
def test_readouts_of_a_probability(readout, timing, belief):
    reports = np.linspace(0.3, 0.8, 6)
    response = Estimate(timing, readout=readout, noise=0.1, degrees=np.inf)
    density = scored(sp.observers.bernoulli, {"x": COINS, "response": reports}, response, sp.rules.Bayes())
    assert_allclose(density, stats.norm.logpdf(reports, belief, 0.1))


def test_a_report_before_the_outcome_leaves_out_the_hazard_unless_it_is_a_prediction():
    data, rule = {"x": COINS[:2], "response": [0.4, 0.7]}, sp.rules.ChangePoint(0.3)
    for readout, second in (("mean", 2 / 3), ("prediction", 0.7 * 2 / 3 + 0.3 / 2)):
        density = scored(
            sp.observers.bernoulli, data, Estimate(readout=readout, noise=0.1, degrees=np.inf), rule
        )
        assert_allclose(density, stats.norm.logpdf([0.4, 0.7], [0.5, second], 0.1))


def test_an_angle_is_scored_the_short_way_round_and_its_density_sums_to_one():
    angles = np.arange(0.5, 360)
    data = {"x": np.full(360, np.nan), "response": angles, "aim": np.full(360, 350.0)}
    density = np.exp(scored(tracker, data, Estimate(readout="aim", noise=40.0, degrees=2.0, period=360)))
    assert_allclose(density.sum(), 1, rtol=1e-5)
    assert_allclose(density[9] / density[339], stats.t.pdf(19.5 / 40, 2) / stats.t.pdf(10.5 / 40, 2))


def test_a_choice_of_the_next_label_after_the_previous_one():
    x = np.array(list("aababb"), object)
    data = {"x": x, "response": np.array(list("abbaab"), object)}
    response = Choice(readout="mode", inverse_temperature=2.0, lapse=0.1)
    density = scored(sp.observers.transitions, data, response, sp.rules.Bayes(), {"classes": 2})
    modes = np.array([[0.5, 0.5], [1, 0], [0.5, 0.5], [0.5, 0.5], [1, 0]])
    chosen = (0.9 * special.softmax(2 * modes, axis=1) + 0.05)[range(5), [1, 1, 0, 0, 1]]
    assert_allclose(density, np.log([np.nan, *chosen]))


def test_a_choice_of_arms():
    arms = np.array([0, 0, 1, 1, 0, 1])
    data = {"x": COINS, "arm": arms, "response": arms}
    density = scored(bandit, data, Choice(inverse_temperature=3.0, lapse=0), sp.rules.Bayes())
    means = np.array([[1 / 2, 2 / 3, 3 / 4, 3 / 4, 3 / 4, 4 / 5], [1 / 2, 1 / 2, 1 / 2, 1 / 3, 1 / 2, 1 / 2]])
    assert_allclose(density, special.log_softmax(3 * means, axis=0)[arms, range(6)])


def test_log_reaction_times_and_a_custom_model_of_the_same():
    times, order = np.array([400.0, 380, 520, 450, 390, 610]), np.arange(6.0)
    shannon = -stats.bernoulli.logpmf(COINS, (HEADS - COINS + 1) / np.arange(2, 8))
    expected = stats.lognorm.logpdf(times, 0.2, scale=np.exp(6 + 0.3 * shannon - 0.01 * order))
    fixed = {"intercept": 6.0, "slopes": {"shannon": 0.3, "order": -0.01}, "noise": 0.2, "degrees": np.inf}
    for response in (
        Linear(["shannon", "order"], log=True, centre=False, **fixed),
        Custom(lambda shannon, order, gain: dist.LogNormal(6 + gain * shannon - 0.01 * order, 0.2), gain=0.3),
    ):
        data = {"x": COINS, "order": order, "response": times}
        assert_allclose(scored(sp.observers.bernoulli, data, response, sp.rules.Bayes()), expected)


def test_simulated_estimates_have_the_stated_noise_and_repeats():
    x = np.random.default_rng(0).normal(0, 10, 50)
    response = Estimate(noise=2.0, degrees=3.0, repeat=0.3)
    reports = sp.simulate(tracker, {"x": x}, rule=HALF, response=response, subjects=200)["response"].values
    repeated = np.diff(reports) == 0
    assert_allclose(repeated.mean(), 0.3, atol=0.015)
    assert stats.kstest((reports - delta_rule(x, 0.5))[:, 1:][~repeated], stats.t(3, 0, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize("scale", [60.0, 190.0])
def test_simulated_angles_follow_their_density(scale):
    data = {"x": np.full(3000, np.nan), "aim": np.full(3000, 350.0)}
    response = Estimate(readout="aim", noise=scale, degrees=2.0, period=360)
    angles = sp.simulate(tracker, data, rule=HALF, response=response)["response"].values[0]
    whole = stats.t(2, 0, scale)
    shares = (whole.cdf((angles - 170) % 360 - 180) - whole.cdf(-180)) / (1 - 2 * whole.sf(180))
    assert stats.kstest(shares, "uniform").pvalue > 0.01


def test_a_regression_is_about_each_subjects_mean_predictor():
    x = xr.DataArray(np.random.default_rng(0).random((2, 40)) < [[0.5], [0.9]], dims=("subject", "trial"))
    response = Linear(intercept=400.0, slopes={"shannon": 50.0}, noise=1e-9, degrees=np.inf)
    times = sp.simulate(sp.observers.bernoulli, {"x": x}, rule=sp.rules.Bayes(), response=response)[
        "response"
    ]
    shannon = -stats.bernoulli.logpmf(x, (x.values.cumsum(axis=1) - x.values + 1) / np.arange(2, 42))
    assert_allclose(times, 400 + 50 * (shannon - shannon.mean(axis=1, keepdims=True)))


def test_a_bandit_is_rewarded_for_its_own_choices():
    def environment(response, odds):
        return {"arm": response, "x": numpyro.sample("x", dist.Bernoulli(odds[response]))}

    task = xr.Dataset({"odds": (("trial", "side"), np.tile([0.2, 0.9], (40, 1)))})
    options = {"rule": sp.rules.Bayes(), "response": Choice(inverse_temperature=4.0, lapse=0.1)}
    played = sp.simulate(bandit, task, **options, environment=environment, subjects=300)
    x, arm = played["x"].values, played["response"].values
    assert (played["arm"] == arm).all()
    assert_allclose([x[arm == 0].mean(), x[arm == 1].mean()], [0.2, 0.9], atol=0.025)
    pulls = np.stack([1 - arm, arm])
    means = (1 + (pulls * x).cumsum(axis=-1) - pulls * x) / (2 + pulls.cumsum(axis=-1) - pulls)
    chance = 0.9 * special.softmax(4 * means, axis=0)[1] + 0.05
    for part in (chance < 0.5, chance > 0.8):
        assert abs((arm - chance)[part].sum()) < 3 * np.sqrt((chance * (1 - chance))[part].sum())
    with pytest.raises(sp.InputError, match=r"depends on the response, through 'arm'.*`environment`"):
        sp.simulate(bandit, played, **options)


def test_a_missed_trial_of_a_bandit_stays_missed():
    def environment(response, best):
        return {"arm": response, "x": response == best}

    missed = np.arange(30) % 3 == 1
    task = {"best": np.where(missed, np.nan, 1), "response": np.where(missed, np.nan, 0)}
    response = Choice(inverse_temperature=1e4, lapse=0.0)
    played = sp.simulate(
        bandit, task, rule=sp.rules.Bayes(), response=response, environment=environment, subjects=8
    )
    for name in ("response", "arm", "x"):
        assert (played[name].isnull() == missed).all()
    # Whichever arm came first, the second is then the better, unless a blank trial counted against it.
    assert (played["response"][:, ~missed][:, 1:] == 1).all()


@pytest.mark.slow
def test_an_environment_that_ignores_the_response_changes_nothing():
    options = {"rule": sp.rules.Leaky(0.6), "response": Estimate(noise=1e-9, degrees=np.inf)}
    looped = sp.simulate(tracker, {"drop": X}, **options, environment=lambda response, drop: {"x": drop})
    after = sp.observe(tracker, X, rule=options["rule"])["mean_mean"].values
    for simulated in (looped, sp.simulate(tracker, {"x": X}, **options)):
        assert_allclose(simulated["response"][0], [0, *after[:-1]], atol=1e-7)


@pytest.mark.slow
def test_choices_of_labels_are_simulated_and_fitted():
    x = np.random.default_rng(0).choice(["high", "low", "mid"], (100, 600), p=[0.6, 0.3, 0.1]).astype(object)
    data = xr.Dataset({"x": (("subject", "trial"), x)})
    options = {"rule": sp.rules.Leaky(dist.Beta(4.0, 2.0)), "response": Choice(), "params": {"classes": 3}}
    truth = {"retention": 0.7, "inverse_temperature": 8.0, "lapse": 0.1}
    simulated = sp.simulate(sp.observers.categorical, data, **options, truth=truth)
    assert set(simulated["response"].values.ravel()) == {"high", "low", "mid"}
    fit = sp.fit(sp.observers.categorical, simulated, **options, pooling="complete", method="map", draws=200)
    for name, value in truth.items():
        assert abs(fit["posterior"][name].mean() - value) < 3 * fit["posterior"][name].std() < 0.7 * value


@pytest.mark.slow
def test_a_custom_count_that_depends_on_the_last_one_is_simulated_and_fitted():
    def presses(absolute, previous_response, gain, inertia):
        return dist.Poisson(gain * absolute + inertia * jax.numpy.nan_to_num(previous_response))

    x = np.random.default_rng(0).normal(0, 10, 200)
    response = Custom(
        lambda prediction_error, previous_response, gain, inertia: presses(
            abs(prediction_error), previous_response, gain, inertia
        ),
        gain=dist.LogNormal(),
        inertia=dist.Uniform(),
    )
    options, truth = (
        {"rule": sp.rules.Delta(dist.Uniform()), "response": response},
        {"gain": 2.0, "inertia": 0.4, "rate": 0.3},
    )
    simulated = sp.simulate(tracker, {"x": x}, **options, truth=truth, subjects=10)
    fit = sp.fit(tracker, simulated, **options, pooling="complete", method="map")
    assert {name: fit["estimates"][name].item() for name in truth} == pytest.approx(truth, rel=0.05)
