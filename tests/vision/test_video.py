"""Files are seen as a player shows them, and faulty ones are refused by name."""

import sys
import threading
import warnings
import wave
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest

import surprise_ppl as sp
from tests.vision.films import Seen, brightening, encoded, noise, seen, write_film


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.avi", "libx264"),
        ("a.mkv", "ffv1"),
        ("a.ts", "libx264"),
        ("a.h264", "libx264"),
        ("ü: 1%d.mov", "libx264"),
    ],
)
def test_frames_come_in_order_with_their_times(tmp_path, name, codec):
    maps = seen(write_film(tmp_path / name, brightening(40), rate=25, codec=codec))
    np.testing.assert_allclose(maps.mean(("y", "x")), 4 * np.arange(40), atol=2.5)
    np.testing.assert_allclose(maps.time, np.arange(40) / 25, atol=1e-9)
    assert [maps.attrs[key] for key in ("width", "height", "duration", "frame_rate")] == [64, 48, 1.6, 25]
    assert maps.dims == ("frame", "y", "x")
    np.testing.assert_allclose(maps.x, np.linspace(0.8, 63.2, 40))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_frame_rate(tmp_path, name):
    times = np.cumsum([0, *np.random.default_rng(0).choice([8, 33, 50, 2000], 39)]).tolist()
    maps = seen(write_film(tmp_path / name, brightening(40), times=times))
    np.testing.assert_allclose(maps.time, np.array(times) / 1000, atol=1e-9)


def test_joined_recordings_run_on(tmp_path):
    half = write_film(tmp_path / "half.ts", brightening(40), rate=25).read_bytes()
    (tmp_path / "both.ts").write_bytes(half * 2)
    np.testing.assert_allclose(seen(tmp_path / "both.ts").time, np.arange(80) / 25, atol=1e-9)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_rotation_and_mirroring(tmp_path, quarters, mirrored):
    frames = np.zeros((2, 48, 64, 3), np.uint8)
    frames[:, :16, :16] = 255
    turn = lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored)  # noqa: E731
    maps = seen(write_film(tmp_path / "a.mp4", frames, prepare=turn))
    shown = np.rot90(frames[0, ..., 0], quarters)[:, :: -1 if mirrored else 1]
    assert (maps.attrs["height"], maps.attrs["width"]) == shown.shape
    centre = [((maps[0] * maps[dim]).sum() / maps[0].sum()).item() for dim in ("y", "x")]
    np.testing.assert_allclose(centre, np.argwhere(shown).mean(axis=0) + 0.5, atol=0.5)


def test_pixels_that_are_not_square(tmp_path):
    widen = lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(4, 3))  # noqa: E731
    maps = seen(write_film(tmp_path / "a.mp4", noise(2, 72, 96), prepare=widen))
    assert (maps.attrs["width"], maps.attrs["height"], maps.shape) == (128, 72, (2, 26, 46))


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "ffv1")])
def test_colour_range(tmp_path, name, codec, full_range):
    frames = np.broadcast_to(
        np.uint8([[20, 20, 20], [230, 230, 230], [200, 60, 30]])[:, None, None], (3, 48, 64, 3)
    )
    maps = seen(write_film(tmp_path / name, frames, codec=codec, full_range=full_range), channels=True)
    np.testing.assert_allclose(maps.mean(("y", "x")).T, frames[:, 0, 0], atol=3)


