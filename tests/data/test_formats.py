"""Tables as people save them give the clean table's values, or an error that names the cause."""

import csv
import io
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from surprise_ppl.data import encode, parsing, read_trials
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
        (pd.Series([512, 498, 530]).to_csv(index=False), "line 1: '0'.*header=1"),
        ("0\n1\n1\n0\n", "header=0"),
        ("2020\n1.5\n2.5\n", "header=1"),
        ("left,1\nright,2\nleft,3\n", "line 1.*header"),
        ("trial,x\n1,20\n2,40\n,30\n", "line 4.*mean"),
        ("trial,x\n1,20\n2,40\n3,10\n,17\n", "line 5.*mean"),
        ("s,x\na,20\nb,40\nMoyenne,30\n", "line 4.*mean"),
        ('trial,x,keys\n1,"1,234","1,2"\n', "line 2.*'1,234'.*decimal="),
        ("n;x\n0,5;1,234\n2;2,500\n", "line 2.*'1,234'.*decimal="),
        ("n;x\n0.5;1.234\n2;2.500\n", "line 2.*'1.234'.*decimal="),
        ("x\n1.1\n1.10\n2E3\n", "line 3.*two codes or one number"),
        ("n,x\n1,2\nx,rt\n3,4\n", "line 3.*second header"),
        ("k,x,rt\na,1,500\nk,ms,value\na,600,2\n", "line 3.*second header"),
        ("NA\n1.5\n2.5\n", "header=1"),
        ("x,y\na,b\ny,x\nb,a\n", "line 3.*second header"),
        ('n,x,s\n1,2,"a\n2,3,b\n3,4,"c"\n', "line 2.*quotation"),
        ("1\n2\noops\n3\n", "line 3.*'oops'"),
        (CLEAN.replace(",b", ",é").encode("cp1252"), "line 3.*UTF-8.*encoding="),
        (CLEAN.encode("utf-16-le"), "UTF-8.*encoding="),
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
        ("n;x\n1;1,234\n2;0,500\n", {}, [1.234, 0.5]),
        ('n,x,keys\n1,1.234,"1,2"\n', {}, [1.234]),
        ("0\n1\n1\n", {"header": 0}, [0, 1, 1]),
        ("0\n512\n498\n", {"columns": {"x": 0}}, [512, 498]),
        ("2020,2021\n1,2\n3,5\n", {"columns": {"x": "2021"}}, [2, 5]),
        ("s,2020\ns1,1\ns2,3\ns3,9\n", {"columns": {"x": "s"}}, ["s1", "s2", "s3"]),
        ("x\n1.05\n1.5\n1.50\n", {}, [1.05, 1.5, 1.5]),
        ("x\n1.5\n1.50\n", {"decimal": "."}, [1.5, 1.5]),
        ("x\n1.10\n2.25\n2e3\n", {}, [1.1, 2.25, 2000]),
        ("n,x\n1,20\n2,40\n3,30\n", {}, [20, 40, 30]),
        ("s,x\na,10\nb,30\nc,20\n", {}, [10, 30, 20]),
        ("n,x,t\n1,5,0.5\n2,3,1.5\n3,4,2.5\n,,9\n", {}, [5, 3, 4, nan]),
        ("n,x\n1,2\nx,n\n3,4\nn,x\n5,6\n", {}, [2, 3, 6]),
        ("Subject,12\nAge,30\n\ntone,x\na,1\nb,2\na,4\n", {}, [1, 2, 4]),
        ("s,x\na,1\nb,2\nmean,3\n", {"footer": 0}, [1, 2, 3]),
        ("n,x\n1,1\n2,2\n3,3\n4,\n", {}, [1, 2, 3, nan]),
        ("n,x\n1,0.1\n2,0.30000000000000004\n", {}, [0.1, 0.1 + 0.2]),
    ],
)
def test_values_of_x(read, text, options, values):
    assert_array_equal(read(text, **options).x, values)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252", "utf-8-sig"])
def test_encodings(read, encoding):
    assert read("größe,x\né,1\n".encode(encoding), encoding=encoding)["größe"].item() == "é"
    with pytest.raises(InputError, match="'klingon' is not a known encoding"):
        read(CLEAN, encoding="klingon")


