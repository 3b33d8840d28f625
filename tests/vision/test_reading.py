"""Files are seen as a player shows them, and faulty ones are refused by name."""

import sys
import threading
import wave
from fractions import Fraction

import av
import numpy as np
import pytest

import surprise_ppl as sp
from tests.vision.films import Seen, brightening, noise, write_film


def seen(video, **options):
    return sp.vision.surprise_maps(video, Seen(), **options)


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


def test_colour_matrix(tmp_path):
    # Y, Cb and Cr of pure red under ITU-R BT.709.
    planes = np.repeat(np.uint8([63, 102, 240]), [64 * 48, 32 * 24, 32 * 24]).reshape(72, 64)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.colorspace = 64, 48, "yuv420p", 1
        container.mux(
            stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")) + stream.encode(None)
        )
    np.testing.assert_allclose(
        seen(tmp_path / "a.mkv", channels=True).mean(("y", "x"))[:, 0], [255, 0, 0], atol=3
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.mkv"])
def test_a_truncated_file_is_refused_unless_asked_for(tmp_path, name):
    path = write_film(tmp_path / name, noise(60), options={"movflags": "faststart"} if "mp4" in name else {})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(sp.InputError, match=rf"{name} is truncated: it breaks off at [01]\.\d+ s of 2\.0"):
        seen(path)
    with pytest.warns(UserWarning, match=r"is truncated.* \d+ frames were mapped"):
        assert 15 < len(seen(path, strict=False)) < 45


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
    from surprise_ppl.vision.video.files import FileVideo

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
