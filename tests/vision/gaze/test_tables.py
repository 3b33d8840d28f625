"""Gaze as people keep it, and the mistakes that they make."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp
from surprise_ppl.data import write_netcdf
from surprise_ppl.vision.gaze.recordings import GazeWarning


def score(maps, gaze, **options):
    return sp.vision.score_gaze(maps, gaze, resamples=0, panel=1, **options)


SPELLINGS = {
    "milliseconds": (lambda g: g.assign(time=1000 * g.time), {"time_unit": "ms"}),
    "named in ms": (lambda g: g.assign(time=1000 * g.time).rename(columns={"time": "Onset_ms"}), {}),
    "fractions": (lambda g: g.assign(x=g.x / 640, y=g.y / 480), {"video_box": (0, 0, 1, 1)}),
    "degrees, y up": (
        lambda g: g.assign(x=g.x / 20 - 16, y=12 - g.y / 20),
        {"video_box": (-16, 12, 32, -24)},
    ),
    "own names": (
        lambda g: g.rename(columns={"x": "FIX X", "observer": "id"}),
        {"columns": {"x": "FIX X", "observer": "id"}},
    ),
    "any order": (lambda g: g.sample(frac=1, random_state=0), {}),
    "video files": (lambda g: g.assign(clip="C:\\films\\" + g["clip"] + ".mp4"), {}),
    "dict": (lambda g: {clip: own.drop(columns="clip") for clip, own in g.groupby("clip")}, {}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_the_same_gaze(study, name):
    maps, gaze = study
    change, options = SPELLINGS[name]
    assert_allclose(score(maps, change(gaze), **options).by_clip, score(maps, gaze).by_clip)


def test_a_file_for_each_observer(study, tmp_path):
    maps, gaze = study
    for (clip, observer), own in gaze.groupby(["clip", "observer"]):
        file = tmp_path / f"sub-{observer}_task-{clip}_fixations.csv"
        own[["time", "x", "y"]].to_csv(file, sep=";", decimal=",", index=False)
    read = score(maps, tmp_path / "*.csv", model="other_observers", columns={"clip": "task"})
    assert_allclose(read.by_clip, score(maps, gaze, model="other_observers").by_clip)


MISTAKES = {
    "time_unit='ms'": lambda g: g.assign(time=1000 * g.time),
    "must count from the first frame": lambda g: g.assign(time=g.time + 5000),
    r"video_box=\(0, 0, 1, 1\)": lambda g: g.assign(x=g.x / 640, y=g.y / 480),
    "may be in degrees": lambda g: g.assign(x=g.x / 20, y=g.y / 20),
    "outside the frame, whose origin": lambda g: g.assign(x=g.x - 320, y=g.y - 240),
    "For screen pixels": lambda g: g.assign(x=3 * g.x, y=3 * g.y),
    "no column for the gaze's y": lambda g: g.drop(columns="y"),
    "could each be the gaze's time": lambda g: g.assign(onset=g.time),
    "row 4, column 'x': 'lost' is not a number": lambda g: g.assign(
        x=g.x.astype(str).mask(g.index == 3, "lost")
    ),
    "row 4, column 'observer': the cell is empty": lambda g: g.assign(observer=g.observer.mask(g.index == 3)),
    "'S0' differs from 's0'": lambda g: g.assign(observer=g.observer.mask(g.index == 3, "S0")),
    "the time goes back": lambda g: g.drop(columns="observer"),
    "a second position": lambda g: pd.concat([g, g[:1].assign(x=5)]),
    "no gaze on 'd'": lambda g: g[g["clip"] != "d"],
    "No saccade is left": lambda g: g.assign(x=400, y=400),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_in_gaze(study, message):
    with pytest.raises(sp.InputError, match=message):
        score(study[0], MISTAKES[message](study[1]))


def test_pixels_of_a_smaller_picture_are_doubted(study):
    maps, gaze = study
    with pytest.warns(GazeWarning, match="only the top left"):
        score(maps, gaze.assign(x=gaze.x / 2, y=gaze.y / 2))


def test_every_row_is_accounted_for(study):
    maps, gaze = study
    gaze = gaze.assign(event="Fixation")
    extra = pd.DataFrame(
        [("a", "s0", 3.8, np.nan, 9), ("a", "s0", 3.9, -4, 9), ("a", "s0", 4.0, 9, 9), ("e", "s0", 1, 9, 9)],
        columns=gaze.columns[:5],
    )
    blink = gaze[:1].assign(time=0.01, event="blink")
    messy = pd.concat([gaze[:2], gaze, extra, blink]).sort_values("time")
    lost = "1 on a clip that has no maps; 1 missing a value; 2 repeated; 1 not a fixation; "
    lost += "1 outside the clip's time; 1 outside the frame"
    with pytest.warns(GazeWarning, match=lost):
        scores = score(maps, messy)
    assert scores.rows.sum() == len(messy)
    assert_allclose(scores.by_clip, score(maps, gaze).by_clip)


def test_one_clip_has_no_shuffled_auc(study):
    maps, gaze = study
    with pytest.warns(GazeWarning, match="With one clip"):
        scores = sp.vision.score_gaze(maps["b"], gaze[gaze["clip"] == "b"])
    assert scores.shuffled_auc.isnull() and scores.nss_low.isnull()
    assert_allclose(scores.nss, score(maps, gaze).by_clip.sel(score="nss", clip="b"))


def test_two_clips_have_a_shuffled_auc_but_no_interval(study):
    maps, gaze = study
    scores = sp.vision.score_gaze({clip: maps[clip] for clip in "ab"}, gaze[gaze["clip"].isin(["a", "b"])])
    assert scores.shuffled_auc.notnull() and scores.shuffled_auc_low.isnull() and scores.nss_high.isnull()


MISTAKES_IN_MAPS = {
    "lack the attributes": lambda m: m.drop_attrs(),
    "Select or average": lambda m: m.expand_dims(channel=2),
    "NaN or infinity in frame": lambda m: m.copy(data=np.full(m.shape, np.nan)),
    "their `duration` is 4 s": lambda m: m[:10],
    "do not cover the frame": lambda m: m.assign_coords(x=16 * np.arange(40) + 8)[..., :30],
}


@pytest.mark.parametrize("message", MISTAKES_IN_MAPS)
def test_mistakes_in_maps(study, message):
    maps, gaze = study
    with pytest.raises(sp.InputError, match=message):
        score(maps | {"b": MISTAKES_IN_MAPS[message](maps["b"])}, gaze)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "other_observer"}, "Did you mean 'other_observers'"),
        ({"time_units": "ms"}, "Did you mean 'time_unit'"),
        ({"blur": [1, -1]}, "blur must be"),
        ({"seed": -1}, "`seed` must be"),
        ({"video_box": (0, 0, 1)}, "four numbers"),
        ({"pixels_per_degree": {"a": 30}}, "no entry for clip 'b'"),
        ({"pixels_per_degree": 0.03}, "° wide"),
        ({"kind": "samples"}, "needs `pixels_per_degree`"),
    ],
)
def test_mistakes_in_options(study, options, message):
    with pytest.raises(sp.InputError, match=message):
        score(*study, **options)


def test_a_runs_folder_stands_for_its_maps_and_not_its_overlay(study, tmp_path):
    maps, gaze = study
    write_netcdf(maps["b"].to_dataset(name="maps"), tmp_path / "results.nc")
    (tmp_path / "overlay.mp4").touch()
    with pytest.warns(GazeWarning, match="With one clip"):
        scores = score(tmp_path, gaze[gaze["clip"] == "b"].drop(columns="clip"))
    assert_allclose(scores.nss, score(maps, gaze).by_clip.sel(score="nss", clip="b"))