@pytest.mark.parametrize("seed", range(40))
def test_any_valid_csv(read, seed):
    rng = np.random.default_rng(seed)
    pieces = ["<p>", "a", "\n", "\n", "\n\n", ",", ";", "\t", "|", '"', "1,2,3\n", "# b", " "]
    rows = [
        {"stimulus": f"<{''.join(rng.choice(pieces, rng.integers(40)))}>", "x": rng.normal(), "n": n}
        for n in range(rng.choice([1, 3, 301]))
    ]
    rows[0]["stimulus"] += "line\n" * rng.choice([0, 300, 30_000]) + "."
    names = rng.permutation(list(rows[0]))[: rng.choice([2, 3])].tolist()
    style = {
        "delimiter": rng.choice(list(",;\t")),
        "quoting": int(rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
    }
    writer = csv.DictWriter(text := io.StringIO(), names, extrasaction="ignore", **style)
    writer.writeheader()
    writer.writerows(rows)
    trials = read(text.getvalue())
    for name in names:
        assert trials[name].values.tolist() == [row[name] for row in rows]


@pytest.mark.parametrize("name", ["2020", "0", "NA", "TRUE", "1.5", "None"])
@pytest.mark.parametrize("other", [[1.5, 2.5, 4], ["a", "b", "a"]])
def test_columns_named_like_values(read, name, other):
    if name != "1.5" or other[0] == 1.5:
        for frame in (
            pd.DataFrame({"x": other, name: [7, 9, 5]}),
            pd.DataFrame({name: [7, 9, 5], "x": other}),
        ):
            assert read(frame.to_csv(index=False))[name].values.tolist() == [7, 9, 5]


def test_what_pandas_writes_for_a_series(read):
    assert read(pd.Series([512, 498, 530]).to_csv())["0"].values.tolist() == [512, 498, 530]
    assert read(pd.Series(["a", "b", "a"]).to_csv(index=False))["0"].values.tolist() == ["a", "b", "a"]


@pytest.mark.parametrize("seed", range(60))
def test_summaries_are_told_from_trials_in_any_language(read, seed):
    rng = np.random.default_rng(seed)
    count, digits = rng.choice([6, 20, 200]), rng.integers(3)
    keys = {"trial": np.arange(count) + 1, "side": np.resize(["left", "right"], count)}
    key = rng.choice(list(keys))
    table = pd.DataFrame({key: keys[key], "x": rng.normal(500, 80, count).round(digits)})
    assert read(table.to_csv(index=False)).sizes["trial"] == count
    value = table.x.agg(rng.choice(["mean", "sum", "std"])).round(digits + 1)
    text = table.to_csv(index=False) + f"{rng.choice(['', 'Moyenne', 'Ø', '平均'])},{value}\n"
    if rng.random() < 0.5:
        text += table.to_csv(index=False, header=False)
    with pytest.raises(InputError, match=f"line {count + 2}: .*footer="):
        read(text)


def test_codes_keep_their_spelling(read):
    codes = ["1.1", "1.10", "2E3", "1.1"]
    text = "code,x\n" + "".join(f"{code},{x}\n" for code, x in zip(codes, [5, 3, 9, 1], strict=True))
    assert read(text).code.values.tolist() == read(text, decimal=",").code.values.tolist() == codes
    assert read(text, groups=["code"]).code.values.tolist() == codes[:3]
    one = read(text, where={"code": "1.10"})
    assert (one.code.item(), one.x.item()) == ("1.10", 3)
    assert_array_equal(encode(read(text, categories={"code": ["2E3", "1.10", "1.1"]}).code)[0], [2, 1, 0, 2])
    assert read(text, recode={"code": {"1.1": "a"}}).code.values.tolist() == ["a", "1.10", "2E3", "a"]
    with pytest.raises(InputError, match="could mean"):
        read(text, where={"code": 1.1})


def test_a_header_in_another_order_is_followed(read):
    text = "kind,x,rt\na,1,500\nkind,RT,x\na,600,2\nb,700,3\n"
    assert read(text, where={"kind": "a"}).x.values.tolist() == [1, 2]


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return book


def test_stored_numbers_have_no_decimal_mark(tmp_path):
    workbook(path := tmp_path / "t.xlsx", [["x"], [1.234], ["2.500,5"], [12.345], ["1,5"]])
    assert read_trials(path, decimal=",").x.values.tolist() == [1.234, 2500.5, 12.345, 1.5]


def test_hidden_sheets_are_read_only_by_name(tmp_path):
    book = workbook(path := tmp_path / "t.xlsx", [])
    hidden = book.create_sheet("lists")
    hidden.sheet_state = "veryHidden"
    for row in (["x"], [9]):
        hidden.append(row)
    book.save(path)
    with pytest.raises(InputError, match=r"empty.*sheet=.*'lists'"):
        read_trials(path)
    book.active["A1"], book.active["A2"] = "x", 1
    book.save(path)
    assert (read_trials(path).x.item(), read_trials(path, sheet="lists").x.item()) == (1, 9)


@pytest.mark.parametrize(
    ("stored", "computed"), [(b"<v/>", False), (b"<v>0</v>", False), (b"<v>6</v>", True)]
)
def test_formulas_need_a_stored_value(tmp_path, stored, computed):
    workbook(tmp_path / "raw.xlsx", [["n", "y"], [1, 5], [3, "=A3*2"]])
    with (
        zipfile.ZipFile(tmp_path / "raw.xlsx") as old,
        zipfile.ZipFile(path := tmp_path / "t.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, re.sub(rb"<v ?/>|<v></v>", stored, old.read(name)))
    assert read_trials(path).n.values.tolist() == [1, 3]
    if computed:
        assert read_trials(path, {"x": "y"}).x.values.tolist() == [5, 6]
    else:
        with pytest.raises(InputError, match="line 3: a formula has no stored value"):
            read_trials(path, {"x": "y"})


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
    monkeypatch.setattr(parsing, "LARGEST_FILE", 10)
    with pytest.raises(InputError, match="limit"):
        read(CLEAN)
