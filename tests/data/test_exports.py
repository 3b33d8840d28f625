"""Files as MATLAB, jsPsych, PsychoPy, Presentation and E-Prime write them."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat

from surprise_ppl.data import encode, read_trials
from surprise_ppl.errors import InputError

nan = np.nan
RT = np.append(np.random.default_rng(0).random(5), nan)
KEYS = ["left", "right", "right", "left", "left", ""]


def struct_array(records):
    return np.array([tuple(own.values()) for own in records], [(name, object) for name in records[0]])


def records(empty):
    cells = zip(RT, KEYS, strict=True)
    return [{"rt": rt if key else empty, "key": key or empty, "at": [1.0, 2.0]} for rt, key in cells]


def assert_trials(trials):
    assert_array_equal(trials.rt, RT)
    codes, labels = encode(trials.key)
    assert_array_equal(codes, [0, 1, 1, 0, 0, nan])
    assert labels == ["left", "right"]


VECTORS = {"rt": RT, "key": np.array(KEYS, object)}
MATLAB = {
    "workspace": VECTORS | {"x": 3.0, "screen": [0, 0, 800, 600]},
    "struct": {"data": VECTORS | {"subject": "s1", "settings": {"size": [1, 2]}}},
    "nested": {"study": {"results": VECTORS, "version": 2}},
    "struct array": {"trials": struct_array(records(np.empty((0, 0))))},
    "cells": {"raw": np.array([["rt", "key"], *zip(RT, KEYS, strict=True)], object)},
}


@pytest.mark.parametrize("layout", MATLAB)
@pytest.mark.parametrize("vectors", ["row", "column"])
def test_matlab(tmp_path, layout, vectors):
    savemat(file := tmp_path / "t.mat", MATLAB[layout], oned_as=vectors)
    assert_trials(trials := read_trials(file))
    assert "x" not in trials
    assert_array_equal(read_trials(file, {"x": "RT"}).x, RT)


def test_matlab_in_hdf5(tmp_path):
    with h5py.File(file := tmp_path / "t.mat", "w", userblock_size=512) as opened:
        struct = opened.create_group("data")
        for name, values in (("rt", RT[None]), ("offers", np.arange(12.0).reshape(2, 6))):
            struct.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_("double")
    with file.open("r+b") as opened:
        opened.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    trials = read_trials(file, groups=[])
    assert_array_equal([trials.rt, trials.offers_2], [RT, np.arange(6, 12)])


def test_matlab_with_several_tables(tmp_path):
    matrix = np.random.default_rng(1).normal(size=(7, 3))
    savemat(file := tmp_path / "t.mat", {"practice": {"rt": RT[:3]}, "main": VECTORS, "M": matrix})
    assert_array_equal(read_trials(file, sheet="practice").rt, RT[:3])
    assert_array_equal(read_trials(file, {"x": "practice.rt"}).x, RT[:3])
    assert_array_equal(read_trials(file, {"x": "M_2"}).x, matrix[:, 1])
    with pytest.raises(InputError, match=r"practice\.rt has 3, main\.key has 6"):
        read_trials(file, {"x": "practice.rt", "response": "key"})
    with pytest.raises(InputError, match="Did you mean 'main'"):
        read_trials(file, sheet="man")
    savemat(file, {"n": 3})
    with pytest.raises(InputError, match="table2struct"):
        read_trials(file)


@pytest.mark.parametrize("suffix", ["mat", "json"])
def test_a_record_for_each_subject(tmp_path, suffix):
    people = [{"sub": 3, "age": 20, "r": [1, 0, 1, 1, 0, 0]}, {"sub": 8, "age": 31, "r": [0, 0, 1, 0, 1]}]
    if (file := tmp_path / f"t.{suffix}").suffix == ".mat":
        savemat(file, {"data": struct_array(people)})
    else:
        file.write_text(json.dumps([own | {"r": [{"r": r} for r in own["r"]]} for own in people]))
    trials = read_trials(file, {"x": "r"}, ["sub"])
    assert_array_equal(trials.x, [[1, 0, 1, 1, 0, 0], [0, 0, 1, 0, 1, nan]])
    assert trials.age[:, 0].values.tolist() == [20, 31]
    with pytest.raises(InputError, match="several people"):
        read_trials(file, {"x": "r"})


@pytest.mark.parametrize(
    "dump",
    [
        json.dumps,
        lambda rows: json.dumps({"trials": rows}, indent=2),
        lambda rows: "\n".join(map(json.dumps, rows)) + "\n",
        lambda rows: json.dumps(rows[:3]) + json.dumps(rows[3:]),
    ],
)
def test_jspsych(tmp_path, dump):
    mouse = [{"x": at, "y": at} for at in range(9)]
    rows = [{"trial_type": "survey", "key": {"age": "30"}, "rt": 5}]
    rows += [own | {"trial_type": "keys", "mouse": mouse} for own in records(None)]
    rows[1]["key"] = ["left"]
    (file := tmp_path / "t.json").write_text(dump([own | {"trial_index": n} for n, own in enumerate(rows)]))
    assert_trials(read_trials(file, where={"trial_type": "keys"}))
    assert read_trials(file)["key.age"][0] == 30
    file.write_text('[{"rt": 1},\n{"rt": ')
    with pytest.raises(InputError, match="line 2: this is not valid JSON"):
        read_trials(file)


@pytest.mark.parametrize("form", ["csv", "text", "lists", "parquet"])
def test_lists_of_one_value_or_none(tmp_path, form):
    table = pd.DataFrame({"rt": [[rt] for rt in RT[:5].tolist()] + [[]], "key": [k.split() for k in KEYS]})
    if form in ("csv", "parquet"):
        getattr(table, f"to_{form}")(file := tmp_path / f"t.{form}", index=False)
        table = file
    assert_trials(read_trials(table.map(str) if form == "text" else table))


def test_longer_lists_and_labels_in_brackets():
    table = pd.DataFrame(
        {"key": ["['f']", "['f', 'j']", '["j"]'], "rt": ["[np.float64(0.5)]", "[1, 2]", "[]"]}
    )
    for name in table:
        with pytest.raises(InputError, match=r"row 2.*holds several values"):
            read_trials(table, {"x": name})
    trials = read_trials(table, recode={"key": {"['f', 'j']": None, "['f']": "F"}, "rt": {"[1, 2]": 1}})
    assert trials.key.attrs["categories"] == ["F", "j"]
    assert_array_equal(trials.rt, [0.5, 1, nan])
    assert read_trials(pd.DataFrame({"x": ["[a]", "[i]"]})).x.attrs["categories"] == ["[a]", "[i]"]


PRESENTATION = """Scenario - tones
Logfile written - 05/04/2012 13:58:56

