"""A response model reads the right moment of the trial, the right columns, and labels as labels."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.responses import Choice, Custom, Estimate, Linear
from tests.fitting.cases import COINS, GAUSSIAN, HEADS, REPORTS, X, delta_rule, scored, tracker

TONES = np.array(["low", "high", "mid", "mid", "low", "high"], object)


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


@pytest.mark.parametrize(
    "readout", ["mean_mean", lambda mean_mean: mean_mean, lambda *, mean_mode, a=1: a * mean_mode]
)
def test_a_named_or_computed_readout_follows_the_timing(readout):
    beliefs = delta_rule(np.append(X, 0), 0.5)
    for timing, belief in (("before", beliefs[:-1]), ("after", beliefs[1:])):
        density = scored(
            tracker, {"x": X, "response": REPORTS}, Estimate(timing, readout=readout, **GAUSSIAN)
        )
        assert_allclose(density, stats.norm.logpdf(REPORTS, belief, 2))


def test_a_named_readout_before_the_outcome_leaves_out_the_hazard_as_the_mean_does():
    response = Estimate(readout=lambda p_mean: p_mean, noise=0.1, degrees=np.inf)
    data = {"x": COINS[:2], "response": [0.4, 0.7]}
    density = scored(sp.observers.bernoulli, data, response, sp.rules.ChangePoint(0.3))
    assert_allclose(density, stats.norm.logpdf([0.4, 0.7], [0.5, 2 / 3], 0.1))


@pytest.mark.parametrize("readout", ["p_mean", lambda p_mean: jnp.stack([1 - p_mean, p_mean])])
def test_a_choice_does_not_see_its_outcome(readout):
    heads, guesses = (HEADS - COINS + 1) / np.arange(2, 8), np.array([0, 1, 1, 0, 0, 1])
    response = Choice(readout=readout, inverse_temperature=3.0, lapse=0)
    density = scored(sp.observers.bernoulli, {"x": COINS, "response": guesses}, response, sp.rules.Bayes())
    assert_allclose(density, special.log_softmax(3 * np.stack([1 - heads, heads]), axis=0)[guesses, range(6)])


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Estimate(readout="shannon"), "can't use 'shannon', which needs that outcome"),
        (Estimate(readout=lambda p_mean, p_mean_before: p_mean - p_mean_before), "as well as"),
        (Choice(readout=lambda prediction_error: prediction_error), "needs that outcome"),
        (Choice(readout=lambda x: x), "can't use 'x'"),
        (Estimate("after", readout="prediction"), "is made before the trial's outcome"),
        (Estimate(readout="tone"), "neither amounts nor text"),
        (Custom(lambda tone: dist.Normal(2 * tone)), "neither amounts nor text"),
        (Custom(lambda tone: dist.Normal(jnp.where(tone == "low", 1, 0))), "`tone == 0` to test for 'high'"),
        (Linear("tone", slopes={"tone": 2.0}), "a slope for each of 'low', 'mid'"),
        (Linear("tone", slopes={"tone": {"high": 2.0}}), "differences from 'high'"),
    ],
)
def test_what_a_response_cannot_mean_is_refused(response, message):
    with pytest.raises(sp.InputError, match=message):
        scored(sp.observers.bernoulli, {"x": COINS, "response": COINS, "tone": TONES}, response)


@pytest.mark.parametrize("column", ["offset", "Offset", None])
def test_an_argument_with_a_default_takes_the_column_or_the_output_of_its_name(column):
    offsets = np.arange(6.0)
    data = {"x": X, "response": REPORTS} | ({column: offsets} if column else {})
    expected = stats.norm.logpdf(REPORTS, delta_rule(X, 0.5) + (offsets if column else 7), 2)
    for response in (
        Custom(lambda prediction=0.0, offset=7.0, width=2.0: dist.Normal(prediction + offset, width)),
        Estimate(readout=lambda prediction, offset=7.0: prediction + offset, **GAUSSIAN),
    ):
        assert_allclose(scored(tracker, data, response), expected)


def test_a_function_may_test_a_label_or_look_it_up():
    response = Custom(lambda tone: dist.Normal(jnp.array([3.0, 1, 2])[tone.astype(int)], 1.0 + (tone == 0)))
    expected = stats.norm.logpdf(REPORTS, [1, 3, 2, 2, 1, 3], [1, 2, 1, 1, 1, 2])
    assert_allclose(scored(tracker, {"x": X, "response": REPORTS, "tone": TONES}, response), expected)
