import av
import jax  # noqa: F401  # loaded by the command, it would keep the command's cache for all later tests
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp
from surprise_ppl.experiments.cli import main
from surprise_ppl.experiments.fingerprint import fingerprint
from surprise_ppl.experiments.study import Workplace


@pytest.fixture
def films(tmp_path, monkeypatch):
    """Three videos in which a square jumps twice a second, and two observers who follow it."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for clip in ("a", "b", "=c"):
        places = rng.integers([20, 20], [300, 220], (8, 2))
        with av.open(f"{clip}.avi", "w") as container:
            stream = container.add_stream("mpeg4", 10, width=320, height=240)
            for index, (x, y) in enumerate(places.repeat(5, axis=0)):
                picture = np.zeros((240, 320, 3), np.uint8)
                picture[y - 12 : y + 12, x - 12 : x + 12] = 130 + 120 * (index % 2)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
            container.mux(stream.encode())
        rows = [
            (who, at / 2 + lag, *place)
            for who, lag in (("p", 0.2), ("q", 0.3))
            for at, place in enumerate(places)
        ]
        pd.DataFrame(rows, columns=["observer", "time", "x", "y"]).to_csv(f"{clip}.csv", index=False)
    return tmp_path


def test_from_videos_and_then_from_their_saved_maps(films, capsys):
    common = ["job=gaze", "job.gaze=*.csv", "job.resamples=100", "job.blur=[0,1]"]
    models = "job.model=[central_blob,frame_difference]"
    assert main([*common, "job.clips=.", models, "job.store=maps", "hydra.run.dir=first"]) == 0
    assert "frame_difference leads central_blob" in capsys.readouterr().out
    summary = pd.read_csv(films / "first/summary.tsv", sep="\t", index_col="model")
    assert summary.shuffled_auc["frame_difference"] > 0.95
    assert abs(summary.shuffled_auc["central_blob"] - 0.5) < 0.05
    assert {file.name for file in films.glob("first/*.png")} == {"ranking.png", "agreement.png", "clips.png"}
    assert "\t'=c\t" in (films / "first/clips.tsv").read_text()

    assert main([*common, "job.clips=maps", "save.figures=false", "hydra.run.dir=second"]) == 0
    assert_allclose(sp.load("second").shuffled_auc, summary.shuffled_auc)

    assert main([*common, "job.clips=*.avi", models, "job.store=maps"]) == 1
    assert ".nc exists" in capsys.readouterr().err


def test_a_sweep_may_be_saved_beside_its_clips(films):
    sweep = ["-m", "job=gaze", "job.clips=.", "job.gaze=*.csv", "job.model=central_blob", "job.panel=2,3"]
    assert main([*sweep, "job.resamples=0", "job.blur=0", "save.figures=false", "hydra.sweep.dir=out"]) == 0
    assert len(list(films.glob("out/jobs/*/results.nc"))) == 2


@pytest.mark.parametrize("setting", ["~/maps", "~/maps/*/*.nc"])
def test_a_sweep_notices_changed_maps(tmp_path, monkeypatch, setting):
    monkeypatch.setenv("HOME", str(tmp_path))
    (file := tmp_path / "maps/model/a.nc").parent.mkdir(parents=True)
    workplace = Workplace({"job": {"_target_": "surprise_ppl.experiments.jobs.gaze.run", "clips": setting}})
    file.write_bytes(b"first")
    before = fingerprint(workplace)
    file.write_bytes(b"the second")
    assert fingerprint(workplace) != before


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda g: g.assign(x=g.x / 320, y=g.y / 240), "job.video_box=[0,0,1,1]"),
        (lambda g: g.rename(columns={"x": "across"}), "job.columns.x=..."),
    ],
)
def test_advice_is_in_the_commands_own_spelling(films, capsys, change, advice):
    change(pd.read_csv("a.csv")).to_csv("a.csv", index=False)
    assert main(["job=gaze", "job.clips=.", "job.gaze=*.csv"]) == 1
    assert advice in capsys.readouterr().err
