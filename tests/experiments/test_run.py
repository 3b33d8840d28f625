"""Files under Windows's rules, with awkward names, and when a step fails."""

import errno
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import surprise_ppl as sp
from surprise_ppl.data import read_netcdf, write_netcdf
from surprise_ppl.data.netcdf import write_tree
from surprise_ppl.experiments import run, study, terminal
from surprise_ppl.experiments.jobs import observing
from surprise_ppl.experiments.run import Outcome

TASK = "rule=bayes dataset.trials=50"
NAMES = [
    "rt/ms",
    "rt|ms",
    "/",
    "a\\b",
    "two words",
    "a\xa0b",
    "a\u3000b",
    "50%",
    "%2F",
    ".",
    "..",
    "γ",
    "a\tb",
]


@pytest.fixture
def windows(monkeypatch):
    """Nothing that is open, or holds what is open, can be moved, replaced or deleted."""
    refused = []

    def guard(module, name, places):
        allowed = getattr(module, name)

        def guarded(*arguments, **options):
            paths = [Path(path).resolve() for path in arguments[:places]]
            for file in psutil.Process().open_files():
                if "dir_fd" not in options and any(map(Path(file.path).is_relative_to, paths)):
                    refused.append((name, file.path))
                    raise PermissionError(errno.EACCES, "The file is being used by another process")
            if name == "rename" and paths[1].exists():
                raise FileExistsError(errno.EEXIST, "The file exists")
            return allowed(*arguments, **options)

        monkeypatch.setattr(module, name, guarded)

    for arguments in ((os, "rename", 2), (os, "replace", 2), (os, "unlink", 1), (shutil, "rmtree", 1)):
        guard(*arguments)
    return refused


def assert_is_whole(result, seed=0):
    x = sp.tasks.gaussian_jumps(50, seed=seed).x.values
    assert_allclose(result.mean_mean, x.cumsum() / np.arange(2, 52))


@pytest.mark.parametrize("mode", ["hydra.run.dir=r seed=0", "hydra.sweep.dir=r seed=0,1 -m"])
@pytest.mark.parametrize("job", ["job.stream=true", "job=observe", "job=summarise"])
def test_no_open_file_is_moved_or_deleted(command, windows, monkeypatch, job, mode):
    monkeypatch.setattr(study, "PART_UPDATES", 50)
    command(f"{TASK} {job} {mode}")
    result = sp.load("r")["all"].sel(seed=0) if "-m" in mode else sp.load("r")
    assert not windows and not list(Path("r").rglob(".*"))
    if job == "job=summarise":
        assert result.trials == 50
    else:
        assert_is_whole(result)


@pytest.mark.parametrize(
    "mode", ["hydra.run.dir=r", pytest.param("hydra.sweep.dir=r -m", marks=pytest.mark.slow)]
)
def test_a_videos_maps_are_closed_before_they_are_moved(command, windows, monkeypatch, mode):
    pytest.importorskip("av")
    frames = np.random.default_rng(0).integers(256, size=(4, 48, 64, 3), dtype=np.uint8)
    monkeypatch.setattr("surprise_ppl.experiments.jobs.vision.demo_clip", lambda: frames)
    command(f"job=video job.model=frame_difference job.grid=[16,16] {mode}", figures="-m" in mode)
    assert not windows and sp.load(next(Path("r").rglob("results.nc"))).sizes["frame"] == 4


def test_a_file_that_cannot_replace_an_open_one_is_kept(tmp_path, windows):
    old, new = (xr.Dataset({"a": ("trial", [value])}) for value in (1.0, 2.0))
    write_netcdf(old, tmp_path / "r.nc")
    with read_netcdf(tmp_path / "r.nc", lazy=True), pytest.raises(sp.InputError, match="open in") as caught:
        write_netcdf(new, tmp_path / "r.nc")
    xr.testing.assert_identical(read_netcdf(tmp_path / "r.nc"), old)
    xr.testing.assert_identical(read_netcdf(str(caught.value).partition("kept as ")[2][:-1]), new)


def refuse(*_):
    raise PermissionError(errno.EACCES, "Access is denied")


@pytest.mark.parametrize(
    ("line", "owner", "step"),
    [
        ("job.stream=true", observing, "scores_of"),
        ("job.stream=true", run, "write_table"),
        ("job.stream=true", os, "rename"),
        ("job.stream=false", run, "versions_text"),
        ("job.stream=false", os, "replace"),
        ("job.stream=true -m", observing, "scores_of"),
        ("job.stream=true -m", run, "write_table"),
        ("job.stream=false -m", os, "rename"),
    ],
)
def test_finished_results_outlast_a_later_failure(command, windows, monkeypatch, line, owner, step):
    monkeypatch.setattr(owner, step, refuse)
    finished = command(f"{TASK} {line}", succeeds=False)
    assert "Access is denied" in finished.err and not windows
    assert_is_whole(sp.load(re.search(r"kept (?:in|as) (.*\w)", finished.out + finished.err)[1]))


def test_a_run_whose_folder_holds_one_of_its_names_is_saved_elsewhere(command):
    Path("summary.tsv").write_text("mine")
    error = command(f"{TASK} hydra.run.dir=.", succeeds=False).err
    assert Path("summary.tsv").read_text() == "mine"
    assert_is_whole(sp.load(error.split()[-2]))


