"""The forward algorithm against a separate one."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.drivers import observe as driver
from tests.engines.conjugate.test_kalman import MEASURES, assert_close
from tests.oracle.filters import DiscreteTrial, Masses, filtered

RULES = {"Bayes": None, "Leaky": 0.8, "Delta": 0.3, "SMiLe": 0.2, "VariationalSMiLe": 0.2, "ChangePoint": 0.1}


def regimes(x=None, *, action, start, moves, means):
    regime = sp.state("regime", dist.Categorical(start), lambda last: dist.Categorical(moves[action, last]))
    numpyro.sample("x", dist.Normal(means[regime], 1.0), obs=x)


def case(seed, count, length, zeros):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.ones(count), (2, count)) * (rng.random((2, count, count)) >= zeros)
    moves += np.roll(np.eye(count), 1, axis=1) * 0.2
    moves /= moves.sum(axis=-1, keepdims=True)
    start, means = rng.dirichlet(np.ones(count)), 2 * rng.normal(size=count)
    data = {"x": np.where(rng.random(length) < 0.15, np.nan, 2 * rng.normal(size=length))}
    data["action"] = rng.integers(2, size=length)
    trials = [
        DiscreteTrial(moves[a], stats.norm.pdf(x, means), means) for x, a in zip(*data.values(), strict=True)
    ]
    return data, {"start": sp.fixed(start), "moves": moves, "means": sp.fixed(means)}, Masses(start), trials


def assert_agrees(result, truth):
    for name in result.keys() & truth.keys():
        away = 2 * (name == "prediction")  # Its error is relative to the means, and it may be near zero.
        assert_close(result[name] + away, truth[name] + away, name)
    assert_close(result["regime_probabilities"], truth["mass"])


@pytest.mark.parametrize(
    "rule", [pytest.param(name, marks=[pytest.mark.engines] * (name != "ChangePoint")) for name in RULES]
)
def test_every_measure(rule):
    outputs = [*MEASURES, "regime_probabilities", "regime_mean", "regime_sd", "regime_mode"]
    ours = getattr(sp.rules, rule)(*filter(None, [RULES[rule]]))
    for seed, zeros in enumerate([0, 0, 0.5, 0.9]):
        data, params, prior, trials = case(seed, 4, 50, zeros)
        result = sp.observe(regimes, data, params=params, rule=ours, outputs=outputs)
        truth = filtered(prior, trials, rule, RULES[rule], "flat")
        mean = truth["mass"] @ np.arange(4)
        spread = np.sqrt((truth["mass"] * (np.arange(4) - mean[:, None]) ** 2).sum(axis=1))
        assert "forward" in result.attrs["engine_reason"]
        assert_agrees(
            result,
            truth | {"regime_mean": mean, "regime_sd": spread, "regime_mode": truth["mass"].argmax(axis=1)},
        )


@pytest.mark.engines
@pytest.mark.parametrize("count", [3, 12])
def test_a_long_sequence_runs_in_segments(count, monkeypatch):
    monkeypatch.setattr(driver.Run, "_run_into", None)
    data, params, prior, trials = case(count, count, 5000, 0.3)
    result = sp.observe(regimes, data, params=params, outputs=["shannon", "regime_probabilities"])
    assert_agrees(result, filtered(prior, trials))


def test_a_regime_comes_back_from_below_the_smallest_float():
    """Regime 1 is never left. Evidence of 1,500 nats for it is followed by more against it."""

    def model(x=None):
        def step(last):
            return dist.Bernoulli(jnp.where(last, 1.0, 0.1))

        numpyro.sample("x", dist.Normal(10.0 * sp.state("regime", dist.Bernoulli(0.0), step), 1.0), obs=x)

    x, means = np.repeat([10.0, 0.0], [30, 35]), np.array([0, 10.0])
    trials = [DiscreteTrial(np.array([[0.9, 0.1], [0, 1]]), stats.norm.pdf(one, means), means) for one in x]
    with np.errstate(all="ignore"):
        truth = filtered(Masses([1, 0]), trials)
    assert truth["mass"][29, 0] == 0 and truth["mass"][-1, 0] > 0.5
    assert_agrees(sp.observe(model, x, outputs=["shannon", "bayesian", "regime_probabilities"]), truth)


def test_fixed_latents_and_locals_beside_a_state():
    """The oracle sums over every path."""
    rates, x = np.array([0.1, 0.5]), np.array([0.2, np.nan, 3.1, -4.0])

    def model(x=None):
        speed = numpyro.sample("speed", dist.Bernoulli(0.3))
        flip = sp.local("flip", dist.Bernoulli(jnp.asarray(rates)[speed]))
        side = sp.state("side", dist.Bernoulli(0.2 + 0.5 * speed), lambda last: dist.Delta(last ^ flip))
        outlier = sp.local("outlier", dist.Bernoulli(0.1 + 0.1 * side))
        numpyro.sample("x", dist.Normal(3.0 * side + outlier, 1.0 + 4 * outlier), obs=x)

    result, evidence = sp.observe(model, x), 1.0
    for trial in range(len(x)):
        speed, side, *path = np.array([*itertools.product([0, 1], repeat=4 + 2 * trial)]).T
        weight = stats.bernoulli.pmf(speed, 0.3) * stats.bernoulli.pmf(side, 0.2 + 0.5 * speed)
        for flip, outlier, value in zip(path[::2], path[1::2], x, strict=False):
            side = side ^ flip
            weight *= stats.bernoulli.pmf(flip, rates[speed]) * stats.bernoulli.pmf(outlier, 0.1 + 0.1 * side)
            prediction = np.average(3 * side + outlier, weights=weight)
            weight *= 1 if np.isnan(value) else stats.norm.pdf(value, 3 * side + outlier, 1 + 4 * outlier)
        found = {"speed": speed, "side": side, "flip": flip + 0 * value, "outlier": outlier + 0 * value}
        truth = {f"{name}_mean": np.average(one, weights=weight) for name, one in found.items()}
        truth |= {"shannon": np.log(evidence / weight.sum()) + 0 * value, "prediction": prediction}
        for name, wanted in truth.items():
            assert_close(result[name][trial], wanted, name)
        evidence = weight.sum()


@pytest.mark.engines
def test_gradients_pass_zeros_in_the_transitions():
    x, emission = np.array([0, 0, 1, 2, 2, 0]), 0.1 + 0.7 * np.eye(3)

    def moves(rate):
        return (1 - rate) * np.eye(3) + rate * np.roll(np.eye(3), 1, axis=1)

    def exact(rate):
        trials = [DiscreteTrial(moves(rate), emission[:, one], emission) for one in x]
        return filtered(Masses(np.ones(3) / 3), trials)["shannon"].sum()

    def ours(rate):
        params = {"switch": moves(rate), "confusion": 0.2}
        return sp.trajectory(sp.observers.hidden_markov, x, params=params, outputs="shannon")["shannon"].sum()

    with jax.enable_x64(True):
        assert jax.jit(jax.grad(ours))(0.3) == pytest.approx(
            (exact(0.30001) - exact(0.29999)) / 2e-5, rel=1e-7
        )


def test_a_negative_time_and_an_impossible_outcome_name_their_trial():
    def model(x=None, elapsed=1.0):
        def step(last):
            return dist.Bernoulli(jnp.where(last, jnp.exp(-elapsed), 0.0))

        numpyro.sample("x", dist.Bernoulli(1.0 * sp.state("on", dist.Bernoulli(0.5), step)), obs=x)

    with pytest.raises(sp.InputError, match=r"probs of the step of site 'on'.*elapsed = -1.* trial 1"):
        sp.observe(model, {"x": [1, np.nan, 0], "elapsed": [0, -1, 1]}, outputs="shannon")
    with pytest.raises(sp.InputError, match=r"probability zero.* trial 2"):
        sp.observe(model, {"x": [1, 0, 1], "elapsed": [0, 2, 1]}, outputs="shannon")
