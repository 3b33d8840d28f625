"""Tables as people save them give the clean table's values, or an error that names the cause."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from surprise_ppl.data import encode, formats, read_trials
from surprise_ppl.errors import InputError

nan = np.nan
CLEAN = "n,x,tone\n1,1.5,a\n2,n/a,b\n3,-20.25,a\n4,7,b\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="t.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trials(tmp_path / name, **options)

    return read


def assert_clean(trials, lines=(2, 3, 4, 5)):
    assert list(trials) == ["n", "x", "tone", "source_row"]
    assert_array_equal(trials.x, [1.5, nan, -20.25, 7])
    assert trials.n.dtype == np.int64
    assert trials.tone.values.tolist() == ["a", "b", "a", "b"]
    assert trials.source_row.values.tolist() == list(lines)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"').replace("-20.25", '"-20,25"'),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",a", ', "a"'),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace("a\n", "a,,\n"),
        CLEAN.replace("-", "−"),
        CLEAN + "\n,,\n \n",
        *(CLEAN.replace("n/a", marker) for marker in ["", "NA", "NaN", "None", "null", "#N/A"]),
    ],
)
def test_spellings_of_one_table(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize(
    ("text", "options", "lines"),
    [
        ("Pilot study\n" + CLEAN, {}, [3, 4, 5, 6]),
        ("Pilot,,\nSubject,12,\n,,\n" + CLEAN, {}, [5, 6, 7, 8]),
        ("# by A, B, C\n" + CLEAN, {}, [3, 4, 5, 6]),
        ("1,2,3\n" + CLEAN, {"header": 2}, [3, 4, 5, 6]),
        (CLEAN.replace("\n", "\n\n"), {}, [3, 5, 7, 9]),
        (CLEAN.replace("3,", "n,x,tone\n3,"), {}, [2, 3, 5, 6]),
        (CLEAN + "Total,-11.75,\n\nThe end\n", {"footer": 2}, [2, 3, 4, 5]),
    ],
)
def test_rows_that_are_not_trials(read, text, options, lines):
    assert_clean(read(text, **options), lines)


@pytest.mark.parametrize("header", ["n  x  tone", "# n x tone"])
def test_columns_aligned_by_spaces(read, header):
    assert_clean(read(CLEAN.replace("n,x,tone", header).replace(",", "  "), "t.txt"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("n,x\n", "empty"),
        (CLEAN + "Total,-11.75,\n", "line 6.*total"),
        (CLEAN + ",-11.75,\n", "line 6.*total"),
        (CLEAN + "Exported today,,\n", "line 6.*note"),
        (CLEAN + "Exported today\n", "line 6.*1 cell"),
        (CLEAN.replace("3,", "Subtotal,1.5,\n3,"), "line 4.*total"),
        ("s,x\na,1\nb,2\nMean,1.5\n", "line 4.*total"),
        (CLEAN.replace("1.5", "1,5"), "line 2.*4 cell"),
        (CLEAN.replace("n/a,b", 'n/a,"b'), "line 3.*quotation"),
        (CLEAN.replace("n/a", "oops"), r"t\.csv, line 3, column 'x': 'oops' is not a number"),
        ('n,x,note\n1,1,"two\nlines"\n2,2,\n3,?,\n', "line 5, column 'x'"),
        (CLEAN.replace("tone", "x"), "two columns named 'x'"),
        ("1,2\n3,4\n", "line 1.*header"),
        ("n;x\n1;1,234\n2;2,500\n", "line 2.*'1,234'.*decimal="),
        ("n;x\n0,5;1.234\n2;2.500\n", "line 2.*'1.234'.*decimal="),
        ("n,x\n1,\n2,\n", "no values"),
        ("x\n1\n\n2\n", "line 3 is blank.*blank_rows"),
        ("x\n1\n2\nx\n3\n", "line 4 repeats"),
        ("x\na\nb\na\nTotal\n", "line 5.*total"),
        ("0\n1.5\n2.5\n", "header=0"),
        ("1\n2\noops\n3\n", "line 3.*'oops'"),
        (CLEAN.replace(",b", ",é").encode("cp1252"), "line 3.*UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
    ],
)
def test_refusals_name_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, columns={"x": "x"})


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("1.5e+00\n2\n3\n\n", {}, [1.5, 2, 3]),
        ("nan\n2\n", {}, [nan, 2]),
        ("My title\n\nx\n1\n2\n", {}, [1, 2]),
        ("x\n1,5\n2\n", {}, [1.5, 2]),
        ("1,5\n2,5\n", {"decimal": ","}, [1.5, 2.5]),
        ('x\n1\n""\n2\n""\n', {}, [1, nan, 2, nan]),
        ("x\n1\n\n2\n", {"blank_rows": "missing"}, [1, nan, 2]),
        ("x\n1\n\n2\n", {"blank_rows": "skip"}, [1, 2]),
        ("a\nb\na\n", {"header": 0}, ["a", "b", "a"]),
        ("x,key\na,left\n\nb,right\na,n/a\n", {}, ["a", "b", "a"]),
        ("x\no\nx\no\n", {"header": 1}, ["o", "x", "o"]),
        (",x\n0,4\n1,5\n", {}, [4, 5]),
        ("n;x\n1;1,234\n2;2.500,5\n", {"decimal": ","}, [1.234, 2500.5]),
        ('n,x\n1,"1,234"\n2,2.5\n', {"decimal": "."}, [1234, 2.5]),
        ("n;x\n0,5;1,234\n2;2,500\n", {}, [1.234, 2.5]),
        ("s,x\na,1\nb,2\nmean,3\n", {"footer": 0}, [1, 2, 3]),
        ("n,x\n1,1\n2,2\n3,3\n4,\n", {}, [1, 2, 3, nan]),
        ("n,x\n1,0.1\n2,0.30000000000000004\n", {}, [0.1, 0.1 + 0.2]),
    ],
)
def test_values_of_x(read, text, options, values):
    assert_array_equal(read(text, **options).x, values)


def test_booleans(read):
    trials = read("a,b\nTrue,FALSE\nfalse,\n")
    assert trials.a.values.tolist() == [True, False]
    assert trials.a.dtype == bool
    assert_array_equal(trials.b, [0, nan])
    assert trials.b.attrs["boolean"] == 1


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("1 2 oops", "line 4.*'oops' is not a number"),
        ("True False oops", "line 4.*'oops'"),
        ("ba NA da", "line 3.*'NA' may be a label"),
        ("left None right", "line 3.*'None' may be a label"),
        ("left right Left", "line 4.*only in case"),
        ("left right left.", "line 4.*only in case or typing"),
        ("01 02 10", "leading zeros"),
    ],
)
def test_doubtful_columns_are_kept_but_cannot_feed_a_model(read, cells, message):
    text = "n,c\n" + "".join(f"1,{cell}\n" for cell in cells.split())
    assert read(text).c.values.tolist() == cells.split()
    with pytest.raises(InputError, match=message):
        encode(read(text).c)
    assert_array_equal(encode(read(text, categories={"c": cells.split()}).c)[0], [0, 1, 2])


def test_excel(tmp_path):
    book = openpyxl.Workbook()
    rows = [
        [],
        ["Pilot"],
        ["n", "x", "tone"],
        [1, 1.5, "a"],
        [2, None, "b "],
        [],
        [3, "-20.25", "a"],
        [4, 7, "b"],
    ]
    for row in rows:
        book.active.append([None, *row])
    book.create_sheet("notes")
    path = tmp_path / "t.xlsx"
    book.save(path)
    assert_clean(read_trials(path), [4, 5, 7, 8])

    book["notes"].append(["hello"])
    book.save(path)
    assert_clean(read_trials(path, sheet="Sheet"), [4, 5, 7, 8])
    with pytest.raises(InputError, match="several sheets"):
        read_trials(path)
    with pytest.raises(InputError, match="Did you mean 'notes'"):
        read_trials(path, sheet="note")


def test_parquet_and_dataframes(tmp_path):
    tone = pd.Categorical(["a", "b", "a", "b"], ["b", "a"])
    frame = pd.DataFrame({"n": [1, 2, 3, 4], "x": [1.5, None, -20.25, 7], "tone": tone}, index=[9, 9, 3, 1])
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        assert_clean(trials := read_trials(source), [1, 2, 3, 4])
        assert trials.tone.attrs["categories"] == ["b", "a"]
    with pytest.raises(InputError, match="row 2, column 'y': 'oops'"):
        read_trials(pd.DataFrame({"y": [1.5, "oops", 2]}), columns={"x": "y"})


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.mat"])
def test_files_that_are_not_what_they_are_named(read, name):
    with pytest.raises(InputError, match=name):
        read(CLEAN, name)


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(formats, "LARGEST_FILE", 10)
    with pytest.raises(InputError, match="limit"):
        read(CLEAN)
