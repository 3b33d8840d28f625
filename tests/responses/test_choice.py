"""Choices against a softmax in NumPy, and the telling of arms from cues."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special

import surprise_ppl as sp
from surprise_ppl.responses import Choice, Custom
from tests.fitting.cases import COINS, bandit, scored

ARMS = np.array([0, 0, 1, 1, 0, 1])


MEANS = np.array([[1 / 2, 2 / 3, 3 / 4, 3 / 4, 3 / 4, 4 / 5], [1 / 2, 1 / 2, 1 / 2, 1 / 3, 1 / 2, 1 / 2]])


TABLE = pd.DataFrame({"x": COINS, "side": np.array(["right", "left"])[ARMS], "key": ARMS + 1, "code": ARMS})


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


def densities(columns, categories=None, **options):
    trials = sp.read_trials(TABLE, columns=columns, categories=categories)
    return scored(bandit, trials, Choice(inverse_temperature=3.0, lapse=0, **options), sp.rules.Bayes())


@pytest.mark.parametrize(
    ("column", "categories"),
    [
        ("side", {"arm": ["right", "left"]}),
        ("side", {"response": ["right", "left"]}),
        ("key", {"arm": [1, 2]}),
    ],
)
def test_choices_are_numbered_as_the_arms_are(column, categories):
    expected = special.log_softmax(3 * MEANS, axis=0)[ARMS, range(6)]
    assert_allclose(densities({"arm": column, "response": column}, categories), expected)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"response": "code"}, "no column feeds it"),
        ({"arm": "side", "response": "code"}, "coded differently"),
    ],
)
def test_a_bandit_is_not_taken_for_a_task_of_prediction(columns, cause):
    with pytest.raises(sp.InputError, match=f"'arm'.*{cause}.*arms=False"):
        densities(columns)
    assert np.isfinite(densities(columns, arms=False)).all()


def test_a_cue_is_not_taken_for_an_arm():
    guesses = np.array([0, 1, 1, 0, 0, 1])
    data = {"x": COINS, "arm": ARMS, "response": guesses}
    heads = MEANS[ARMS, range(6)]
    expected = special.log_softmax(3 * np.stack([1 - heads, heads]), axis=0)[guesses, range(6)]
    assert_allclose(
        scored(bandit, data, Choice(inverse_temperature=3.0, lapse=0), sp.rules.Bayes()), expected
    )


def played(seed, slips, arms=2, trials=120):
    """A bandit's arms and rewards, and responses that name another arm on `slips` trials."""
    rng = np.random.default_rng(seed)
    arm, x = rng.integers(arms, size=trials), rng.integers(2, size=trials)
    response, wrong = arm.copy(), rng.choice(trials, slips, replace=False)
    response[wrong] = (arm[wrong] + 1) % arms
    pulls = np.eye(arms)[arm]
    wins = pulls * x[:, None]
    means = (1 + wins.cumsum(axis=0) - wins) / (2 + pulls.cumsum(axis=0) - pulls)
    expected = special.log_softmax(3 * means, axis=1)[range(trials), response]
    return {"x": x, "arm": arm, "response": response}, expected


@pytest.mark.parametrize("slips", [1, 6, 30])
def test_a_response_that_differs_from_the_arm_does_not_make_a_task_of_prediction(slips):
    data, expected = played(slips, slips)
    first = np.argmax(data["arm"] != data["response"])
    options = {"rule": sp.rules.Bayes(), "response": Choice(inverse_temperature=3.0, lapse=0)}
    for call in (sp.fit, sp.simulate, sp.recover):
        with pytest.raises(sp.InputError, match=rf"differs from it at subject 0, trial {first}\b.*arms=True"):
            call(bandit, data, **options)
    told = Choice(inverse_temperature=3.0, lapse=0, arms=True)
    assert_allclose(scored(bandit, data, told, sp.rules.Bayes()), expected)
    custom = Custom(lambda p_mean_before: dist.Categorical(logits=3 * p_mean_before))
    for response in (told, custom):
        with pytest.raises(sp.InputError, match="real outcomes can't be replayed"):
            sp.simulate(bandit, data, rule=sp.rules.Bayes(), response=response)


def test_responses_that_can_only_be_arms_are_numbered_as_the_arms_are():
    data, expected = played(0, slips=2)
    sides = np.array(["right", "left"])
    table = pd.DataFrame({"x": data["x"], "arm": sides[data["arm"]], "response": sides[data["response"]]})
    trials = sp.read_trials(table, categories={"arm": list(sides)})
    assert_allclose(
        scored(bandit, trials, Choice(inverse_temperature=3.0, lapse=0), sp.rules.Bayes()), expected
    )


@pytest.mark.parametrize("arms", [None, True])
def test_keys_that_are_swapped_for_some_subjects_are_found_despite_slips(arms):
    data = {
        name: np.stack([played(seed, 3)[0][name] for seed in (0, 1)]) for name in ("x", "arm", "response")
    }
    data["response"][1] = 1 - data["response"][1]
    dataset = xr.Dataset({name: (("subject", "trial"), values) for name, values in data.items()})
    with pytest.raises(sp.InputError, match="coded differently"):
        sp.fit(bandit, dataset, rule=sp.rules.Bayes(), response=Choice(arms=arms))


def test_simulated_predictions_stay_predictions_however_well_they_follow_a_cue():
    cue = played(0, 0)[0]["arm"]
    options = {"rule": sp.rules.Bayes(), "response": Choice(inverse_temperature=3.0, lapse=0)}
    simulated = sp.simulate(bandit, {"x": cue, "arm": cue}, **options)
    assert (simulated["response"] == cue).mean() > 0.85
    assert sp.simulate(bandit, simulated, **options)["response"].equals(simulated["response"])


def test_a_choice_cannot_read_itself_and_an_environment_must_pass_it_on():
    data = played(0, 0)[0]
    for readout in (lambda prediction: prediction, lambda arm: arm, "response"):
        with pytest.raises(sp.InputError, match="depends on the response that it explains"):
            scored(bandit, data, Choice(readout=readout), sp.rules.Bayes())
    with pytest.raises(sp.InputError, match="doesn't return 'arm'"):
        sp.simulate(
            bandit,
            {"x": data["x"], "arm": data["arm"]},
            rule=sp.rules.Bayes(),
            response=Choice(arms=True),
            environment=lambda response: {"x": response},
        )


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
