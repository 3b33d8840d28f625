"""What a response model reads: the right moment of the trial, the right columns, and labels as labels."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.responses import Choice, Custom, Estimate, Linear
from tests.fitting.cases import delta_rule, reports, tracker
from tests.fitting.test_responses import COINS, HALF, HEADS, X, scored

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")
REPORTS = np.linspace(-3, 5, 6)
GAUSSIAN = {"noise": 2.0, "degrees": np.inf}
TONES = np.array(["low", "high", "mid", "mid", "low", "high"], object)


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


@pytest.mark.parametrize("ages", [[21.5, 34.25, 60.0, 21.5, 34.25, 60.0], [19, 20, 21, 22, 23, 24]])
def test_amounts_do_not_become_levels(settings, ages):
    data = reports(np.full((6, 1), 0.4)).assign(age=("subject", ages))
    options = {**settings, "effects": {"rate": "age"}, "method": "map", "draws": 20}
    with pytest.raises(sp.InputError, match=r"'age' holds amounts.*categories="):
        sp.fit(tracker, data, **options)


def channels(dim="channel"):
    """Two channels whose slopes on surprise are 3 and −3."""
    rng = np.random.default_rng(0)
    x = xr.DataArray(rng.random((3, 80)) < 0.2, dims=("subject", "trial"))
    shannon = -stats.bernoulli.logpmf(x, (x.values.cumsum(axis=1) - x.values + 1) / np.arange(2, 82))
    signal = shannon[..., None] * [3, -3] + rng.normal(0, 0.1, (3, 80, 2))
    return xr.Dataset({"x": x, "response": (("subject", "trial", dim), signal)}, {dim: ["Cz", "Pz"]})


@pytest.mark.parametrize(
    ("data", "by"),
    [
        (channels(), "subject"),
        (xr.broadcast(channels("sensor"))[0].transpose("sensor", ...), "subject"),
        (channels("latency").isel(subject=0), None),
    ],
)
def test_channels_are_not_pooled_as_runs(data, by):
    with pytest.raises(sp.InputError, match="along which the stimuli are the same"):
        sp.fit(sp.observers.bernoulli, data, rule=sp.rules.Bayes(), response=Linear(), by=by)


@pytest.mark.slow
def test_channels_may_have_their_own_slopes_and_runs_may_repeat_a_sequence():
    options = {"rule": sp.rules.Bayes(), "response": Linear(degrees=np.inf), "method": "map", "draws": 20}
    effects = {"slope_shannon": "channel", "intercept": "channel"}
    fit = sp.fit(sp.observers.bernoulli, channels(), **options, effects=effects)
    assert_allclose(fit["estimates"]["slope_shannon"], [[3, -3]] * 3, atol=0.05)
    repeated = channels("run").isel(run=[0, 0]).assign_coords(run=[1, 2])
    assert_allclose(
        sp.fit(sp.observers.bernoulli, repeated, **options)["estimates"]["slope_shannon"], 3, atol=0.05
    )


@pytest.mark.slow
def test_numbers_that_name_conditions_or_groups_are_levels(settings):
    data = reports(np.full((6, 3), 0.4)).assign(
        dose=("run", [0.5, 2.0, 8.0]),
        site=("subject", [1.0, 2, 3, 1, 2, 3]),
        grade=("subject", [10, 10, 20, 20, 40, 40], {"categories": [10, 20, 40]}),
    )
    fit = sp.fit(
        tracker, data, **settings, effects={"rate": ["dose", "site", "grade"]}, method="map", draws=20
    )
    contrasts = [fit["posterior"][f"{name}_contrast"].values.tolist() for name in ("dose", "site", "grade")]
    assert contrasts == [[2, 8], [2, 3], [20, 40]]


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
