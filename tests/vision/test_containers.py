"""A file that was cut short is refused, and a whole one is not."""

import numpy as np
import pytest

import surprise_ppl as sp
from tests.vision.films import encoded, noise, seen, write_film


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.mkv"])
def test_a_truncated_file_is_refused_unless_asked_for(tmp_path, name):
    path = write_film(tmp_path / name, noise(60), options={"movflags": "faststart"} if "mp4" in name else {})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(sp.InputError, match=rf"{name} is truncated: it breaks off at [01]\.\d+ s of 2\.0"):
        seen(path)
    with pytest.warns(UserWarning, match=r"is truncated.* \d+ frames were mapped"):
        assert 15 < len(seen(path, strict=False)) < 45


CONTAINERS = [
    ("gif", "gif", "rgb8", None),
    ("y4m", "wrapped_avframe", "yuv420p", None),
    ("apng", "apng", "rgb24", None),
    ("mjpeg", "mjpeg", "yuvj420p", None),
    ("mp4", "libx264", "yuv420p", {"movflags": "frag_every_frame+empty_moov"}),
    ("webm", "libvpx", "yuv420p", {"live": "1"}),
    *((kind, "libx264", "yuv420p", None) for kind in ("mkv", "avi", "ts", "m2ts", "flv", "nut")),
    *((kind, "mpeg2video", "yuv420p", None) for kind in ("mpg", "vob", "mxf")),
    *((kind, "libvpx", "yuv420p", None) for kind in ("ivf", "ogv")),
    ("wmv", "wmv2", "yuv420p", None),
    ("swf", "flv", "yuv420p", None),
]


@pytest.mark.parametrize(("kind", "codec", "pixels", "options"), CONTAINERS)
def test_a_cut_is_found_wherever_it_falls(tmp_path, kind, codec, pixels, options):
    path = encoded(tmp_path / f"a.{kind}", codec, noise(12), pixels=pixels, options=options)
    whole = path.read_bytes()
    assert len(seen(path)) == 12
    for share in np.random.default_rng(0).uniform(0.3, 0.97, 8):
        path.write_bytes(whole[: int(share * len(whole)) | 1])  # An odd length is no boundary of a packet.
        with pytest.raises(sp.InputError, match="truncated"):
            seen(path)


@pytest.mark.parametrize("extra", [bytes(5), bytes(600), b"\x7f\xff\xff\xffa camera's own trailer"])
def test_bytes_after_a_whole_file_are_no_cut(tmp_path, extra):
    for kind, codec, pixels in [
        ("gif", "gif", "rgb8"),
        *((k, "mpeg4", "yuv420p") for k in ("mp4", "mkv", "avi")),
    ]:
        path = encoded(tmp_path / f"a.{kind}", codec, noise(4), pixels=pixels)
        path.write_bytes(path.read_bytes() + extra)
        assert len(seen(path)) == 4
