"""Choosing files, columns, rows and labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from surprise_ppl.data import encode, read_trials
from surprise_ppl.errors import InputError

nan = np.nan


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(
        "ID,Trial,Event Kind,value,x\n"
        "09,1,tone,low,1\n"
        "09,2,press,button,1.0\n"
        "09,3,tone,high_hit,2\n"
        "10,1,tone,high,2\n"
    )
    return path


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(value if isinstance(value, str) else f"onset\tx\n0\t{value}\n")
        return tmp_path

    return folder


@pytest.mark.parametrize("name", ["x", "VALUE"])
def test_columns_groups_where_and_recode(table, name):
    trials = read_trials(
        table,
        columns={"x": "Value", "subject": "id"},
        groups=["ID"],
        where={"event_kind": "tone"},
        recode={name: {"high_hit": "high"}},
    )
    assert trials.subject.values.tolist() == ["09", "10"]
    assert trials.x.attrs == {"column": "value", "categories": ["high", "low"]}
    assert_array_equal(encode(trials.x)[0], [[1, 0], [0, nan]])
    assert_array_equal(trials.data_x, [[1, 2], [2, nan]])
    assert_array_equal(trials.source_row, [[2, 4], [5, nan]])
    assert trials.attrs["source"] == str(table)


@pytest.mark.parametrize(
    ("where", "lines"),
    [({"x": 1}, [2, 3]), ({"x": "1"}, [2, 3]), ({"id": 9, "trial": [1, "3"]}, [2, 4]), ({"id": "10"}, [5])],
)
def test_where_takes_numbers_or_strings(table, where, lines):
    assert read_trials(table, where=where).source_row.values.tolist() == lines


def test_an_id_is_text_whichever_rows_are_kept(table):
    assert read_trials(table, groups="ID", where={"ID": 10}).ID.values.tolist() == ["10"]


@pytest.mark.parametrize(("label", "lines"), [("high", [4, 5]), ("high_hit", [4])])
def test_where_takes_new_labels_and_merged_ones(table, label, lines):
    trials = read_trials(table, where={"value": label}, recode={"value": {"high_hit": "high"}})
    assert trials.source_row.values.tolist() == lines


def test_recode_is_simultaneous_and_can_give_numbers_or_missing_values(table):
    labels = {"low": 0, "high": 1, "high_hit": "1", "button": None}
    trials = read_trials(table, groups=[], recode={"x": {1: 2, "2": 1}, "value": labels})
    assert_array_equal(trials.x, [2, 2, 1, 1])
    assert_array_equal(trials.value, [0, nan, 1, 1])


def test_recode_keeps_a_declared_order():
    frame = pd.DataFrame({"x": pd.Categorical(["z", "b", "a"], ["z", "unused", "b", "a"])})
    assert read_trials(frame, recode={"x": {"b": "a"}}).x.attrs["categories"] == ["z", "unused", "a"]


@pytest.mark.parametrize("given", [[2, 1, 3], ["2", "1", "3"]])
def test_numbers_as_categories(table, given):
    codes, categories = encode(read_trials(table, groups=[], categories={"x": given}).x)
    assert_array_equal(codes, [1, 1, 0, 0])
    assert categories == [2, 1, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"x": "valeu"}}, "no column 'valeu'. Did you mean 'value'"),
        ({"groups": ["event knd"]}, "Did you mean 'Event Kind'"),
        ({"where": {"value": ["low", "hihg"]}}, "never holds 'hihg'.*Did you mean 'high'"),
        ({"where": {"value": "low", "id": 10}}, "no row meets"),
        ({"recode": {"value": {"lwo": "high"}}}, "never holds 'lwo', which `recode`"),
        ({"recode": {"value": "low"}}, "needs a mapping"),
        ({"categories": {"value": ["low", "high"]}}, "line 3, column 'value': 'button' is not among"),
        ({"categories": {"x": [1, 1.0, 2]}}, "distinct"),
        ({"groups": ["value"], "recode": {"value": {"button": None}}}, "line 3.*splits the sequences"),
        ({"columns": ["value"]}, "must be a mapping"),
        ({"decimal": ";"}, "decimal"),
    ],
)
def test_bad_options(table, options, message):
    with pytest.raises(InputError, match=message):
        read_trials(table, **options)


@pytest.mark.parametrize(
    ("name", "message"), [("tt.csv", "Did you mean 't.csv'"), ("*.tsv", "No file matches"), ("", "no BIDS")]
)
def test_bad_paths(table, name, message):
    with pytest.raises(InputError, match=message):
        read_trials(table.parent / name)


def test_a_column_that_one_file_lacks(folder):
    root = folder({"a.csv": "x,noise,kind\n1,2,tone\n", "b.csv": "x,sd\n3,4\n"})
    trials = read_trials(root / "*.csv")
    assert_array_equal(trials.x, [[1], [3]])
    with pytest.raises(InputError, match=r"b\.csv has no column 'noise'"):
        encode(trials.noise)
    with pytest.raises(InputError, match=r"b\.csv has no column 'kind'"):
        read_trials(root / "*.csv", where={"kind": "tone"})
    assert read_trials(root / "*.csv", {"s": "noise"}, where={"kind": "tone", "x": 1}).s.item() == 2
    with pytest.raises(InputError, match=r"c\.csv has no column 'x'"):
        read_trials(folder({"c.csv": "outcome\n5\n"}) / "*.csv")


def test_events_are_in_the_order_of_their_onsets(folder):
    name = "sub-1/sub-1_task-a_run-{}_events.tsv"
    root = folder(
        {name.format(1): "onset\tx\n10\t3\n2\t1\n2\t2\n", name.format(2): "onset\tx\n0\t4\nn/a\t5\n1\t6\n"}
    )
    trials = read_trials(root, groups=["subject"])
    assert trials.x.values.tolist() == [[1, 2, 3, 4, 5, 6]]
    assert trials.source_row.values.tolist() == [[3, 4, 2, 2, 3, 4]]
    with pytest.raises(InputError, match=r"line 3.*place is unknown"):
        read_trials(folder({name.format(2): "onset\tx\n5\t4\nn/a\t5\n1\t6\n"}))


def test_recordings_inherit_events(folder):
    root = folder(
        {
            "task-a_events.tsv": 1,
            "task-a_run-2_events.tsv": 2,
            "sub-1/func/sub-1_task-a_run-1_echo-1_bold.nii.gz": "",
            "sub-1/func/sub-1_task-a_run-1_echo-2_bold.nii.gz": "",
            "sub-1/func/sub-1_task-a_run-2_bold.nii.gz": "",
            "sub-1/func/sub-1_task-rest_bold.nii.gz": "",
            "sub-2/func/sub-2_task-a_run-1_bold.nii.gz": "",
            "sub-2/func/sub-2_task-a_run-1_events.tsv": 3,
            "sub-2/func/sub-2_task-a_run-2_bold.nii.gz": "",
            "sub-3/sub-3_task-a_events.tsv": 4,
            "sub-3/eeg/sub-3_task-a_run-1_eeg.edf": "",
            "sub-3/eeg/sub-3_task-a_run-2_eeg.edf": "",
        }
    )
    for path in (root, root / "sub-*"):
        assert read_trials(path).x.squeeze().values.tolist() == [[1, 2], [3, 2], [4, 4]]
    assert read_trials(root / "sub-1").x.squeeze().values.tolist() == [1, 2]
    with pytest.raises(InputError, match=r"task-b_events\.tsv may hold the events of 'sub-4'"):
        read_trials(folder({"task-b_events.tsv": 5, "sub-4/func/notes.txt": ""}))


def test_bids_runs_apart_and_joined(folder):
    root = folder(
        {
            "sub-01/func/sub-01_task-a_run-10_events.tsv": 110,
            "sub-01/func/sub-01_task-a_run-2_events.tsv": 12,
            "sub-02/func/sub-02_task-a_run-2_events.tsv": "X\trun\n22\t7\n",
            "derivatives/sub-03/sub-03_task-a_run-2_events.tsv": 0,
            "sourcedata/sub-01/sub-01_task-a_run-2_events.tsv": 0,
        }
    )
    apart = read_trials(root)
    assert apart.x.dims == ("subject", "run", "trial")
    assert (apart.subject.values.tolist(), apart.run.values.tolist()) == (["01", "02"], [2, 10])
    assert_array_equal(apart.x, [[[12], [110]], [[22], [nan]]])
    assert apart.padding.values.ravel().tolist() == [False, False, False, True]
    assert apart.data_run.sel(subject="02", run=2).item() == 7

    joined = read_trials(root, groups=["subject"])
    assert_array_equal(joined.x, [[12, 110], [22, nan]])
    assert_array_equal(joined.run, [[2, 10], [2, nan]])
    assert joined.source_file.values[0, 1] == "sub-01/func/sub-01_task-a_run-10_events.tsv"
    with pytest.raises(InputError, match=r"sub-02_task-a_run-2_events\.tsv has no column 'onset'"):
        read_trials(root, columns={"t": "onset"})
    with pytest.raises(InputError, match="differ in subject"):
        read_trials(root, groups=["run"])


def test_tasks_are_never_merged(folder):
    root = folder({"sub-1/sub-1_task-a_events.tsv": 1, "sub-1/sub-1_task-b_beh.tsv": 2})
    assert read_trials(root).x.sel(subject="1", task="b").values.tolist() == [2]
    with pytest.raises(InputError, match=r"differ in task \('a', 'b'\)"):
        read_trials(root, groups=["subject"])
    folder({"sub-1/sub-1_task-broken_events.tsv": ""})
    assert read_trials(root, groups=["subject"], where={"task": "b"}).x.values.tolist() == [[2]]


def test_files_with_the_same_entities_stay_apart(folder):
    root = folder({"sub-1/eeg/sub-1_task-a_events.tsv": 1, "sub-1/func/sub-1_task-a_events.tsv": 2})
    assert read_trials(root).x.sel(subject="1", file="func/events.tsv").item() == 2
    with pytest.raises(InputError, match="differ in file"):
        read_trials(root, groups=["subject"])


def test_named_sessions_are_joined_only_in_a_given_order(folder):
    root = folder({"sub-1/sub-1_ses-pre_events.tsv": 1, "sub-1/sub-1_ses-post_events.tsv": 2})
    with pytest.raises(InputError, match="order is unknown"):
        read_trials(root, groups=["subject"])
    trials = read_trials(root, groups=["subject"], categories={"session": ["pre", "post"]})
    assert trials.x.values.tolist() == [[1, 2]]


def test_globs_and_lists(folder):
    root = folder({"b10.tsv": 10, "b2.tsv": 2, "odd[1].txt": 5})
    assert read_trials(root / "*.tsv").file.values.tolist() == ["b2.tsv", "b10.tsv"]
    assert read_trials(root / "*.tsv", groups=[]).x.values.tolist() == [2, 10]
    assert read_trials([root / "odd[1].txt", root / "b2.tsv"], groups=[]).x.values.tolist() == [5, 2]
    with pytest.raises(InputError, match="twice"):
        read_trials([root / "b2.tsv", root / "*.tsv"])