def plain_colour(path, size, values, pixels, matrix, full_range):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 30)
        encoder, frame = stream.codec_context, av.VideoFrame(*size, pixels)
        encoder.width, encoder.height, encoder.pix_fmt = *size, pixels
        encoder.colorspace = frame.colorspace = matrix
        encoder.color_range = frame.color_range = 0 if full_range is None else 1 + full_range
        for plane, value in zip(frame.planes, values, strict=False):
            sample = np.array(4 * value, "<u2") if "10" in pixels else np.uint8(value)
            plane.update(sample.tobytes() * (plane.buffer_size // sample.itemsize))
        container.mux(stream.encode(frame) + stream.encode(None))
    return seen(path, channels=True).mean(("y", "x"))[:, 0]


BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@pytest.mark.parametrize(
    ("size", "tag", "weights"),
    [
        ((64, 48), 1, BT709),
        ((64, 48), 9, BT2020),
        ((1280, 720), 6, BT601),
        ((720, 576), 2, BT601),
        ((1280, 720), 2, BT709),
        ((1280, 536), 2, BT709),
        ((720, 1280), 2, BT709),
    ],
)
def test_colour_matrix_and_range(tmp_path, size, tag, weights):
    red, blue = weights
    for pixels, full_range in [("yuv420p", None), ("yuv420p", True), ("yuv422p10le", False)]:
        y, cb, cr = (100, -28, 72) if full_range else 255 * np.array([84 / 219, -28 / 224, 72 / 224])
        r, b = y + 2 * (1 - red) * cr, y + 2 * (1 - blue) * cb
        exact = r, (y - red * r - blue * b) / (1 - red - blue), b
        got = plain_colour(tmp_path / "a.mkv", size, (100, 100, 200), pixels, tag, full_range)
        np.testing.assert_allclose(got, exact, atol=3)


@pytest.mark.parametrize(("full_range", "exact"), [(None, 235), (True, 235), (False, 255)])
def test_the_range_of_grey_video(tmp_path, full_range, exact):
    np.testing.assert_allclose(
        plain_colour(tmp_path / "a.mkv", (64, 48), [235], "gray", 2, full_range), exact
    )


def test_a_matrix_that_cannot_be_converted(tmp_path):
    with pytest.raises(sp.InputError, match="uses colour matrix 8"):
        plain_colour(tmp_path / "a.mkv", (64, 48), (100, 100, 200), "yuv420p", 8, False)


@pytest.mark.parametrize(
    ("name", "codec", "sound"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.mov", "libx264", "pcm_s16le"),
        ("a.mkv", "libx264", "aac"),
        ("a.webm", "libvpx", "libopus"),
        ("a.ts", "libx264", "aac"),
        ("a.flv", "libx264", "aac"),
        ("a.mpg", "mpeg2video", "mp2"),
        ("a.ogv", "libvpx", "libopus"),
    ],
)
def test_time_counts_from_the_start_of_playback(tmp_path, name, codec, sound):
    # These containers cannot mark the silence that an encoder puts first, so a player plays it.
    priming = {"a.ts": 1024, "a.flv": 1024, "a.mpg": 481}.get(name, 0) / 48000
    for delay, sound_delay, start in [
        (0, 0, priming),
        (15, 0, 0.6 + priming),
        (200, 50, 6 + priming),
        (0, 5, 0),
    ]:
        if name == "a.ogv" and sound_delay:
            continue  # FFmpeg cannot write late sound into Ogg.
        path = encoded(
            tmp_path / name, codec, brightening(10), delay=delay, sound=sound, sound_delay=sound_delay
        )
        maps = seen(path)
        atol = 0.025 if sound_delay else 1e-3
        np.testing.assert_allclose(maps.time, start + np.arange(10) / 25, atol=atol)
        np.testing.assert_allclose([maps.start, maps.duration], [start, start + 0.4], atol=atol)
    assert seen(encoded(tmp_path / name, codec, brightening(10), delay=15)).time[0] == 0


def test_an_avi_with_sound_starts_at_zero(tmp_path):
    maps = seen(encoded(tmp_path / "a.avi", "libx264", brightening(10), sound="pcm_s16le"))
    np.testing.assert_allclose(maps.time, np.arange(10) / 25, atol=1e-9)


def test_gaze_on_a_video_that_starts_late(tmp_path):
    rng = np.random.default_rng(0)
    pictures, places = np.zeros((100, 48, 64, 3), np.uint8), rng.integers(8, 40, (10, 2))
    for at, (x, y) in enumerate(places):
        pictures[10 * at : 10 * at + 10, y - 4 : y + 4, x - 4 : x + 4] = 255
    path = encoded(tmp_path / "a.mkv", "ffv1", pictures, delay=50, sound="pcm_s16le")
    gaze = pd.DataFrame({"time": 2.2 + 0.4 * np.arange(10), "x": places[:, 0], "y": places[:, 1]})

    def nss(clip, gaze, **options):
        with warnings.catch_warnings(action="ignore", category=sp.vision.GazeWarning):
            model = Seen() if clip is path else None
            return sp.vision.score_gaze(clip, gaze, model, min_amplitude=0, **options).nss.item()

    early = gaze.assign(time=gaze.time - 2)
    exact = np.sqrt(48 * 64 / 8**2 - 1)
    assert [nss(path, gaze), nss(seen(path), gaze), nss(path, early, clip_onset=-2)] == pytest.approx(
        [exact] * 3, rel=0.2
    )
    with pytest.raises(sp.InputError, match=r"first frame comes 2 s after its sound.*clip_onset"):
        nss(path, early)


def test_damage_in_the_middle(tmp_path):
    path = write_film(tmp_path / "a.mp4", noise(60))
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    path.write_bytes(data)
    with pytest.raises(sp.InputError, match=r"a\.mp4 is damaged near frame \d+"):
        seen(path, store=tmp_path / "maps.nc")
    assert [file.name for file in tmp_path.iterdir()] == ["a.mp4"]
    with pytest.warns(UserWarning, match="is damaged"):
        assert len(seen(path, strict=False)) > 50


def test_files_that_hold_no_video(tmp_path):
    with wave.open(str(tmp_path / "speech.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("some words\n" * 500)
    (tmp_path / "cut.mp4").write_bytes(write_film(tmp_path / "film.mp4", noise(20)).read_bytes()[:5000])
    write_film(tmp_path / "tiny.mp4", noise(2, 16, 16))
    for name, message in {
        "speech.wav": "speech.wav has no video: it holds only sound",
        "empty.mp4": "empty.mp4 cannot be read as a video",
        "notes.txt": "notes.txt (has no video|cannot be read)",
        "cut.mp4": "cut.mp4 cannot be read as a video.*truncated",
        "tiny.mp4": "too small to map: 16×16 pixels",
        "flim.mp4": "There is no file.*Did you mean 'film.mp4'",
        ".": "is a folder",
    }.items():
        with pytest.raises(sp.InputError, match=message):
            seen(tmp_path / name)


def test_without_the_extra(tmp_path, monkeypatch):
    path = write_film(tmp_path / "a.mp4", noise(2))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(sp.InputError, match=r"surprise-ppl\[vision\]"):
        seen(path)


def test_decoding_goes_on_while_a_model_works(tmp_path, monkeypatch):
    from surprise_ppl.vision.video import FileVideo

    decode, got_ahead = FileVideo.frames, threading.Event()

    def watched(*arguments):
        for index, frame in enumerate(decode(*arguments)):
            if index == 20:
                got_ahead.set()
            yield frame

    class Waiting(Seen):
        def start(self, layout):
            return lambda frames, times: np.full((len(frames), 3, 30, 40), got_ahead.wait(10))

    monkeypatch.setattr(FileVideo, "frames", watched)
    assert sp.vision.surprise_maps(write_film(tmp_path / "a.mp4", brightening(24)), Waiting()).all()
