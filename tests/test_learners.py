"""The built-in learners, against their published equations as loops over plain numbers."""

import json
import math

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit

import surprise_ppl as sp
from surprise_ppl.learners import HGF, PearceHall, RescorlaWagner, VolatileKalman, WinStayLoseShift

SEQUENCES, TRIALS, ARMS = 12, 60, 3


def outcomes(rng, binary, sequences=SEQUENCES, trials=TRIALS, missing=0.1):
    level = np.repeat(rng.normal(0, 1.5, (sequences, trials // 20)), 20, axis=1)
    x = (rng.random(level.shape) < expit(level)) * 1.0 if binary else rng.normal(level, 0.5)
    return np.where(rng.random(x.shape) < missing, np.nan, x)


def agrees(kind, loop, columns, parameters, params=None, **options):
    """Each sequence has its own parameters. `loop` yields each trial's outputs, and omits undefined ones."""

    def aligned(values):
        return {name: xr.DataArray(value, dims="sequence") for name, value in values.items()}

    data = xr.Dataset({name: (("sequence", "trial"), values) for name, values in columns.items()})
    result = sp.observe(kind(**aligned(parameters), **options), data, params=aligned(params or {}))
    for at in range(SEQUENCES):
        own = {name: values[at] for name, values in (columns | parameters | (params or {})).items()}
        rows = list(loop(**own, **options))
        for name, found in result.data_vars.items():
            expected = [row.get(name, np.nan) for row in rows]
            assert_allclose(found[at], expected, rtol=1e-9, atol=1e-11, err_msg=name)


def divergence(mean, variance, old_mean, old_variance):
    return (math.log(old_variance / variance) + (variance + (mean - old_mean) ** 2) / old_variance - 1) / 2


def hgf(x, omega2, omega3, kappa=1.0, noise=None, enhanced=True, prior_mean=0.0, prior_sd=1.0):
    mu2, s2, mu3, s3 = prior_mean, prior_sd**2, 1.0, 1.0
    for u in x:
        d = math.exp(kappa * mu3 + omega2)
        hat2, hat3, p = s2 + d, s3 + math.exp(omega3), expit(mu2) if noise is None else mu2
        row = {"prediction": p, "tendency_mean_before": mu2, "tendency_sd_before": hat2**0.5}
        row |= {"volatility_mean_before": mu3, "volatility_sd_before": hat3**0.5}
        if np.isnan(u):
            s2, s3 = hat2, hat3
            yield row
            continue
        new2 = 1 / (1 / hat2 + (p * (1 - p) if noise is None else noise**-2))
        step = new2 * (u - p) / (1 if noise is None else noise**2)
        w, delta = d / hat2, (new2 + step**2) / hat2 - 1
        if enhanced:
            moved = mu3 + kappa * hat3 * w * delta / 2
            d = math.exp(kappa * moved + omega2)
            w, delta = d / (s2 + d), (new2 + step**2) / (s2 + d) - 1
            new3 = 1 / (1 / hat3 + max(0, kappa**2 * w * (w + (2 * w - 1) * delta) / 2))
        else:
            new3 = 1 / (1 / hat3 + kappa**2 * w * (w + (2 * w - 1) * delta) / 2)
            moved = mu3 + kappa * new3 * w * delta / 2
        if new3 < 0:
            return
        predicted = (
            stats.bernoulli(p).logpmf if noise is None else stats.norm(p, (hat2 + noise**2) ** 0.5).logpdf
        )
        row["bayesian"] = divergence(mu2 + step, new2, mu2, hat2) + divergence(moved, new3, mu3, hat3)
        mu2, s2, mu3, s3 = mu2 + step, new2, moved, new3
        row |= {
            "tendency_mean": mu2,
            "tendency_sd": s2**0.5,
            "volatility_mean": mu3,
            "volatility_sd": s3**0.5,
        }
        change = (expit(mu2) if noise is None else mu2) - p
        yield row | {"shannon": -predicted(u), "prediction_error": u - p, "learning_rate": change / (u - p)}


@pytest.mark.parametrize("enhanced", [True, False])
@pytest.mark.parametrize("binary", [True, False])
def test_the_hgf(binary, enhanced):
    rng = np.random.default_rng([binary, enhanced])
    ranges = {"omega2": (-6, -2), "omega3": (-8, -3), "kappa": (0.3, 1.2)} | (
        {} if binary else {"noise": (0.7, 2)}
    )
    parameters = {name: rng.uniform(*ends, SEQUENCES) for name, ends in ranges.items()}
    params = {"prior_mean": rng.normal(0, 1, SEQUENCES), "prior_sd": rng.uniform(0.5, 2, SEQUENCES)}
    agrees(HGF, hgf, {"x": outcomes(rng, binary)}, parameters, params, enhanced=enhanced)


@pytest.mark.parametrize("noise", [None, 0.5])
def test_the_default_hgf_is_finite_across_its_usual_priors(noise):
    rng, count = np.random.default_rng(0), 2000
    omegas = [xr.DataArray(rng.normal(mean, 4, count), dims="draw") for mean in (-3, -6)]
    x = xr.DataArray(outcomes(rng, noise is None, count, 400, missing=0), dims=("draw", "trial"))
    result = sp.observe(HGF(*omegas, noise=noise), {"x": x})
    assert np.isfinite(result.to_dataarray()).all()


def test_the_published_hgf_says_where_and_why_it_broke_down():
    x = np.repeat([1.0, 0.0, 1.0, 0.0], 30)
    completed = len(list(hgf(x, -1.0, 1.0, enhanced=False)))
    assert 0 < completed < len(x)
    with pytest.raises(sp.InputError, match=rf"precision became negative.*omega3 1\.0, trial {completed}\b"):
        sp.observe(HGF(-1.0, [-8.0, 1.0], enhanced=False), x)


def volatile_kalman(x, rate, volatility, noise, binary):
    m, w, v = 0.0, noise**2, volatility
    for u in x:
        row = {"prediction": (p := expit(m) if binary else m), "volatility_before": v}
        if np.isnan(u):
            w += v
            yield row
            continue
        k = (w + v) / (w + v + noise**2)
        new_m, new_w = m + (math.sqrt(w + v) if binary else k) * (u - p), (1 - k) * (w + v)
        predicted = stats.bernoulli(p).logpmf if binary else stats.norm(m, (w + v + noise**2) ** 0.5).logpdf
        row |= {"shannon": -predicted(u), "bayesian": divergence(new_m, new_w, m, w + v)}
        m, w, v = new_m, new_w, v + rate * ((new_m - m) ** 2 + new_w + w - 2 * (1 - k) * w - v)
        change = (expit(m) if binary else m) - p
        yield row | {"prediction_error": u - p, "learning_rate": change / (u - p), "volatility": v}


@pytest.mark.parametrize("binary", [True, False])
def test_the_volatile_kalman_filter(binary):
    rng = np.random.default_rng([2, binary])
    parameters = {name: rng.uniform(0.02, 0.9, SEQUENCES) for name in ("rate", "volatility", "noise")}
    agrees(VolatileKalman, volatile_kalman, {"x": outcomes(rng, binary)}, parameters, binary=binary)


def test_with_a_steady_volatility_surprise_is_that_of_the_exact_posterior():
    prior, likelihood = stats.norm(0, math.sqrt(0.25 + 0.3)).pdf, stats.norm(1.7, 0.5).pdf
    evidence = integrate.quad(lambda z: prior(z) * likelihood(z), -8, 8)[0]
    gain = integrate.quad(lambda z: prior(z) * likelihood(z) * np.log(likelihood(z) / evidence), -8, 8)[0]
    for learner in (VolatileKalman(0.0, 0.3, 0.5), HGF(math.log(0.3), -6.0, kappa=0.0, noise=0.5)):
        result = sp.observe(learner, [1.7], params={"prior_sd": 0.5}, outputs=["shannon", "bayesian"])
        assert_allclose(result.to_dataarray()[:, 0], [-math.log(evidence), gain / evidence])


def test_reference_values(shared):
    kinds = {"hgf equations": HGF, "volatile kalman equations": VolatileKalman}
    cases = json.loads((shared / "reference" / "moving_worlds.json").read_text())
    cases = [case for case in cases if case["case"] in kinds]
    assert len(cases) == 5
    for case in cases:
        result = sp.observe(kinds[case["case"]](**case["settings"]), case["x"])
        for name, expected in case["outputs"].items():
            assert_allclose(result[name], expected, rtol=1e-9, atol=1e-12)


def rescorla_wagner(x, arm, rate, negative_rate, decay, initial, arms):
    values = np.full(arms, initial)
    for u, a in zip(x, arm, strict=True):
        row = {"values": values.copy(), "prediction": values[a]}
        if not np.isnan(u):
            error = u - values[a]
            row |= {"prediction_error": error, "learning_rate": rate if error >= 0 else negative_rate}
            values = (1 - decay) * values + decay * initial
            values[a] = row["prediction"] + row["learning_rate"] * error
        yield row


def pearce_hall(x, arm, rate, associability_rate, initial, initial_associability, arms):
    values, alphas = np.full(arms, initial), np.full(arms, initial_associability)
    for u, a in zip(x, arm, strict=True):
        row = {"values": values.copy(), "prediction": values[a], "associability": alphas[a]}
        if not np.isnan(u):
            error = u - values[a]
            row |= {"prediction_error": error, "learning_rate": rate * alphas[a]}
            values[a] += rate * alphas[a] * error
            alphas[a] = associability_rate * abs(error) + (1 - associability_rate) * alphas[a]
        yield row


def win_stay_lose_shift(x, arm, stay, shift, arms):
    values = np.full(arms, 1 / arms)
    for u, a in zip(x, arm, strict=True):
        row = {"values": values, "chosen_probability": values[a]}
        if not np.isnan(u):
            row["win"], leave = u, 1 - stay if u else shift
            values = np.array([1 - leave if other == a else leave / (arms - 1) for other in range(arms)])
        yield row


@pytest.mark.parametrize(
    ("kind", "loop", "names"),
    [
        (RescorlaWagner, rescorla_wagner, "rate negative_rate decay initial"),
        (PearceHall, pearce_hall, "rate associability_rate initial initial_associability"),
        (WinStayLoseShift, win_stay_lose_shift, "stay shift"),
    ],
)
def test_the_learners_of_bandits(kind, loop, names):
    rng = np.random.default_rng(3)
    columns = {"x": outcomes(rng, binary=True), "arm": rng.integers(ARMS, size=(SEQUENCES, TRIALS))}
    agrees(kind, loop, columns, {name: rng.random(SEQUENCES) for name in names.split()}, arms=ARMS)


def test_one_arm_needs_no_column():
    assert_allclose(sp.observe(RescorlaWagner(0.5), [True, False, True])["prediction"], [0.5, 0.75, 0.375])


@pytest.mark.parametrize(
    ("learner", "data", "message"),
    [
        (HGF(-3, -6), [0, 1, 2], r"must be 0 or 1.*`noise`.*x = 2 at trial 2"),
        (VolatileKalman(0.1, 0.1, 1, binary=True), [0, 0.5], r"must be 0 or 1.*x = 0.5 at trial 1"),
        (RescorlaWagner(0.3, arms=2), [0, 1], "need a column `arm`"),
        (RescorlaWagner(0.3), {"x": [0, 1], "arm": [0, 1]}, "outside its range, 0 to 0.*trial 1"),
        (PearceHall(0.3, 0.3, arms=2), {"x": [0, 1], "arm": [1, 2]}, "outside its range, 0 to 1.*trial 1"),
        (WinStayLoseShift(), {"x": [0, 1], "arm": [1, 2]}, "outside its range, 0 to 1.*trial 1"),
        (WinStayLoseShift(arms=1), {"x": [0], "arm": [0]}, "arms"),
    ],
)
def test_bad_input_is_refused(learner, data, message):
    with pytest.raises(sp.InputError, match=message):
        sp.observe(learner, data)
