"""`job=video`, the overlay and the contact sheet."""

import numpy as np
import pandas as pd
import pytest

import surprise_ppl as sp
from tests.experiments.conftest import command  # noqa: F401
from tests.vision.films import Seen, noise, write_film

TIMES = [0, 40, 80, 500, 520, 1900]


def test_a_file(command, tmp_path):  # noqa: F811
    frames = np.full((6, 96, 72, 3), 90, np.uint8)
    frames[3:, 64:, :24] = 190
    write_film(tmp_path / "a.mkv", frames, times=TIMES, codec="ffv1")
    command(
        "job=video job.path=a.mkv job.model=frame_difference job.interval=1 hydra.run.dir=out", figures=True
    )
    table = pd.read_csv("out/time_course.tsv", sep="\t")
    np.testing.assert_allclose(table["time"], np.array(TIMES) / 1000)
    np.testing.assert_allclose(table["mean"], [0, 0, 0, 100 / 9, 0, 0], atol=0.2)
    np.testing.assert_allclose(
        pd.read_csv("out/intervals.tsv", sep="\t")["mean"], [0.02 * 100 / 9, 0], atol=0.01
    )
    assert sp.vision.load_maps("out/results.nc").shape == (6, 40, 30)
    assert (tmp_path / "out/contact_sheet.png").stat().st_size > 10_000

    overlay = sp.vision.surprise_maps("out/overlay.mp4", Seen(), channels=True)
    np.testing.assert_allclose(overlay.time, table["time"], atol=1e-4)
    hot = overlay.sel(channel="red") - overlay.sel(channel="blue") > 60
    assert hot[3, 29:, :8].all() and not hot[3, :24].any() and not hot[[2, 5]].any()


def test_options_reach_the_model_and_channels_the_table(command):  # noqa: F811
    write_film("a.mp4", noise(3))
    command("job=video job.path=a.mp4 job.channels=true job.options.forgetting=0.9 hydra.run.dir=out")
    expected = sp.vision.surprise_maps("a.mp4", sp.vision.IttiBaldi(forgetting=0.9), channels=True)
    table = pd.read_csv("out/time_course.tsv", sep="\t")
    np.testing.assert_allclose(table["motion"], expected.sel(channel="motion").mean(("y", "x")), rtol=1e-5)
    np.testing.assert_allclose(table["mean"], expected.mean(("channel", "y", "x")), rtol=1e-5)
    assert not np.allclose(table["mean"], sp.vision.time_course(sp.vision.surprise_maps("a.mp4")))


def test_the_demonstration_peaks_at_its_cut(command):  # noqa: F811
    assert "generated clip" in command("job=video hydra.run.dir=out").out
    assert pd.read_csv("out/time_course.tsv", sep="\t", index_col="time")["mean"][:5.9].idxmax() == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("job.path=none.mp4", "There is no file none.mp4"),
        ("job.model=salience", "Did you mean 'saliency'?"),
        ("job.options.forget=0.5", "Did you mean 'forgetting'?"),
        ("job.interval=0", "interval must be"),
    ],
)
def test_mistakes(command, tmp_path, line, message):  # noqa: F811
    assert message in command(f"job=video {line} hydra.run.dir=out", succeeds=False).err
    assert not list(tmp_path.glob("out/*"))


def test_maps_of_another_video_are_refused(tmp_path):
    maps = sp.vision.surprise_maps(noise(3), Seen())
    with pytest.raises(sp.InputError, match="The maps are 64×48 pixels"):
        sp.vision.contact_sheet(noise(3, 64, 64), maps)
    with pytest.raises(sp.InputError, match="has no frame 2"):
        sp.vision.write_overlay(noise(2), maps, tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())
