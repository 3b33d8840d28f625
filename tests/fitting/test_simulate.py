"""Simulation from a fit, and in a closed loop with an environment."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special

import surprise_ppl as sp
from surprise_ppl.responses import Choice, Estimate
from tests.fitting.cases import X, bandit, delta_rule, tracker


def test_simulating_from_a_fit_keeps_its_values_and_the_gaps(people, settings, sampled):
    simulated = sp.simulate(tracker, people, **settings, truth=sampled, subjects=7)
    assert_allclose(simulated["true_rate"], sampled["estimates"]["rate"][[0, 1, 2, 3, 4, 0, 1]])
    assert (simulated["response"][:5].isnull().values == people["response"].isnull().values).all()
    residuals = simulated["response"] - delta_rule(
        simulated["x"].values, simulated["true_rate"].values[:, None]
    )
    assert_allclose(residuals.std(), 3, rtol=0.1)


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
