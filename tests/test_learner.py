"""Users' learners and measures, against loops in NumPy."""

import pickle
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import surprise_ppl as sp

PARAMS = {"prior_mean": 0.0, "prior_sd": 2.0, "noise": 1.0}


@dataclass(frozen=True)
class Values(sp.Learner):
    rate: sp.Parameter = sp.between(0, 1)
    decay: sp.Parameter = 0.0
    arms: int = 3

    def init(self, start=0.5):
        return jnp.full(self.arms, start)

    def predict(self, values, arm):
        values = values * (1 - self.decay)
        return values, {"prediction": values[arm], "values": values}

    def update(self, values, x, arm):
        error = x - values[arm]
        return values.at[arm].add(self.rate * error), {"prediction_error": error, "shannon": error**2}


def by_loop(x, arm, rate, decay=0.0, start=0.5):
    values, rows = np.full(3, start), []
    for outcome, chosen in zip(x, arm, strict=True):
        values *= 1 - decay
        prediction = np.nan if np.isnan(chosen) else values[int(chosen)]
        rows.append((prediction, outcome - prediction))
        if not np.isnan(outcome):
            values[int(chosen)] += rate * (outcome - prediction)
    return np.transpose(rows)


def bandit(seed, trials=30):
    rng = np.random.default_rng(seed)
    x, arm = rng.random(trials), rng.integers(3, size=trials).astype(float)
    x[missed := rng.random(trials) < 0.2] = np.nan
    arm[missed & (rng.random(trials) < 0.5)] = np.nan
    return {"x": x, "arm": arm}


def test_sweeps_over_ragged_sequences():
    runs = {subject: bandit(subject, 20 + 5 * subject) for subject in range(3)}
    frame = pd.concat({subject: pd.DataFrame(run) for subject, run in runs.items()}, names=["subject", "row"])
    decay = xr.DataArray([0.0, 0.1, 0.2], coords={"subject": [0, 1, 2]})
    result = sp.observe(Values([0.2, 0.9], decay), frame, params={"start": 0.1}, units="bits")
    assert result["values"].dims == ("rate", "subject", "trial", "values_dim_0")
    for rate in (0.2, 0.9):
        for subject, run in runs.items():
            own = result.sel(rate=rate, subject=subject).isel(trial=slice(len(run["x"])))
            prediction, error = by_loop(**run, rate=rate, decay=0.1 * subject, start=0.1)
            assert_allclose(own["prediction"], prediction)
            assert_allclose(own["prediction_error"], error)
            assert_allclose(own["shannon"], error**2 / np.log(2))
    assert result["values"].sel(subject=0).isel(trial=slice(20, None)).isnull().all()


def test_a_long_sequence_and_its_summary():
    """It runs as segments side by side, if the learner forgets, and whole if it does not."""
    data = bandit(0, 20_000)
    for rate in (0.5, 1e-4):
        error = by_loop(**data, rate=rate)[1]
        assert_allclose(sp.observe(Values(rate), data, outputs="prediction_error")["prediction_error"], error)
    summary = sp.summarise(Values(1e-4), data)
    assert summary["trials"] == np.isfinite(error).sum()
    assert_allclose(summary["log_score"], -np.nanmean(error**2))


def test_gradients_pass_over_missing_trials():
    data = bandit(1)
    slope = jax.grad(lambda rate: jnp.nansum(sp.trajectory(Values(rate), data)["shannon"]))(0.3)
    above, below = (np.nansum(by_loop(**data, rate=0.3 + step)[1] ** 2) for step in (1e-5, -1e-5))
    assert_allclose(slope, (above - below) / 2e-5, rtol=1e-5)


def doubled(prediction_error):
    return 2 * prediction_error


def test_a_stream_is_saved_and_resumed(tmp_path):
    data, path = bandit(2, 12), tmp_path / "stream.json"
    stream, found = sp.Stream(Values(0.4), outputs=[doubled]), []
    for trial, (x, arm) in enumerate(zip(*data.values(), strict=True)):
        found.append(stream.update(x, arm=arm)["doubled"])
        if trial == 4:
            stream.save(path)
            stream = sp.Stream.load(path, Values(0.4), outputs=[doubled])
    assert_allclose(found, 2 * by_loop(**data, rate=0.4)[1])
    assert pickle.loads(pickle.dumps(sp.Stream(sp.observers.bernoulli))).trials == 0
    with pytest.raises(sp.InputError, match="another learner"):
        sp.Stream.load(path, Values(0.5), outputs=[doubled])


def test_predictions_after_the_outcome_and_params_that_replace_fields():
    data = bandit(3)
    prediction, error = by_loop(**data, rate=0.4, decay=0.1)
    result = sp.observe(Values(0.9, 0.1), data, params={"rate": 0.4}, outputs="prediction_after")
    assert_allclose(result["prediction_after"], 0.9 * (prediction + 0.4 * np.nan_to_num(error)))


def test_a_learner_stops_with_its_own_reason():
    class Positive(sp.Learner):
        def init(self):
            return 0.0

        def update(self, total, x):
            return total + x, {"total": total}, {"The total fell below 0": total + x < 0}

    with pytest.raises(sp.InputError, match=r"The total fell below 0\. Found x = -3 at trial 2"):
        sp.observe(Positive(), [2, np.nan, -3, -4])


