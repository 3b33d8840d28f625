"""Parameter and model recovery, and learning rates."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special

import surprise_ppl as sp
from surprise_ppl.responses import Estimate, Linear
from tests.fitting.cases import GAUSSIAN, bandit, reports, tracker

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")


@pytest.mark.costly
def test_recovery_tells_models_apart_and_measures_on_the_unconstrained_scale(people, settings, tmp_path):
    rules = {
        "precise": settings["rule"],
        "vague": {**settings, "response": Estimate(noise=12.0, degrees=np.inf)},
    }
    data = people.drop_vars("response")
    found = sp.recover(tracker, data, rule=rules, response=settings["response"], method="map", draws=400)
    assert_allclose(found["confusion"], np.eye(2))
    own = found.sel(model="precise", parameter="rate")
    errors = special.logit(own["estimate"]) - special.logit(own["truth"])
    assert_allclose([own["bias"], own["rmse"]], [errors.mean(), np.sqrt((errors**2).mean())])
    assert (
        own["correlation"] > 0.95 and own["rmse"] < found["rmse"].sel(model="vague") and own["coverage"] > 0.5
    )
    sp.plot.plot_recovery(found, path=tmp_path / "recovery.png")


@pytest.mark.slow
def test_a_bandit_is_recovered_through_its_environment():
    def environment(response, best):
        chance = 0.2 + 0.6 * (response == best)
        return {"arm": response, "x": numpyro.sample("x", dist.Bernoulli(chance))}

    found = sp.recover(
        bandit,
        {"best": np.arange(1000) // 25 % 2},
        rule=sp.rules.Leaky(dist.Beta(4.0, 2.0)),
        response=sp.responses.Choice(lapse=0.02),
        truth={"inverse_temperature": dist.LogNormal(2.2, 0.3)},
        subjects=30,
        environment=environment,
        method="map",
    )
    assert (found["correlation"] > 0.85).all() and (found["coverage"] > 0.75).all()


@pytest.mark.slow
def test_slopes_of_levels_are_recovered_by_name():
    x = np.random.default_rng(0).choice(["high", "low", "mid"], 200).astype(object)
    found = sp.recover(
        sp.observers.transitions,
        {"x": x},
        rule=sp.rules.Bayes(),
        params={"classes": 3},
        response=Linear(
            ["x", "previous"],
            intercept=0.0,
            slopes=dict.fromkeys(["x", "previous"], dist.Normal(0, 9)),
            **GAUSSIAN,
        ),
        truth={"slope_x_low": dist.Normal(5.0, 5.0)},
        pooling={"slope_x_mid": "none"},
        subjects=8,
        method="map",
    )
    assert found["parameter"].values.tolist() == [
        f"slope_{c}_{v}" for c in ("x", "previous") for v in ("low", "mid")
    ]
    assert (found["rmse"] < 0.7).all()


@pytest.mark.parametrize("timing", ["before", "after"])
def test_a_delta_rule_has_one_learning_rate(timing):
    data = reports([[0.2, 0.2], [0.6, 0.6]], trials=200, noise=0)
    if timing == "after":
        data["response"] = data["response"].shift(trial=-1)
    data = (data % 360).assign(jump=("trial", np.arange(200) % 5 == 0))
    rates = sp.learning_rates({"delta": data}, timing=timing, change="jump", period=360)
    assert rates["since_change"].values.tolist() == [0, 1, 2, 3, 4]
    for name in ("by_error", "by_change"):
        assert_allclose(rates[name], 0.4)
        assert_allclose(rates[f"{name}_se"], 0.2)