Subject|Trial|Event Type|Code|Time|TTime|Uncertainty|Duration|Uncertainty|ReqTime|ReqDur|Stim Type|Pair Index

s1|1|Pulse|55|900|0|1
s1|2|Sound|low|1000|0|2|500|3|0|500|hit|3
s1|2|Response|1|5200|4200|1
s1|3|Sound|high|20000|0|2|500|3|0|500|miss|0
s1|4|Sound|low|40000|0|2|500|3|0|500|hit|6
s1|4|Response|2|43000|3000|1
s1|4|Quit||50000|10000

Event Type|Code|Type|Response|RT|RT Uncertainty|Time|Uncertainty|Duration|Uncertainty|ReqTime|ReqDur

Sound|low|hit|1|4200|3|1000|2|500|3|0|500
Sound|high|miss||||20000|2|500|3|0|500
Sound|low|hit|2|3000|3|40000|2|500|3|0|500
""".replace("|", "\t")


def test_presentation(tmp_path):
    (file := tmp_path / "s1-tones.log").write_text(PRESENTATION, newline="\r\n")
    assert read_trials(file).Time.values.tolist() == [900, 1000, 5200, 20000, 40000, 43000, 50000]
    events = {"tone": {"Event Type": "Sound"}, "press": {"Event Type": "Response"}}
    trials = read_trials(file, {"x": "Code", "response": "press_Code"}, events=events)
    assert trials.x.values.tolist() == ["low", "high", "low"]
    assert_array_equal([trials.response, trials.press_latency], [[1, nan, 2], [4200, nan, 3000]])
    assert_array_equal(read_trials(file, header=14).RT, [4200, nan, 3000])
    file.write_text(2 * PRESENTATION)
    with pytest.raises(InputError, match="line 19: a second log"):
        read_trials(file)


def frame(level, **values):
    lines = [f"Level: {level}", "*** LogFrame Start ***", *(f"{k}: {v}" for k, v in values.items())]
    return "".join("\t" * (level - 1) + f"{line}\n" for line in [*lines, "*** LogFrame End ***"])


@pytest.mark.parametrize("crashed", [False, True])
def test_eprime(tmp_path, crashed):
    text = "*** Header Start ***\nVersionPersist: 1\nLevelName: Session\nLevelName: Block\nLevelName: Trial\n"
    text += "Subject: 7\nSessionTime: 10:15:00\n*** Header End ***\n" + frame(2, Procedure="Welcome")
    trials = [
        frame(3, Procedure="Go", rt=rt if key else "", key=key) for rt, key in zip(RT, KEYS, strict=True)
    ]
    text += "".join([*trials[:4], frame(2, Procedure="Main", noise=5), *trials[4:]])
    text += trials[0][:60] if crashed else frame(2, Procedure="Main", noise=9) + frame(1, Subject=7)
    (file := tmp_path / "task-7-1.txt").write_text(text, encoding="utf-16", newline="\r\n")
    with pytest.raises(InputError, match="encoding='utf-16' for E-Prime"):
        read_trials(file)
    found = read_trials(file, encoding="utf-16", where={"Procedure[Trial]": "Go"})
    assert_trials(found)
    assert_array_equal(found.noise, [5] * 4 + [nan if crashed else 9] * 2)
    assert_array_equal([found.Block, found.Trial], [[2, 2, 2, 2, 3, 3], [1, 2, 3, 4, 1, 2]])
    assert set(found.Subject.values) == {7} and set(found.SessionTime.values) == {"10:15:00"}


@pytest.mark.parametrize(
    "above", ["", "C:\\data\\all.emrg2\n", "STRING\tINTEGER\tFLOAT\tSTRING\n1\t1\t3\t3\n"]
)
def test_edataaid(tmp_path, above):
    rows = "".join(f"go\t7\t{rt if key else 'NULL'}\t{key}\n" for rt, key in zip(RT, KEYS, strict=True))
    (file := tmp_path / "t.txt").write_text(f"{above}ExperimentName\tSubject\trt\tkey\n{rows}", "utf-16")
    assert_trials(read_trials(file, encoding="utf-16"))
