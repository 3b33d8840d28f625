import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp

ONSETS = np.array([0.65, 1.45, 2.25, 3.05])
STOPS = np.array([[100, 100], [400, 150], [200, 380], [520, 300], [300, 90]])


def recording(rate, seed=0):
    """Saccades of 40 ms between the stops, on top of a slow pursuit."""
    time = np.arange(0, 4, 1 / rate)
    done = np.clip((time[:, None] - ONSETS) / 0.04, 0, 1)
    path = STOPS[0] + (3 * done**2 - 2 * done**3) @ np.diff(STOPS, axis=0) + 2 * time[:, None]
    x, y = (path + np.random.default_rng(seed).normal(0, 0.3, path.shape)).T
    return pd.DataFrame({"time": time.round(3), "x": x, "y": y})


@pytest.mark.parametrize("rate", [60, 120, 300, 1000])
def test_known_saccades_at_any_rate(rate):
    found = sp.vision.detect_saccades(recording(rate), 30).query("amplitude > 30")
    assert_allclose(found.onset, ONSETS, atol=max(0.02, 3.5 / rate))
    assert_allclose(found[["x", "y"]], STOPS[1:] + 2 * ONSETS[:, None], atol=5)


def test_blinks_are_not_saccades_even_at_the_ends():
    samples = recording(500)
    for start in (0.004, 1.0, 3.85):
        samples.loc[samples.time.between(start, start + 0.14), ["x", "y"]] = np.nan
    closing = samples.time.between(0.96, 0.998)
    samples.loc[closing, "y"] += 100 * np.sin(np.linspace(0, np.pi, closing.sum())) ** 2
    assert_allclose(sp.vision.detect_saccades(samples, 30).query("amplitude > 30").onset, ONSETS, atol=0.02)


def test_zeros_are_lost_samples():
    samples = recording(500)
    samples.loc[samples.time.between(1.0, 1.1), ["x", "y"]] = 0
    assert_allclose(sp.vision.detect_saccades(samples, 30).query("amplitude > 30").onset, ONSETS, atol=0.02)


def test_samples_read_the_map_at_the_onset_and_the_place_at_the_end(as_maps):
    values = np.zeros((40, 30, 40))
    for onset, (x, y) in zip(ONSETS, STOPS[1:] // 16, strict=True):
        values[int(10 * onset), y - 1 : y + 2, x - 1 : x + 2] = 1
    gaze = {"a": recording(250), "b": recording(500, seed=1)}
    scores = sp.vision.score_gaze(
        dict.fromkeys(gaze, as_maps(values)), gaze, pixels_per_degree=30, resamples=0
    )
    assert scores.landings[0] == 8
    assert scores.above_average == 1


def test_too_few_samples_a_second():
    with pytest.raises(sp.InputError, match="25 samples a second"):
        sp.vision.detect_saccades(recording(25), 30)


def kappa(a, b):
    chance = a.mean() * b.mean() + (1 - a.mean()) * (1 - b.mean())
    return (np.mean(a == b) - chance) / (1 - chance)


def test_agreement_with_two_coders(shared):
    file = shared / "data/lund2013/triple_jump.csv"
    samples = pd.read_csv(file).dropna(subset="label_second_coder")
    detected = pd.Series(False, samples.index)
    for one in sp.vision.detect_saccades(file, 31.5).itertuples():
        half_a_sample = 0.001
        during = (samples.time_s + half_a_sample).between(one.onset, one.end)
        detected |= during & (samples.observer == one.observer)
    first, second = samples.label == "saccade", samples.label_second_coder == "saccade"
    assert_allclose(kappa(first, second), 0.83, atol=0.005)
    assert min(kappa(detected, first), kappa(detected, second)) > kappa(first, second) - 0.1
