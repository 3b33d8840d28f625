"""A sequence holds one person's trials, and nothing else."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp

PARAMS = {"prior_mean": 0.0, "prior_sd": 3.0, "noise": 1.0}
LENGTHS = [12, 9, 10]
X = np.random.default_rng(0).normal(size=sum(LENGTHS))
COUNT = np.concatenate([np.arange(length) for length in LENGTHS])


def each(*values):
    return np.repeat(values, LENGTHS)


@pytest.mark.parametrize(
    ("columns", "split"),
    [
        *(({name: each(7, 3, 40)}, name) for name in ["subject_nr", "subjID", "ID", "pid", "Participant"]),
        *(({name: each(7, 3, 40)}, name) for name in ["sujet", "MTurkID", "run_id", "animal"]),
        ({"wer": each(7, 3, 40), "Durchgang": COUNT + 1}, "wer"),
        ({"wer": each(7, 3, 40), "trial": 2 * COUNT}, "wer"),
        ({"wer": each(7, 3, 40), "clock": 1.5 * COUNT + X / 10}, "wer"),
        ({"wer": each("ann", "bo", "cy")}, "wer"),
        ({"wer": each(101, 102, 103)}, "wer"),
        ({"wer": each("S1", "S5", "S2"), "trial": np.arange(31)}, "wer"),
        ({"wer": np.resize(["ann", "bo"], 31), "trial": np.arange(31) // 2}, "wer"),
        ({"trial": COUNT}, "COLUMN"),
        ({"k": COUNT}, "COLUMN"),
        ({"block": each(1, 2, 1), "trial": COUNT}, "COLUMN"),
    ],
)
def test_people_are_not_pooled(tmp_path, columns, split):
    table = pd.DataFrame(columns | {"x": X})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    cure = rf"groups=\['{split}'\].*groups=\[\]"
    with pytest.raises(sp.InputError, match=cure):
        sp.read_trials(path)
    with pytest.raises(sp.InputError, match=cure):
        sp.observe(sp.observers.gaussian, table, params=PARAMS)
    assert_allclose(sp.read_trials(path, groups=[]).x, X)


@pytest.mark.parametrize(
    "columns",
    [
        {"block": each(1, 2, 3), "trial": COUNT},
        {"participant": "ann", "trials.thisN": COUNT},
        {"trial": np.arange(31), "since_change": COUNT, "colour": each("red", "green", "blue")},
        {"since_change": [0, 1, 2, *range(20), *range(8)], "mean": np.repeat([0.5, 2.5, 1.5], [3, 20, 8])},
        {"ID": np.arange(31)},
        {"blocks.thisN": each(0, 1, 2), "trials.thisN": COUNT},
        {"bloc": each(1, 2, 3), "essai": COUNT},
        {"practice": np.arange(31) < 12, "trial": [*range(12), *range(19)]},
        {"onset": 2.5 * np.arange(31), "colour": each("red", "green", "blue"), "movie_id": each(7, 3, 40)},
        {"trial": np.arange(31), "id": np.arange(31) % 3, "animal": np.resize(["cat", "dog"], 31), "pp": X},
        {"position": np.arange(31) % 4},
        {"trial": 1 + (X > 0)},
        {"arrow": pd.array(X, "double[pyarrow]"), "sparse": pd.arrays.SparseArray(X), "complex": 1j * X},
        {"condition": each("stable", "volatile", "test"), "sd": each(10, 25, 5)},
        {"key": np.resize(["f", "j", "j"], 31), "rt": X**2},
    ],
)
def test_one_person_is_one_sequence(columns):
    assert_allclose(sp.read_trials(pd.DataFrame(columns | {"x": X})).x, X)


def test_concatenated_frames():
    frames = {name: pd.DataFrame({"x": x}) for name, x in {"a": X[:5], "b": X[5:10]}.items()}
    with pytest.raises(sp.InputError, match="the index starts again"):
        sp.observe(sp.observers.gaussian, pd.concat(frames.values()), params=PARAMS)
    for data in (pd.concat(frames), pd.concat(frames).x):
        result = sp.observe(sp.observers.gaussian, data, params=PARAMS, outputs="shannon")
        assert_allclose(result.shannon[:, 0], X[[0, 5]] ** 2 / 20 + np.log(20 * np.pi) / 2)


def test_other_groups_do_not_excuse_pooling():
    table = pd.DataFrame({"subject": [1, 1, 2, 2], "run": [1, 2, 1, 2], "x": X[:4]})
    with pytest.raises(sp.InputError, match=r"groups=\['run', 'subject'\]"):
        sp.read_trials(table, groups=["run"])


TONES = np.array([[np.nan, tone] for tone in "abbabaab"], object).ravel()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"kind": ["fixation", "tone"] * 8}, "'kind' is 'fixation'.*where="),
        ({"kind": ["Kreuz", "Ton"] * 8}, "'kind' is 'Kreuz'.*where="),
        ({"code": [99, 1] * 8}, "'code' is 99.*where="),
        ({}, "no two successive rows"),
    ],
)
def test_rows_between_trials(columns, message):
    table = pd.DataFrame(columns | {"x": TONES})
    for data in (table, sp.read_trials(table)):
        with pytest.raises(sp.InputError, match=message):
            sp.observe(sp.observers.transitions, data, params={"classes": 2})


def test_missed_trials_are_not_other_events():
    table = pd.DataFrame(
        {"x": [1, np.nan, 2, 3, np.nan], "key": ["f", "no response", "j", "f", "no response"]}
    )
    for data in (table, sp.read_trials(table.replace("no response", "cue"), blank_rows="missing")):
        result = sp.observe(sp.observers.gaussian, data, params=PARAMS, outputs="shannon")
        assert result.shannon.isnull().values.tolist() == table.x.isna().tolist()


@pytest.mark.parametrize("twin", ["Ann", "ann.", "ａｎｎ"])
def test_ids_that_differ_only_in_typing(tmp_path, twin):
    path = tmp_path / "trials.csv"
    path.write_text(f"subject,x\nann,1\n{twin},2\nbo,3\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"line 3.*differs from 'ann'"):
        sp.read_trials(path, groups=["subject"])
    merged = sp.read_trials(path, groups=["subject"], recode={"subject": {twin: "ann"}})
    assert merged["x"].sel(subject="ann").values.tolist() == [1, 2]
    apart = sp.read_trials(path, groups=["subject"], categories={"subject": ["ann", twin, "bo"]})
    assert apart.sizes["subject"] == 3


@pytest.mark.parametrize("seed", range(5))
def test_people_show_in_any_order_of_rows(seed):
    table = pd.DataFrame({"wer": each(7, 3, 40), "trial": COUNT, "x": X})
    with pytest.raises(sp.InputError, match=r"groups=\['wer'\]"):
        sp.read_trials(table.sample(frac=1, random_state=seed))


def test_blocks_do_not_pool_people_of_any_name():
    table = pd.DataFrame({"wer": np.repeat([7, 3], 12), "block": np.arange(24) // 6 % 2, "x": X[:24]})
    table["trial"] = np.arange(24) % 6
    with pytest.raises(sp.InputError, match=r"groups=\['block', 'wer'\]"):
        sp.read_trials(table, groups=["block"])
    assert sp.read_trials(table, groups=["wer"]).x.shape == (2, 12)
    assert sp.read_trials(table.drop(columns="wer"), groups=["block"]).x.shape == (2, 12)


def test_a_lone_column_is_the_outcome():
    assert sp.read_trials(pd.DataFrame({"ton": each("a", "b", "c")})).sizes["trial"] == 31


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
@pytest.mark.parametrize(
    ("columns", "row"),
    [
        ({"trial": [1, 2, None], "x": [20, 40, 30]}, 3),
        ({"trial": ["1", "2", "Mittelwert"], "x": [20, 40, 30]}, 3),
        ({"trial": [1, 2, 3, None, None], "x": [20, 40, 30, 30, 10]}, 4),
        ({"block": [1, 1, 1, 2, 2, 2], "trial": [1, 2, None, 1, 2, None], "x": [20, 40, 30, 10, 20, 15]}, 3),
    ],
)
def test_means_are_not_trials(tmp_path, kind, columns, row):
    table = source = pd.DataFrame(columns)
    if kind != "frame":
        getattr(table, f"to_{kind}")(source := tmp_path / f"t.{kind}", index=False)
    with pytest.raises(sp.InputError, match=f"(row {row}|line {row + 1}): .*mean"):
        sp.read_trials(source)
    assert sp.read_trials(source, footer=len(table) - row + 1).x.values.tolist() == columns["x"][: row - 1]


def test_a_standard_tone_is_no_standard_deviation():
    table = pd.DataFrame({"tone": np.resize(["std", "std", "dev"], 31), "x": np.where(COUNT == 4, np.nan, X)})
    assert_allclose(sp.read_trials(table).x, table.x)


@pytest.mark.parametrize(
    ("columns", "observer"),
    [
        ({"trial_type": ["Ton", "Ton", "Kreuz"] * 4}, "gaussian"),
        ({"trial": [2 * (row // 3) + row % 3 if row % 3 < 2 else None for row in range(12)]}, "gaussian"),
        ({"was": ["Ton", "Ton", "Kreuz"] * 4}, "transitions"),
    ],
)
def test_other_events_after_only_some_trials(columns, observer):
    table = pd.DataFrame(columns | {"x": [0, 1, np.nan] * 4})
    params = PARAMS if observer == "gaussian" else {"classes": 2}
    with pytest.raises(sp.InputError, match="other events"):
        sp.observe(getattr(sp.observers, observer), table, params=params)
