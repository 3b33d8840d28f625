"""Fitting and simulating users' learners, rules and measures, against likelihoods in NumPy."""

import warnings
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import surprise_ppl as sp
from surprise_ppl.responses import Choice, Custom, Estimate, Linear
from tests.fitting.cases import GAUSSIAN, NOISE, REPORTS, X, bandit, delta_rule, reports, scored, tracker

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")


@dataclass(frozen=True)
class Values(sp.Learner):
    rate: sp.Parameter = sp.between(0, 1)
    arms: int = 2

    def init(self):
        return jnp.full(self.arms, 0.5)

    def predict(self, values, arm=0):
        return values, {"prediction": values[arm], "values": values}

    def update(self, values, x, arm=0):
        error = x - values[arm]
        return values.at[arm].add(self.rate * error), {"prediction_error": error}


def values_before(x, arm, rate):
    values, rows = np.full(2, 0.5), []
    for outcome, chosen in zip(x, np.asarray(arm, int), strict=True):
        rows.append(values.copy())
        values[chosen] += rate * np.nan_to_num(outcome - values[chosen])
    return np.array(rows)


def chance_of_choices(x, arm, rate, sharpness=4.0):
    shares = special.softmax(sharpness * values_before(x, arm, rate), axis=1)
    return shares[np.arange(len(x)), np.asarray(arm, int)]


def environment(response, best):
    return {"arm": response, "x": numpyro.sample("x", dist.Bernoulli(0.2 + 0.6 * (response == best)))}