def test_a_cp1252_console(command, monkeypatch):
    Path("t.csv").write_text("x\nγ\n高\né\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    line = "observer=categorical rule=bayes dataset=table dataset.path=t.csv"
    for ending in ("hydra.run.dir=α", "-m hydra.sweep.dir=β", "+dataset.where.x=高 --cfg job"):
        command(f"{line} {ending}")
    console.seek(0)
    assert all(text in out for out in [console.read()] for text in ("'é'", r"'\u9ad8'", r"in \u03b1"))
    assert pd.read_table("α/trials.tsv").x.tolist() == ["γ", "高", "é"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "parallel"])
def test_workers_print_to_a_cp1252_console_and_name_every_files_encoding(start, launcher):
    for name in "αβ":
        Path(f"{name}.csv").write_text("x\n1.5\n2.5\n")
    line = f"-m dataset=table dataset.path=α.csv,β.csv hydra/launcher={launcher}"
    strict = (
        "import warnings; warnings.filterwarnings('error', category=EncodingWarning, module='surprise_ppl')"
    )
    process = start(line, before=strict, PYTHONIOENCODING="cp1252", PYTHONWARNDEFAULTENCODING="1")
    out, err = process.communicate()
    assert process.returncode == 0 and r"done      dataset.path=\u03b2.csv" in out, err


def test_a_sweep_opens_whatever_its_columns_are_called(command):
    table = pd.DataFrame({"x": [1.5, 2.5], "sub/id": ["a/1", "b"]})
    table.assign(**{name: [number, 0.5] for number, name in enumerate(NAMES)}).to_csv("t.csv", index=False)
    line = "-m dataset=table dataset.path=t.csv dataset.groups=[sub/id] dataset.header=1 observer.noise=1"
    command(f"{line} job=observe,summarise hydra.sweep.dir=s")
    tree = sp.load("s")
    node = tree["job=observe"]
    assert node.shannon.dims == ("sub|id", "trial") and node["sub|id"].values.tolist() == ["a/1", "b"]
    for number, name in enumerate(NAMES):
        assert node.coords["rt|ms_" if name == "rt/ms" else name.replace("/", "|")].values[0] == number
    assert "rt/ms" in sp.load(node.attrs["folder"]).coords
    assert_allclose(tree["job=summarise"].shannon, node.shannon.mean("trial"))


def test_names_and_attributes_come_back_from_a_file(tmp_path):
    attrs = dict.fromkeys((*NAMES, "scale_factor", "_FillValue", "CLASS", "coordinates", "dtype"), 2)
    attrs |= {"units": "days since 2020-01-01", "nul": "a\0b", "path": "\udce9", "large": 2**70, "one": ["a"]}
    data = xr.Dataset({"x": ("trial", [1.0, 2.0], attrs)}, {name: ("trial", [3, 4]) for name in NAMES}, attrs)
    write_netcdf(data, tmp_path / "data.nc")
    xr.testing.assert_identical(read_netcdf(tmp_path / "data.nc"), data)

    settings = {"params": {"prior_mean": 0, "prior_sd": 1, "noise": 1}}
    with sp.observe(sp.observers.gaussian, data, store=tmp_path / "stored.nc", **settings) as stored:
        xr.testing.assert_identical(stored, sp.observe(sp.observers.gaussian, data, **settings))

    group = data.drop_vars(["rt/ms", "/"])
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), "posterior": group})
    write_tree(tree, tmp_path / "tree.nc")
    xr.testing.assert_identical(sp.load(tmp_path / "tree.nc"), tree)


@pytest.mark.parametrize(
    ("store", "label", "message"),
    [
        ("absent/r.nc", "a", "does not exist"),
        ("n" * 300, "a", "Cannot write .*n: File name too long"),
        ("r.nc", "a\0b", "Cannot write .*r.nc, since netCDF cannot hold"),
    ],
    ids=["folder", "name", "label"],
)
def test_a_store_that_cannot_be_written(tmp_path, store, label, message):
    data = xr.Dataset({"x": ("trial", [0, 1])}, {"note": ("trial", [label] * 2)})
    with pytest.raises(sp.InputError, match=message):
        sp.observe(sp.observers.bernoulli, data, store=tmp_path / store)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_store_that_runs_out_of_room_at_any_point(tmp_path):
    script = """
import resource, numpy as np, surprise_ppl as sp
for limit in (0, 500, 3000, 9000, 20_000, 60_000, 120_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        sp.observe(sp.observers.bernoulli, np.ones(3000), store="r.nc")
    except sp.InputError as error:
        print(error)
"""
    finished = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "") and not list(tmp_path.iterdir())
    assert finished.stdout.splitlines() == ["Cannot write r.nc: File too large."] * 7


def labelled_job(*_):
    table = pd.DataFrame({"subject": ["=1+1", "b", None], "@model": [-1.5, 2.0, None]})
    return Outcome(xr.Dataset(), table, table, [], tables={"subjects.tsv": table})


def test_no_table_of_a_job_holds_a_formula(command, tmp_path, monkeypatch):
    monkeypatch.setattr("surprise_ppl.experiments.run.call_target", labelled_job)
    command("experiment=gaussian hydra.run.dir=run")
    for name in ("summary.tsv", "subjects.tsv"):
        lines = (tmp_path / "run" / name).read_text().splitlines()
        assert lines == ["subject\t'@model", "'=1+1\t-1.5", "b\t2.0", "n/a\tn/a"]


def test_a_progress_bar_may_have_braces_in_its_title(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with terminal.working("SMiLe{fast}") as progress:
        progress(1, 2)
    assert "SMiLe{fast}" in capsys.readouterr().out
