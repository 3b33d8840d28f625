import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import surprise_ppl as sp
from surprise_ppl.responses import Choice
from tests.fitting.cases import bandit
from tests.fitting.test_responses import COINS, scored

ARMS = np.array([0, 0, 1, 1, 0, 1])
MEANS = np.array([[1 / 2, 2 / 3, 3 / 4, 3 / 4, 3 / 4, 4 / 5], [1 / 2, 1 / 2, 1 / 2, 1 / 3, 1 / 2, 1 / 2]])
TABLE = pd.DataFrame({"x": COINS, "side": np.array(["right", "left"])[ARMS], "key": ARMS + 1, "code": ARMS})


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