TASK = {"best": np.arange(150) // 25 % 2}
SOFTMAX = Choice(inverse_temperature=4.0, lapse=0.0)


@pytest.fixture(scope="module")
def played():
    rate = xr.DataArray(np.linspace(0.1, 0.8, 8), coords={"subject": range(8)})
    return sp.simulate(Values(rate), TASK, response=SOFTMAX, environment=environment, subjects=8)


def test_a_learner_plays_by_its_own_values(played):
    columns = played["x"].values, played["arm"].values, played["true_rate"].values
    chance = special.softmax(4 * np.array([*map(values_before, *columns, strict=True)]), axis=-1)[..., 1]
    for part in (chance < 0.3, chance > 0.7):
        assert abs((columns[1] - chance)[part].sum()) < 3 * np.sqrt((chance * (1 - chance))[part].sum())


def test_a_fit_finds_the_peak_and_goes_back_into_observe(played, tmp_path):
    learner = Values(dist.Beta(2.0, 2.0))
    sp.fit(learner, played, response=SOFTMAX, pooling="none", method="map", draws=20).to_netcdf(
        tmp_path / "f.nc"
    )
    result = sp.observe(learner, played, **sp.fitted(sp.load(tmp_path / "f.nc")))
    for subject in (0, 7):
        own = result.isel(subject=subject)
        x, arm = own["x"].values, own["arm"].values

        def cost(rate, x=x, arm=arm):  # On the logit scale, the prior's density is (rate·(1 − rate))².
            return -np.log(chance_of_choices(x, arm, rate)).sum() - 2 * np.log(rate * (1 - rate))

        best = optimize.minimize_scalar(cost, bounds=(0, 1), options={"xatol": 1e-8}).x
        assert_allclose(own["values"], values_before(x, arm, best), atol=1e-3)


def test_default_readouts():
    x, rate = np.array([1, 0, 1, 1, np.nan, 0]), 0.3
    before = values_before([*x, 0], np.zeros(7), rate)[:, 0]
    learner, guesses, said = Values(rate, arms=1), np.array([1, 1, 0, 1, 0, 0]), np.linspace(0.1, 0.9, 6)
    chance = special.expit(4 * (2 * before[:-1] - 1))
    expected = stats.bernoulli.logpmf(guesses, chance)
    assert_allclose(scored(learner, {"x": x, "response": guesses}, SOFTMAX), expected)
    data = {"x": x, "response": said}
    for response, centre in (
        (Estimate(**GAUSSIAN), before[:-1]),
        (Estimate("after", **GAUSSIAN), before[1:]),
        (Estimate("after", readout=lambda values: values[0], **GAUSSIAN), before[1:]),
        (Custom(lambda prediction: dist.Normal(prediction, 2.0)), before[:-1]),
        (
            Linear("prediction_error", intercept=0, slopes={"prediction_error": 1}, **GAUSSIAN),
            x - before[:-1],
        ),
    ):
        assert_allclose(scored(learner, data, response), stats.norm.logpdf(said, centre, 2))


@pytest.mark.parametrize(
    ("response", "columns", "message"),
    [
        (Choice(readout="prediction"), ["arm"], "depends on the response that it explains"),
        (Choice(readout="prediction_error"), ["arm"], "needs that outcome"),
        (Choice(readout="values_after"), ["arm"], "needs that outcome"),
        (Choice(readout="mode"), ["arm"], "gives no mode"),
        (Choice(), [], "'arm' is 0 on every trial"),
        (Linear(), [], "'shannon', which is neither an output"),
    ],
)
def test_a_readout_that_cannot_be_meant_is_refused(response, columns, message):
    data = {"x": [1, 0, 1, 1], **{name: [0, 1, 1, 0] for name in ("response", *columns)}}
    with pytest.raises(sp.InputError, match=message):
        scored(Values(0.3), data, response)


def weighted(prediction_error, weight):
    return weight * prediction_error


def shifted(prediction, rate):
    return prediction + rate


def gain(beliefs):
    return beliefs.divergence("posterior", "belief")


def test_measures_are_predictors_and_readouts():
    data, before = {"x": X, "weight": np.arange(6.0), "response": REPORTS}, delta_rule(X, 0.5)
    linear = Linear([weighted], intercept=1, slopes={"weighted": 0.1}, **GAUSSIAN)
    centre = 1 + 0.1 * data["weight"] * (X - before)
    assert_allclose(scored(tracker, data, linear), stats.norm.logpdf(REPORTS, centre, 2))
    found = scored(tracker, data, Estimate(readout=shifted, **GAUSSIAN))
    assert_allclose(found, stats.norm.logpdf(REPORTS, before + 0.5, 2))
    divergence = (np.log(2) - 0.5 + ((X - before) / 2 / NOISE) ** 2) / 2
    found = scored(tracker, data, Estimate("after", readout=gain, **GAUSSIAN))
    assert_allclose(found, stats.norm.logpdf(REPORTS, divergence, 2))
    with pytest.raises(sp.InputError, match="needs that outcome"):
        scored(tracker, data, Estimate(readout=gain))


@dataclass(frozen=True)
class Cued(sp.Rule):
    """The delta rule at a rate that each cue scales, and that falls with the trials seen."""

    rate: sp.Parameter = sp.between(0, 1)
    halving: tuple[float, ...] = (20.0,)

    def init(self):
        return 0

    def learn(self, trial, state, cue):
        rate = self.rate * cue / (1 + state / self.halving[0])
        return sp.Blend(belief=1 - rate, likelihood=rate, reference=rate), rate, state + 1


@pytest.mark.slow
def test_a_rule_with_a_state_and_a_column_is_fitted():
    data = reports([[0.5]]).assign(cue=("trial", np.tile([1.0, 0.5], 15)))
    x, rates, estimates = data["x"].values.ravel(), 0.6 * data["cue"].values / (1 + np.arange(30) / 20), [0.0]
    for outcome, rate in zip(x, rates, strict=True):
        estimates.append(estimates[-1] + rate * (outcome - estimates[-1]))
    data["response"][:] = estimates[:-1]
    response = Estimate(noise=0.01, degrees=np.inf)
    fit = sp.fit(tracker, data, rule=Cued(dist.Uniform(0, 1)), response=response, method="map", draws=20)
    assert fit.attrs["rule_address"] == f"{__name__}:Cued"
    for _ in ("by its address", "by its name alone, as the first release stored it"):
        rule = sp.fitted(fit)["rule"]
        assert (type(rule), rule.rate, rule.halving) == (Cued, pytest.approx(0.6, abs=1e-4), (20.0,))
        fit.attrs.pop("rule_address", None)


@pytest.mark.slow
def test_default_settings_and_a_comparison_with_a_bayesian_observer(played):
    fit = sp.fit(Values(rate=dist.Beta(2, 2)), played, response=Choice())
    assert np.corrcoef(fit["estimates"]["rate"], played["true_rate"])[0, 1] > 0.7
    comparison = sp.compare({"Bayes": sp.fit(bandit, played, response=Choice(), method="map"), "Values": fit})
    assert comparison["model"].values.tolist() == ["Values", "Bayes"]


@pytest.mark.slow
def test_a_learner_is_recovered_beside_a_rule():
    candidates = {"Bayes": sp.rules.Bayes(), "Values": Values(dist.Beta(8.0, 8.0))}
    choice = Choice(inverse_temperature=dist.LogNormal(2.0, 0.1), lapse=0.0)
    settings = {"environment": environment, "subjects": 6, "method": "map", "draws": 200, "pooling": "none"}
    with warnings.catch_warnings(action="ignore"):
        recovery = sp.recover(bandit, TASK, rule=candidates, response=choice, engine="conjugate", **settings)
    assert (np.diag(recovery["confusion"]) > 0.8).all()


def test_an_environment_makes_the_outcomes_of_a_model_that_takes_previous():
    def alternating(response, side):
        return {"x": side}

    options = {"params": {"classes": 2}, "environment": alternating, "subjects": 200}
    response = Choice(inverse_temperature=1e4, lapse=0.0)
    played = sp.simulate(sp.observers.transitions, {"side": np.arange(8) % 2}, response=response, **options)
    assert 0.35 < played["response"][:, 0].mean() < 0.65
    assert (played["response"] == played["x"])[:, 3:].all()
