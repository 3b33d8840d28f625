"""The model against an independent version, the authors' toolkit, and what the theory predicts."""

from itertools import islice

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.special import gammaln

import surprise_ppl as sp
from benchmarks import numpy_video
from surprise_ppl.vision.video import open_video

PATCH, PATCH_CELLS = np.s_[208:272, 288:352], np.s_[..., 13:17, 18:22]
ONSET = 12


def drifting(count, height=480, width=640, seed=0):
    """Coloured clouds that move down and to the left, with dark parts and fine grain."""
    rng = np.random.default_rng(seed)
    clouds = gaussian_filter(rng.normal(size=(height // 8, width // 8, 3)), (1.5, 1.5, 0), mode="wrap")
    picture = 100 + 400 * clouds.repeat(8, 0).repeat(8, 1) + rng.normal(0, 10, (height, width, 1))
    picture = picture.clip(0, 255).astype(np.uint8)
    return np.array([np.roll(picture, (2 * k, -5 * k), (0, 1)) for k in range(count)])


def grey(count):
    return np.full((count, 480, 640, 3), 100, np.uint8)


def remaining(course):
    """The share of the greatest rise since the onset that is left at the end."""
    rise = np.asarray(course - course[ONSET - 1])
    assert rise.max() > 0.02
    return rise[-4:].mean() / rise.max()


def shannon_bits(shape, rate, count):
    """Of the negative binomial."""
    ways = gammaln(shape + count) - gammaln(shape) - gammaln(count + 1)
    return (shape * np.log1p(1 / rate) + count * np.log1p(rate) - ways) / np.log(2)


@pytest.mark.parametrize(
    ("model", "measure", "count"), [("itti_baldi", numpy_video.wows, 18), ("outlier", shannon_bits, 3)]
)
def test_every_channel_matches_numpy(model, measure, count):
    frames = drifting(count)
    maps = sp.vision.surprise_maps(frames, model, channels=True).sel(channel=list(numpy_video.CHANNELS))
    expected = np.stack(list(numpy_video.channel_maps(frames, measure)), axis=1)
    # Rounding can carry a motion product across its threshold.
    np.testing.assert_allclose(maps, expected, atol=0.01)
    assert np.abs(maps - expected).mean() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("grid", [(46, 26), (26, 46), (16, 16), (35, 35), (128, 16), (17, 111)])
def test_other_grids_match_numpy(grid):
    frames = drifting(3, 16 * grid[1], 16 * grid[0])
    np.testing.assert_allclose(
        sp.vision.surprise_maps(frames, grid=grid), numpy_video.itti_baldi(frames), atol=2e-3
    )


def test_a_blank_screen_gives_the_surprise_of_a_constant_count():
    wows = 0.0418  # KL(Gamma(50/3, 10/3) ‖ Gamma(35/3, 7/3)), in bits
    np.testing.assert_allclose(sp.vision.surprise_maps(grey(3))[1:], (1.1 * wows) ** (1 / 3), rtol=1e-3)


def test_frame_rate_does_not_change_what_is_seen():
    frames = drifting(8)
    usual = sp.vision.surprise_maps(frames)
    doubled = sp.vision.surprise_maps(frames.repeat(2, axis=0), frame_rate=60)
    np.testing.assert_allclose(doubled[::2], usual, atol=1e-5)
    ticks = np.array([0, 1, 2, 4, 5, 12, 13, 15])
    held = sp.vision.surprise_maps(frames.repeat([*np.diff(ticks), 1], axis=0))
    np.testing.assert_allclose(sp.vision.surprise_maps(frames, times=ticks / 30), held[ticks], atol=1e-5)
    stepped = sp.vision.surprise_maps(frames, sp.vision.IttiBaldi(per_frame=True), frame_rate=240)
    np.testing.assert_allclose(stepped, usual, atol=1e-5)


def test_an_abrupt_onset_surprises_where_and_when_it_happens():
    frames = grey(24)
    frames[ONSET:, *PATCH] = 220
    maps = sp.vision.surprise_maps(frames).values
    frame, row, column = np.unravel_index(maps.argmax(), maps.shape)
    assert ONSET <= frame <= ONSET + 2 and 13 <= row <= 17 and 18 <= column <= 22
    assert maps[ONSET][PATCH_CELLS].mean() > 2 * maps[ONSET - 1].max()


@pytest.mark.parametrize("channel", ["colour", "orientation"])
def test_the_odd_one_out_pops_out(channel):
    picture, places = grey(1), [(y, x) for y in range(80, 440, 80) for x in range(80, 600, 80)]
    for y, x in places:
        odd = (y, x) == (160, 400)
        half_height, half_width = (4, 20) if odd and channel == "orientation" else (20, 4)
        colour = (220, 40, 40) if odd else (40, 220, 40)
        picture[0, y - half_height : y + half_height, x - half_width : x + half_width] = (
            colour if channel == "colour" else 255
        )
    last = sp.vision.surprise_maps(picture.repeat(16, axis=0), channels=True)[:, -1]
    for shown in (last.sel(channel=channel), last.mean("channel")):
        assert max(places, key=lambda place: shown.values[place[0] // 16, place[1] // 16]) == (160, 400)


def test_television_snow_fades_though_it_stays_an_outlier():
    frames = grey(44)
    frames[ONSET:] = np.random.default_rng(0).integers(256, size=(44 - ONSET, 480, 640, 1), dtype=np.uint8)
    course = sp.vision.time_course(sp.vision.surprise_maps(frames, ["itti_baldi", "outlier"]))
    assert remaining(course.sel(model="itti_baldi")) < 0.25
    assert remaining(course.sel(model="outlier")) > 0.8


def test_steady_flicker_fades():
    frames, y, x = grey(44), *np.ogrid[:480, :640]
    spots = (y % 64 < 24) & (x % 64 < 24)
    frames[ONSET::2, spots], frames[ONSET + 1 :: 2, spots] = 160, 40
    assert remaining(sp.vision.time_course(sp.vision.surprise_maps(frames))) < 0.4


def test_a_lone_flicker_fades_in_time_but_stays_a_surprise_in_space():
    frames = grey(44)
    frames[ONSET::2, *PATCH], frames[ONSET + 1 :: 2, *PATCH] = 160, 40
    models = {"temporal": sp.vision.IttiBaldi(spatial_weight=0), "both": "itti_baldi"}
    temporal, both = sp.vision.surprise_maps(frames, models).values[PATCH_CELLS].mean(axis=(2, 3))
    assert remaining(temporal) < 0.1
    assert remaining(both) > 0.9


def test_a_cut_spikes():
    course = sp.vision.time_course(
        sp.vision.surprise_maps(np.concatenate([drifting(24), drifting(16, seed=1)]))
    )
    before = course[16:24]
    assert course[16:].argmax("frame") + 16 in (24, 25)
    assert course[24] - before.mean() > 10 * before.std()
    assert course[-1] - before.mean() < 0.25 * (course[24] - before.mean())


@pytest.mark.parametrize(
    "clip", ["Keiba", *(pytest.param(c, marks=pytest.mark.slow) for c in ("Tennis", "Couple"))]
)
def test_agrees_with_the_toolkit(shared, clip):
    expected = np.load(shared / "reference/toolkit_maps.npz")[clip].astype(float)
    video = open_video(shared / f"data/hevc_gaze/{clip}.avi")
    frames = np.array(
        [frame.pictures[640, 480] for frame in islice(video.frames([(640, 480)]), len(expected))]
    )
    models = {"default": "itti_baldi", "toolkit's steps": sp.vision.IttiBaldi(per_frame=True)}
    timed, stepped = sp.vision.surprise_maps(frames, models, frame_rate=video.frame_rate).values
    for maps in (timed, stepped):
        correlations = [np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(maps, expected, strict=True)]
        assert np.mean(correlations) > 0.98
    np.testing.assert_allclose(stepped.mean(axis=(1, 2)), expected.mean(axis=(1, 2)), rtol=0.02)


@pytest.mark.slow
def test_predicts_gaze_as_well_as_the_toolkit(shared):
    folder = shared / "data/hevc_gaze"
    scores = sp.vision.score_gaze(folder / "*.avi", folder / "*.csv", "itti_baldi", resamples=0)
    assert scores["shuffled_auc"].item() == pytest.approx(0.586, abs=0.015)


@pytest.mark.parametrize("settings", [{"forgetting": 1}, {"forgetting": "0.7"}, {"spatial_weight": -1}])
def test_impossible_settings(settings):
    with pytest.raises(sp.InputError, match=f"{next(iter(settings))} must be"):
        sp.vision.IttiBaldi(**settings)
