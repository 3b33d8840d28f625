"""`Stream` gives what `observe` gives, one trial at a time."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp
from surprise_ppl.observers import bernoulli, gaussian, transitions
from surprise_ppl.rules import Leaky, SMiLe

TONES = ["low", "high", "high", None, "low", "low", "mid", "low"]
SETTINGS = {"rule": SMiLe([0.2, np.inf]), "params": {"concentration": sp.fixed([1, 2, 3])}, "units": "bits"}
CATEGORIES = {"x": ["high", "low", "mid"]}


def assert_same(rows, result):
    for name in result.data_vars:
        assert_allclose(
            [row[name] for row in rows], result[name].transpose("trial", ...), rtol=1e-12, atol=1e-15
        )


def test_it_matches_observe_with_arguments_that_change():
    data, params = {"x": [1.0, np.nan, 4.0], "noise": [1.0, 2.0, 3.0]}, {"prior_mean": 0, "prior_sd": 5}
    stream = sp.Stream(gaussian, Leaky(0.8), params=params)
    rows = [stream.update(x=x, noise=noise) for x, noise in zip(*data.values(), strict=True)]
    assert isinstance(rows[0]["shannon"], float)
    assert_same(rows, sp.observe(gaussian, data, rule=Leaky(0.8), params=params))


@pytest.mark.parametrize("pause", [0, 2, 4])
@pytest.mark.parametrize("way", ["file", "pickle"])
def test_it_resumes_where_it_was_saved(tmp_path, pause, way):
    stream = sp.Stream(transitions, categories=CATEGORIES, **SETTINGS)
    rows = [stream.update(tone) for tone in TONES[:pause]]
    if way == "file":
        stream.save(tmp_path / "stream.json")
        stream = sp.Stream.load(tmp_path / "stream.json", transitions)
    else:
        stream = pickle.loads(pickle.dumps(stream))
    rows += [stream.update(tone) for tone in TONES[pause:]]
    assert stream.trials == len(TONES)
    assert_same(rows, sp.observe(transitions, TONES, **SETTINGS))


def test_resuming_needs_the_same_model_and_a_whole_file(tmp_path):
    stream, path = sp.Stream(bernoulli), tmp_path / "stream.json"
    stream.update(1)
    stream.save(path)
    with pytest.raises(ValueError, match="another model or prior"):
        sp.Stream.load(path, lambda x=None: bernoulli(x, concentration1=5.0))
    path.write_text(path.read_text()[:40])
    with pytest.raises(ValueError, match=r"stream\.json can't be read"):
        sp.Stream.load(path, bernoulli)


def test_a_refused_trial_leaves_the_belief_alone():
    stream = sp.Stream(bernoulli)
    stream.update(1)
    for values, message in (
        ({"x": 2}, "x = 2 at trial 1"),
        ({"x": "a"}, "categories"),
        ({}, "must give 'x'"),
    ):
        with pytest.raises(ValueError, match=message):
            stream.update(**values)
    assert_allclose(stream.update(1)["p_mean"], 3 / 4)


def test_nothing_compiles_after_warming_up(compilations):
    stream = sp.Stream(bernoulli, SMiLe(0.3), outputs=["entropy", "prediction"])
    stream.warm_up(1)
    compilations.clear()
    rows = [stream.update(x) for x in (0, 1.0, None, True)]
    assert not compilations
    assert rows[0]["prediction"] == 0.5