def test_a_learners_result_and_a_measure_are_plotted_and_written_as_events(tmp_path):
    data = pd.DataFrame(bandit(4)).assign(onset=2.0 * np.arange(30), duration=1.0)
    result = sp.observe(Values([0.2, 0.7]), data, outputs=["prediction", "values", doubled])
    figure = sp.plot.plot_trials(result, path=tmp_path / "trials.png")
    assert [axes.get_ylabel() for axes in figure.axes] == ["x", "values", "doubled"]
    assert figure.axes[0].get_title("left").startswith("Values(rate swept")
    sp.write_events(result[["doubled"]].sel(rate=0.7), tmp_path / "events.tsv")
    written = pd.read_csv(tmp_path / "events.tsv", sep="\t")
    assert_allclose(written["doubled"], 2 * by_loop(data["x"], data["arm"], 0.7)[1])
    sidecar = (tmp_path / "events.json").read_text()
    assert '"rate": 0.7' in sidecar
    assert "doubled(prediction_error)" in sidecar


def test_a_state_may_start_as_integers_and_hold_anything():
    @dataclass(frozen=True)
    class Mean(sp.Learner):
        def init(self):
            return {"total": 0, "count": 0, "seen": False}

        def update(self, state, reward):
            new = {"total": state["total"] + reward, "count": state["count"] + 1, "seen": True}
            return new, {"mean": new["total"] / new["count"], "seen": state["seen"]}

    result = sp.observe(Mean(), [0.5, np.nan, 2.0])
    assert_allclose(result["mean"], [0.5, np.nan, 1.25])
    assert_allclose(result["seen"], [0, np.nan, 1])


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"x": [1, 1], "arm": [0, 3]}, {}, "outside its range, 0 to 2.*arm = 3.*trial 1"),
        ({"x": [1, 1], "arm": [0, -1]}, {}, "outside its range.*trial 1"),
        ({"x": [1, 1], "arm": [0, 0.5]}, {}, "must be whole.*trial 1"),
        ({"x": [1, 1], "arm": [np.nan, 0]}, {}, "Only the observation may be NaN.*trial 0"),
        ({"x": [np.inf, 1], "arm": [0, 0]}, {}, "broke down.*trial 1"),
        ({"x": [1, 1], "arm": [0, 1], "start": [0, 1]}, {}, "same on every trial"),
        ({"x": [1]}, {}, "The learner Values needs 'arm'"),
        ({"x": [1], "arm": [0]}, {"rule": sp.rules.SMiLe(0.1)}, "is a learner"),
        ({"x": [1], "arm": [0]}, {"outputs": "value"}, "Did you mean 'values'"),
    ],
)
def test_bad_input_names_its_cause_and_place(data, settings, message):
    with pytest.raises(sp.InputError, match=message):
        sp.observe(Values(0.3), data, **settings)


def test_a_learner_that_changes_the_shape_of_its_state_is_refused():
    class Growing(sp.Learner):
        def init(self):
            return jnp.zeros(2)

        def update(self, state, x):
            return jnp.append(state, x), {"size": state.size}

    with pytest.raises(sp.InputError, match="same structure and shapes"):
        sp.observe(Growing(), [1.0])


def test_measures_read_outputs_columns_and_each_other():
    def puzzlement(shannon, entropy_before):
        return shannon - entropy_before

    def per_second(puzzlement, duration, noise):
        return noise * puzzlement / duration

    @sp.measure("KL(belief || prior)", "information")
    def distance(beliefs):
        return beliefs.divergence("belief", "prior")

    frame = pd.DataFrame(
        {"x": [1.0, np.nan, 3.0, 2.0], "duration": [2, 2, 4, np.nan], "shannon": list("abcd")}
    )
    outputs = [puzzlement, per_second, distance]
    result = sp.observe(sp.observers.gaussian, frame, params=PARAMS, outputs=outputs, units="bits")
    precision = 1 / 4 + np.array([0, 1, 1, 2])
    mean, sd = np.array([0, 1, 1, 4]) / precision, precision**-0.5
    exact = (-stats.norm.logpdf(frame["x"], mean, np.hypot(sd, 1)) - stats.norm.entropy(0, sd)) / np.log(2)
    assert_allclose(result["puzzlement"], exact)
    assert_allclose(result["per_second"], exact / frame["duration"])
    divergence = np.log(2 / sd) + (sd**2 + mean**2) / 8 - 0.5
    assert_allclose(result["distance"], divergence / np.log(2) + 0 * frame["x"], atol=1e-12)
    assert result["distance"].attrs == {"units": "bits", "formula": "KL(belief || prior)"}


def test_a_measure_indexes_by_the_outcome_and_keeps_the_axes_of_what_it_reads():
    def chance(prediction, x):
        return prediction[x]

    def odds(p_mean):
        return p_mean / (1 - p_mean)

    result = sp.observe(
        sp.observers.categorical, ["a", "c", "b"], params={"classes": 3}, outputs=[chance, odds]
    )
    assert_allclose(result["chance"], [1 / 3, 1 / 4, 1 / 5])
    assert_allclose(result["odds"].sel({"class": "a"}), [1, 2 / 3, 1 / 2])


def unknown(shanon):
    return shanon


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([unknown], "Did you mean 'shannon'"),
        ([lambda shannon: shannon], "defined with `def`"),
        ([3], "must be a name"),
    ],
)
def test_a_mistaken_measure_is_refused(outputs, message):
    with pytest.raises(sp.InputError, match=message):
        sp.observe(sp.observers.gaussian, [1.0], params=PARAMS, outputs=outputs)
