"""Estimates and regressions: their densities against SciPy, and their draws against their densities."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.responses import Custom, Estimate, Linear
from surprise_ppl.responses.continuous import t_log_density, t_log_tail
from tests.fitting.cases import COINS, GAUSSIAN, HALF, HEADS, X, delta_rule, reports, scored, tracker

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")


def test_the_tail_of_the_noise_and_its_gradient():
    z, degrees = np.meshgrid([-300, -3, -1.7, -0.4, 0, 1e-3, 1, 1.74, 5, 40], [0.5, 1, 3.3, 30, 100])

    def tail(z, degrees):
        return t_log_tail(z, degrees, t_log_density(0 * z, degrees))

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


def test_an_angle_is_scored_the_short_way_round_and_its_density_sums_to_one():
    angles = np.arange(0.5, 360)
    data = {"x": np.full(360, np.nan), "response": angles, "aim": np.full(360, 350.0)}
    density = np.exp(scored(tracker, data, Estimate(readout="aim", noise=40.0, degrees=2.0, period=360)))
    assert_allclose(density.sum(), 1, rtol=1e-5)
    assert_allclose(density[9] / density[339], stats.t.pdf(19.5 / 40, 2) / stats.t.pdf(10.5 / 40, 2))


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


def test_labels_have_a_slope_for_each_level_in_fitting_and_simulating():
    rng = np.random.default_rng(0)
    level, hand = rng.integers(4, size=(2, 150)), rng.integers(2, size=(2, 150))
    times = np.array([0, 30, -20, np.nan])[level] + 7 * hand + rng.normal(400, 2, level.shape)
    columns = {"x": 0 * level, "response": times, "hand": np.array(["left", "right"], object)[hand]}
    columns["tone"] = np.array(["b", "c/d", "e", "a, which is never answered"], object)[level]
    data = xr.Dataset({name: (("subject", "trial"), values) for name, values in columns.items()})
    options = {"rule": HALF, "response": Linear(["tone", "hand"], **GAUSSIAN)}
    fit = sp.fit(tracker, data, **options, pooling="none", method="map", draws=20)
    names = ["slope_tone_c_d", "slope_tone_e", "slope_hand"]
    assert list(fit["estimates"]) == ["intercept", *names]
    design = np.stack([level >= 0, level == 1, level == 2, hand], axis=-1)
    for subject, kept in enumerate(level < 3):
        slopes = np.linalg.lstsq(design[subject, kept], times[subject, kept])[0][1:]
        assert_allclose([fit["estimates"][name][subject] for name in names], slopes, atol=0.01)

    exact = {"rule": HALF, "response": Linear(["tone", "hand"], noise=1e-9, degrees=np.inf)}
    for truth in (fit, {"intercept": 400.0, **dict(zip(names, [30, -20, 7], strict=True))}):
        simulated = sp.simulate(tracker, data, **exact, truth=truth)["response"]
        assert (simulated - times).std("trial").max() < 2.3


def test_a_predictor_that_centring_would_remove_is_refused():
    data = reports(np.full((4, 1), 0.4)).assign(group=("subject", list("aabb")))
    with pytest.raises(sp.InputError, match="'group' differs only between subjects"):
        sp.fit(tracker, data, rule=HALF, response=Linear(["shannon", "group"]))
