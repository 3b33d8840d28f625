"""The public data sets, against what the standard library reads from the same files."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from surprise_ppl.data import encode, read_trials, to_frame


def column(files, name, delimiter="\t"):
    tables = (csv.DictReader(file.read_text().splitlines(), delimiter=delimiter) for file in sorted(files))
    return [row[name] for table in tables for row in table]


def test_helicopter(shared):
    root = shared / "data/mcguire2014_helicopter"
    trials = read_trials(root, columns={"x": "current_outcome"})
    assert dict(trials.sizes) == {"subject": 32, "run": 4, "trial": 120}
    assert trials.padding.sum() == 2
    assert to_frame(trials).x.tolist() == list(map(float, column(root.rglob("*.tsv"), "current outcome")))


def test_oddball(shared):
    root = shared / "data/delorme2020_oddball"
    tones = ["noise", "oddball", "standard"]
    merged = {f"{tone}_with_reponse": tone for tone in tones}
    trials = read_trials(root, {"x": "value"}, where={"trial_type": "stimulus"}, recode={"x": merged})
    codes, categories = encode(trials.x)
    labels = [label.split("_")[0] for label in column(root.rglob("*.tsv"), "value")]
    assert categories == tones
    assert codes[~trials.padding].tolist() == [tones.index(label) for label in labels if label in tones]


def test_bandit(shared):
    root = shared / "data/cavanagh2015_bandit"
    trials = read_trials(
        root,
        events={
            "stimulus": "Stimulus (Left, Right, Up): {Left},{Right},{Up}",
            "response": "Response: {place}",
            "feedback": "Feedback {outcome}:*",
        },
        columns={"x": "outcome", "arm": "{place}", "rt": "response_latency"},
        recode={"x": {"Win": 1, "Loss": 0, "Null": None}},
        subjects="participants.tsv",
    )
    expected = []
    for label, onset in zip(
        *(column(root.rglob("*events.tsv"), n) for n in ("trial_type", "onset")), strict=True
    ):
        if label.startswith("Stimulus"):
            arms, shown = label[-5::2], float(onset)
            expected.append([np.nan] * 3)
        elif label.startswith("Response"):
            expected[-1][1:] = (
                "XYZ".index(arms[["Left", "Right", "Up"].index(label[10:])]),
                float(onset) - shown,
            )
        elif "Win" in label or "Loss" in label:
            expected[-1][0] = "Win" in label
    assert dict(trials.sizes) == {"subject": 23, "trial": 480} and trials.rt.isnull().sum() == 24
    assert_array_equal(np.stack([trials.x, encode(trials.arm)[0], trials.rt], -1).reshape(-1, 3), expected)
    assert trials.age.values.tolist() == list(map(int, column([root / "participants.tsv"], "age")))


def test_foucault(shared):
    path = shared / "data/foucault2024_adalearn/ada-pos_study/data_outcome-level.csv"
    trials = read_trials(path, groups=["subject", "session_idx"])
    assert trials.outcome.shape == (20, 10, 75)
    assert trials.outcome.values.ravel().tolist() == list(map(float, column([path], "outcome", ",")))
    assert trials.did_change_point_occur.dtype == bool


def test_bruckner(shared):
    root = shared / "data/bruckner_cannon_circular"
    trials = read_trials(root, columns={"x": "x_t"})
    assert trials.subject.values.tolist() == [f"{number:02}" for number in range(1, 31)]
    assert_array_equal(to_frame(trials).a_t, list(map(float, column(root.rglob("*.tsv"), "a_t"))))
    runs = to_frame(read_trials(root, new_run="new_block"))
    flags = np.array(column(root.rglob("*.tsv"), "new_block"), int)
    assert_array_equal(runs.trial == 0, flags == 1)


@pytest.mark.parametrize(
    ("file", "name", "skip"), [("well_log/well_log.txt", "x", 0), ("coal/coal.csv", "date", 1)]
)
def test_single_columns(shared, file, name, skip):
    path = shared / "data" / file
    assert_array_equal(read_trials(path)[name], np.loadtxt(path, skiprows=skip))
