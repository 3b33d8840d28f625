"""Trials of several rows, tables of subjects, flags that start runs, and sidecars."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import surprise_ppl as sp
from surprise_ppl.data import read_netcdf, to_frame, write_netcdf

nan = np.nan
EVENTS = {"cue": "cue {left}/{right}", "press": "press {side}", "outcome": ["won *", "lost"]}


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_csv(file, sep="\t", index=False, na_rep="n/a")
    else:
        file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def log(*labels):
    return pd.DataFrame({"onset": np.arange(len(labels)) / 2, "trial_type": labels})


@pytest.mark.parametrize("seed", range(3))
def test_events_become_the_trials_that_made_them(tmp_path, seed):
    rng, expected = np.random.default_rng(seed), []
    for subject, run in np.ndindex(2, 2):
        rows = [(0.0, "press left", nan)] * subject  # before the task
        for onset in 5.0 * np.arange(1, rng.integers(8, 15)):
            pair, side, rt, points = (
                rng.permutation(["A", "B"]),
                rng.integers(2),
                rng.random(),
                rng.integers(3),
            )
            rows += [(onset - 1, "fixation", nan), (onset, f"cue {pair[0]}/{pair[1]}", nan)]
            if missed := rng.random() < 0.25:
                rows.append((onset + 2, "too slow", nan))
            else:
                rows.append((onset + rt, f"press {['left', 'right'][side]}", nan))
                rows.append((onset + 2, f"won {points}" if points else "lost", points))
            expected.append((onset, *((nan,) * 3 if missed else (pair[side] == "B", rt, points))))
        table = pd.DataFrame(rows, columns=["onset", "trial_type", "points"]).sample(
            frac=1, random_state=seed
        )
        write(tmp_path / f"sub-{subject}/sub-{subject}_task-a_run-{run}_events.tsv", table)
    columns = {"x": "points", "arm": "{side}", "rt": "press_latency"}
    trials = sp.read_trials(tmp_path, columns, events=EVENTS, recode={"arm": {"A": 0, "B": 1}})
    found = to_frame(trials)
    assert_allclose(found[["onset", "arm", "rt", "x"]].astype(float), expected)
    assert_allclose(found.outcome_onset.dropna(), found.onset[found.x.notna()] + 2)


def test_events_do_not_cross_from_one_subject_to_the_next():
    table = log("cue", "press", "cue", "press", "cue", "press", "cue").assign(who=[*"aaabbbb"])
    trials = sp.read_trials(table.iloc[[0, 3, 1, 2, 4, 5, 6]], groups=["who"], events=["cue", "press"])
    assert_array_equal(trials.press_onset, [[0.5, nan], [2.5, nan]])


def test_an_event_that_recurs():
    table = log("cue", "press", "cue", "press", "press")
    with pytest.raises(sp.InputError, match=r"row 5.*a second 'press'.*repeated='first'"):
        sp.read_trials(table, events=["cue", "press"])
    for repeated, latency in (("first", 0.5), ("last", 1)):
        trials = sp.read_trials(table, events=["cue", "press"], repeated=repeated)
        assert trials.press_latency.values.tolist() == [0.5, latency]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": {"press": "press*", "cue": "cue*"}}, "Put it first"),
        ({"events": {"cue": "cue*", "any": "*"}}, "row 1.*matches several"),
        ({"events": {"cue": "Cue*"}}, "nothing like 'Cue"),
        ({"events": {"cue": "cue {onset}"}}, "already has a column 'onset'"),
        ({"events": {"cue": "cue*", "p": "press {n}"}, "columns": {"x": "n"}}, "row 6, column 'n': 'x'"),
        ({"events": {"cue": "cue {a}"}, "columns": {"x": "{a}_image"}}, "row 1.*into 'a_image'"),
        ({"events": {}}, "must give each event's rows"),
        ({"new_run": "trial_type"}, "new_run={'trial_type': 'cue a'}"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.read_trials(log("cue a", "press 1", "cue b", "press 2", "cue a", "press x"), **options)


@pytest.mark.parametrize("typed", ["Press", "press.", "ｐｒｅｓｓ"])
def test_an_event_that_is_typed_differently_is_not_dropped(typed):
    table = log("cue", "press", "cue", typed)
    with pytest.raises(sp.InputError, match=r"row 4.*only in case or typing"):
        sp.read_trials(table, events=["cue", "press"])
    assert sp.read_trials(table, events={"cue": "cue", "press": ["press", typed]}).press_onset.notnull().all()


def test_a_lookup_follows_recoded_keys():
    table = pd.DataFrame({"key": ["f", "j", None], "left_value": [1, 2, 3], "right_value": [4.5, 5.5, 6.5]})
    trials = sp.read_trials(table, {"x": "{key}_value"}, recode={"key": {"f": "left", "j": "right"}})
    assert_array_equal(trials.x, [1, 5.5, nan])


def test_a_flag_starts_a_run_even_on_a_row_that_is_dropped():
    table = pd.DataFrame({"pid": [*"aaaaabbb"], "x": range(8), "new": [1, 0, 1, 0, 0, 0, nan, 1], "run": 7})
    trials = sp.read_trials(table, groups=["pid"], new_run="new", where={"x": [0, 1, 3, 4, 5, 6, 7]})
    assert_array_equal(trials.x, [[[0, 1], [3, 4]], [[5, 6], [7, nan]]])
    assert trials.run.values.tolist() == [1, 2] and trials.data_run.max() == 7
    with pytest.raises(sp.InputError, match="several people"):
        sp.read_trials(table, new_run="new")
    table = log("boundary", "cue", "press", "cue", "boundary", "cue")
    trials = sp.read_trials(table, events=["cue"], new_run={"trial_type": "boundary"})
    assert_array_equal(trials.onset, [[0.5, 1.5], [2.5, nan]])


@pytest.fixture
def study(tmp_path):
    for subject, tones in (("01", "abab"), ("02", "bbaa"), ("10", "aaa")):
        table = pd.DataFrame({"onset": range(len(tones)), "duration": 0, "tone": list(tones), "rt": 300})
        write(tmp_path / f"sub-{subject}/beh/sub-{subject}_task-a_events.tsv", table)
    people = "sub-10\t30\tp\t1\nsub-07\t1\tc\t2\nsub-01\tn/a\tc\t3\nsub-02\t21\tp\t4\n"
    write(tmp_path / "participants.tsv", f"participant_id\tage\tgroup\trt\n{people}")
    write(tmp_path / "participants.json", {"age": {"Units": "year"}})
    levels = {"c": "rare", "b": "high", "a": "low"}
    write(tmp_path / "task-a_events.json", {"tone": {"Levels": levels}, "rt": {"Units": "seconds"}})
    write(tmp_path / "task-b_events.json", {"tone": {"Levels": {"z": "of another task"}}})
    return tmp_path


def test_subjects_are_joined_by_id(study):
    trials = sp.read_trials(study, {"x": "tone"}, subjects="participants.tsv")
    assert trials.age.dims == ("subject",) and trials.age.attrs["units"] == "year"
    assert_array_equal(trials.age, [nan, 21, 30])
    assert trials.subject_rt.values.tolist() == [3, 4, 1]
    assert to_frame(trials).group.tolist() == [*"ccccppppppp"]
    patients = sp.read_trials(study, subjects=study / "participants.tsv", where={"group": "p"})
    assert patients.subject.values.tolist() == ["02", "10"]

    people = pd.DataFrame({"code": [2, 10], "score": [0.5, 0.7]})
    with pytest.raises(sp.InputError, match="'id': COLUMN"):
        sp.read_trials(study, subjects=people)
    with pytest.raises(sp.InputError, match="no rows for subject '01'"):
        sp.read_trials(study, subjects={"path": people, "id": "code"})
    some = sp.read_trials(study, subjects={"path": people, "id": "code"}, where={"subject": ["10", "02"]})
    assert some.score.values.tolist() == [0.5, 0.7]
    with pytest.raises(sp.InputError, match="2 rows for subject '01'"):
        sp.read_trials(study, subjects=pd.DataFrame({"subject": [1, 1, 2, 10], "age": range(4)}))


def test_a_level_that_never_occurs_is_a_class(study):
    trials = sp.read_trials(study, {"x": "tone"}, subjects="participants.tsv")
    params = {"concentration": 1.0, "classes": len(trials.x.attrs["categories"])}
    result = sp.observe(sp.observers.categorical, trials, params=params, outputs=["shannon"])
    assert_allclose(result.shannon.sel(subject="01"), -np.log([1 / 3, 1 / 4, 2 / 5, 2 / 6]))
    write_netcdf(result, study / "result.nc")
    stored = read_netcdf(study / "result.nc")
    assert stored.x.attrs["levels"]["c"] == "rare" and stored.rt.attrs["units"] == "seconds"
    assert stored.rt.max() == 300
    sp.write_events(result, study / "derivatives")
    for options, categories in (
        ({"recode": {"tone": {"a": "z"}}}, "bcz"),
        ({"where": {"tone": "a"}}, "a"),
        ({"categories": {"tone": ["b", "a"]}}, "ba"),
    ):
        assert sp.read_trials(study, **options).tone.attrs["categories"] == list(categories)


def test_the_nearest_sidecar_wins_and_units_must_agree(study):
    own = study / "sub-02/beh/sub-02_task-a_events.json"
    write(own, {"rt": {"Units": "s"}})
    assert sp.read_trials(study, {"x": "rt"}).x.attrs["units"] == "seconds"
    write(own, {"rt": {"Units": "ms"}})
    assert sp.read_trials(study / "sub-02").rt.attrs["units"] == "ms"
    with pytest.raises(sp.InputError, match=r"sub-02.*'rt' in 'ms'"):
        sp.read_trials(study, {"x": "rt"})
    write(own, "{oops")
    with pytest.warns(UserWarning, match="sub-02_task-a_events.json is not readable"):
        sp.read_trials(study)
