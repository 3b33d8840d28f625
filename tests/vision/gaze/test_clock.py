"""Gaze on another clock than its clip's is refused, and `clip_onset` gives the right scores."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.vision.GazeWarning")


@pytest.fixture
def watching(as_maps):
    """Two 10 s clips of a jumping target, which three observers follow from `first` to `last` seconds."""

    def study(first=0.0, last=10.0, seed=0):
        rng = np.random.default_rng(seed)
        maps, rows = {}, []
        for clip in "ab":
            targets = rng.integers(2, 28, (25, 2)).repeat(4, axis=0)
            values = rng.random((100, 30, 40))
            values[np.arange(100), *targets.T] = 30
            maps[clip] = as_maps(values)
            for observer in "pqr":
                times = first + np.r_[0, rng.uniform(0.2, 0.45, 100).cumsum()]
                for time in times[times < last]:
                    cell = targets[int(10 * (time - 0.03))] if 0.03 <= time < 10 else rng.integers(2, 28, 2)
                    rows.append((clip, observer, time, *(16 * cell[::-1] + 8)))
        return maps, pd.DataFrame(rows, columns=["clip", "observer", "time", "x", "y"])

    return study


def nss(maps, gaze, **options):
    return sp.vision.score_gaze(maps, gaze, resamples=0, panel=1, **options).nss.item()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("first", "last", "offset"),
    [
        *((0, 10, offset) for offset in (0.7, 2, 4.5, 7, 300, -0.7, -3)),
        (-1.5, 10, 1.5),  # The recording began before the clip, at 0 on its own clock.
        (-3, 12, 3),
        (2, 10, -2),  # It began after the clip.
        (0, 7, 2),
    ],
)
def test_an_offset_is_refused_until_it_is_stated(watching, first, last, offset, seed):
    maps, gaze = watching(first, last, seed)
    moved = gaze.assign(time=gaze.time + offset)
    with pytest.raises(sp.InputError, match="clip_onset"):
        nss(maps, moved, time_unit="s")
    assert nss(maps, moved, clip_onset=offset) > 30


@pytest.mark.parametrize("offset", [1.5, -1.5, 50])
def test_one_viewing_on_its_own_clock(watching, offset):
    maps, gaze = watching()
    onset = offset * ((gaze["clip"] == "b") & (gaze.observer == "q"))
    moved = gaze.assign(time=1000 * (gaze.time + onset), began=1000 * onset)
    with pytest.raises(sp.InputError, match="observer 'q': gaze on 'b'"):
        nss(maps, moved, time_unit="ms")
    assert_allclose(nss(maps, moved, time_unit="ms", clip_onset="began"), nss(maps, gaze))


def test_an_onset_for_each_clip_is_in_the_unit_of_time(watching):
    maps, gaze = watching()
    onsets = {"a": 5000, "b": 17000}
    moved = gaze.assign(time_ms=1000 * gaze.time + gaze["clip"].map(onsets)).drop(columns="time")
    assert_allclose(nss(maps, moved, clip_onset=onsets), nss(maps, gaze))
    with pytest.raises(sp.InputError, match="`clip_onset` must be a number"):
        nss(maps, gaze, clip_onset=[1, 2])


@pytest.mark.parametrize("offset", [0.15, -0.15])
def test_a_small_offset_shows_in_raw_samples(watching, offset):
    maps = watching()[0]["a"]
    samples = pd.DataFrame({"time": np.arange(0, 10, 0.004) + offset, "x": 400, "y": 400})
    with pytest.raises(sp.InputError, match=r"begins (after|before) the clip does"):
        nss(maps, samples, pixels_per_degree=30)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("first", "last"), [(0.4, 10), (0, 10.4), (0, 13), (-1, 10), (-2, 12), (3, 10), (0, 6)]
)
def test_gaze_on_the_right_clock_may_begin_and_end_anywhere(watching, first, last, seed):
    assert nss(*watching(first, last, seed)) > 30
