import csv

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from surprise_ppl.data import from_frame, read_netcdf, read_trials, to_frame, write_netcdf, write_table
from surprise_ppl.errors import InputError


@pytest.fixture
def result():
    frame = pd.DataFrame(
        {"subject": ["01", "01", "02"], "n": [5, -6, 7], "hit": [True, False, True], "tone": ["a", None, "a"]}
    )
    trials = from_frame(frame, ["subject"]).assign_coords({"m": [0.1, 0.3], "class": ["a", "b"]})
    return trials.assign(
        prediction=(("m", "subject", "trial", "class"), np.arange(16).reshape(2, 2, 2, 2) / 2),
        age=("subject", [30, 40]),
    )


def test_one_row_for_each_real_trial(result, tmp_path):
    write_table(result, tmp_path / "t.tsv")
    assert [line.split("\t") for line in (tmp_path / "t.tsv").read_text().splitlines()] == [
        line.split()
        for line in [
            "m subject trial n hit tone prediction[a] prediction[b] age",
            "0.1 01 0 5 True a 0 0.5 30",
            "0.1 01 1 -6 False n/a 1 1.5 30",
            "0.1 02 0 7 True a 2 2.5 40",
            "0.3 01 0 5 True a 4 4.5 30",
            "0.3 01 1 -6 False n/a 5 5.5 30",
            "0.3 02 0 7 True a 6 6.5 40",
        ]
    ]
    assert to_frame(result).n.dtype == np.int64


def test_selections_matrices_and_arithmetic(result):
    result["p"] = (("trial", "row", "class"), np.arange(8).reshape(2, 2, 2))
    result["n"] = (result.n / 2).assign_attrs(result.n.attrs)
    frame = to_frame(result.sel(m=0.3, subject="01"))
    assert frame["p[1,a]"].tolist() == [2, 6]
    assert frame.m.tolist() == [0.3, 0.3]
    assert frame.n.tolist() == [2.5, -3]


def test_floats_read_back_exactly(tmp_path):
    random = np.random.default_rng(0)
    values = np.append(random.normal(size=500) * 10.0 ** random.integers(-300, 300, 500), [-np.inf, np.nan])
    write_table(xr.Dataset({"x": ("trial", values)}), tmp_path / "t.tsv")
    assert_array_equal(read_trials(tmp_path / "t.tsv").x, values)


def test_formulas_stay_text_and_apostrophes_are_read_as_they_are(tmp_path):
    labels = ["=1+1", "+a", "-b", "@c", "'=quoted", "'tis", 'a "b"\tc', "two\nlines", "ü"]
    write_table(from_frame(pd.DataFrame({"=name": labels})), tmp_path / "t.tsv")
    with (tmp_path / "t.tsv").open(encoding="utf-8", newline="") as file:
        cells = [row[1] for row in csv.reader(file, delimiter="\t")]
    assert cells == ["'=name", "'=1+1", "'+a", "'-b", "'@c", "''=quoted", *labels[5:]]
    assert read_trials(tmp_path / "t.tsv")["'=name"].values.tolist() == cells[1:]


def test_netcdf_round_trip(result, tmp_path):
    dates = np.array(["2020-01-02T03:04:05.678", "NaT"], "datetime64[ms]")
    for name in ["rt/ms", "two words", "", " ", "%2F", ".", "γ"]:
        result[name] = ("trial", [1.5, 2])
    result = result.assign(
        day=("trial", dates), wait=("trial", dates - dates[0]), flag=("trial", [True, False])
    )
    result = result.assign_coords({"a/b c": ("trial", [3, 4])}).rename(subject="subject id")
    result.attrs = {"rule": "SMiLe", "none": None, "sources": {"x": "data"}, "exact": True, "seed": 3}
    write_netcdf(result, tmp_path / "r.nc")
    loaded = read_netcdf(tmp_path / "r.nc")
    xr.testing.assert_identical(loaded, result)
    assert loaded.tone.attrs["categories"] == ["a"]
    assert loaded.padding.dtype == loaded.flag.dtype == bool
    assert list(loaded) == list(result)
    with xr.open_dataset(tmp_path / "r.nc", engine="h5netcdf") as plain:
        assert plain.attrs["format_version"] == 1
        assert plain.tone.values[0, 0] == "a"


def test_a_failed_write_leaves_the_old_file(result, tmp_path, monkeypatch):
    def fail_midway(self, path, engine):
        path.write_text("half")
        raise OSError("disk full")

    (tmp_path / "r.nc").write_text("old")
    monkeypatch.setattr(xr.Dataset, "to_netcdf", fail_midway)
    with pytest.raises(OSError, match="disk full"):
        write_netcdf(result, tmp_path / "r.nc")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_newer_and_broken_files_are_refused(tmp_path):
    xr.Dataset(attrs={"format_version": 2}).to_netcdf(tmp_path / "new.nc", engine="h5netcdf")
    (tmp_path / "broken.nc").write_text("text")
    for name, message in [("new", "version 2.*Upgrade"), ("broken", "not a readable"), ("absent", "no file")]:
        with pytest.raises(InputError, match=message):
            read_netcdf(tmp_path / f"{name}.nc")
