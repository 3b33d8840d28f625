"""`surprise_maps` and `time_course`, whatever the model."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

import surprise_ppl as sp
from tests.vision.films import Seen, brightening, noise, write_film


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((640, 480), (40, 30)),
        ((1920, 1080), (46, 26)),
        ((1080, 1920), (26, 46)),
        ((33, 33), (35, 35)),
        ((2000, 40), (128, 16)),
    ],
)
def test_cells_are_nearly_square_and_cover_the_picture(size, grid):
    maps = sp.vision.surprise_maps(noise(1, *size[::-1]), Seen())
    assert (maps.sizes["x"], maps.sizes["y"]) == grid
    np.testing.assert_allclose([maps.x[0] + maps.x[-1], maps.y[0] + maps.y[-1]], size)


def test_several_models_give_what_each_gives_alone():
    both = sp.vision.surprise_maps(noise(20), {"mine": Seen(), "change": "frame_difference"})
    assert both.dims == ("model", "frame", "y", "x")
    np.testing.assert_array_equal(both.sel(model="mine"), sp.vision.surprise_maps(noise(20), Seen()))
    np.testing.assert_array_equal(
        both.sel(model="change"), sp.vision.surprise_maps(noise(20), "frame_difference")
    )


def test_blur_is_in_cells_and_keeps_a_flat_map_flat():
    frames = np.zeros((2, 30, 40, 3), np.uint8).repeat(2, 1).repeat(2, 2)
    frames[0, 30:32, 40:42], frames[1] = 255, 50
    sharp, soft = (sp.vision.surprise_maps(frames, Seen(), blur=blur, grid=(80, 60)) for blur in (0, 2))
    spreads = [maps[0].sum("y") @ (maps.x - 41) ** 2 / maps[0].sum() for maps in (sharp, soft)]
    assert (spreads[1] - spreads[0]).item() == pytest.approx(2**2, rel=0.01)
    np.testing.assert_allclose(soft[1], 50, rtol=1e-6)


def test_stored_maps_equal_those_in_memory(tmp_path):
    options = {"model": [Seen()], "channels": True, "grid": (16, 16), "frame_rate": 24}
    with sp.vision.surprise_maps(noise(300), store=tmp_path / "maps.nc", **options) as stored:
        xr.testing.assert_identical(stored, sp.vision.surprise_maps(noise(300), **options))
        assert stored.dims == ("model", "channel", "frame", "y", "x")
    assert [file.name for file in tmp_path.iterdir()] == ["maps.nc"]


def test_memory_does_not_grow_with_a_stored_film(tmp_path):
    def peak(count):
        frames = np.broadcast_to(noise(1, 64, 64), (count, 64, 64, 3))
        tracemalloc.start()
        sp.vision.time_course(
            sp.vision.surprise_maps(frames, Seen(), grid=(64, 64), store=tmp_path / f"{count}.nc")
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    short, long = peak(800), peak(2400)
    assert long - short < 0.03 * 1600 * 64 * 64 * 4


def test_a_video_is_never_overwritten(tmp_path):
    path = write_film(tmp_path / "a.mp4", noise(2))
    with pytest.raises(sp.InputError, match="would overwrite the video"):
        sp.vision.surprise_maps(path, Seen(), store=path)
    with pytest.raises(sp.InputError, match="would overwrite the video"):
        sp.vision.write_overlay(path, sp.vision.surprise_maps(path, Seen()), path)


def test_time_course_weights_frames_by_their_time_on_screen():
    maps = sp.vision.surprise_maps(brightening(4), Seen(), times=[0, 0.5, 2.25, 3])
    np.testing.assert_allclose(sp.vision.time_course(maps), [0, 4, 8, 12])
    np.testing.assert_allclose(sp.vision.time_course(maps * maps.x, "max"), 63.2 * np.array([0, 4, 8, 12]))
    regressor = sp.vision.time_course(maps, interval=1.5)
    np.testing.assert_allclose(regressor.time, [0, 1.5, 3])
    np.testing.assert_allclose(regressor, [4 / 1.5, 6, 12])
    np.testing.assert_allclose(sp.vision.time_course(maps[1:3], interval=2), [4, 7.2])


@pytest.mark.parametrize(
    ("video", "options", "message"),
    [
        (noise(2), {"model": "ittibaldi"}, "Did you mean 'itti_baldi'"),
        (noise(2), {"model": sp.vision.IttiBaldi}, "or a MapModel object"),
        (noise(2), {"model": []}, "No model"),
        (noise(2), {"model": [Seen(), Seen()]}, "share a name"),
        (noise(2), {"model": "variance", "channels": True}, "has no channels"),
        (noise(2), {"blur": -1}, "blur must be"),
        (noise(2), {"grid": (4, 3)}, "each from 16 to 128"),
        (noise(2), {"frame_rate": 0}, "positive number"),
        (noise(2), {"times": [1, 1]}, "frame 1 has 1"),
        (noise(2), {"times": [1]}, "each of the 2 frames"),
        (noise(2), {"store": "no/such/maps.nc"}, "folder that exists"),
        ("a.mp4", {"frame_rate": 30}, "carries its own times"),
        (noise(2) / 255, {}, "not float64"),
        (noise(2)[..., 0], {}, "For grey frames"),
        (noise(0), {}, "is empty"),
        (noise(2, 8, 8), {}, "too small"),
        (None, {}, "not NoneType"),
    ],
)
def test_mistakes(video, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.vision.surprise_maps(video, **options)
