import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from surprise_ppl.data import encode, fold, from_frame
from surprise_ppl.errors import InputError

nan = np.nan


def test_fold_ignores_case_spaces_and_underscores_only():
    assert fold("Current Outcome") == fold("current_outcome") == fold(" currentOutcome")
    assert fold("x-1") != fold("x1")


def test_interleaved_ragged_sequences_are_padded_in_natural_order():
    frame = pd.DataFrame(
        {
            "subject": ["s10", "s2", "s10", "s2", "s10"],
            "run": [1, 1, 1, 2, 1],
            "x": [1, 2, 3, 4, 5],
            "hit": [True, False, False, True, True],
            "tone": ["b", "a", "", None, "a"],
        }
    )
    trials = from_frame(frame, ["Subject", "run"])
    assert trials.x.dims == ("subject", "run", "trial")
    assert trials.subject.values.tolist() == ["s2", "s10"]
    assert_array_equal(trials.x, [[[2, nan, nan], [4, nan, nan]], [[1, 3, 5], [nan, nan, nan]]])
    assert_array_equal(trials.padding, np.isnan(trials.x))
    assert_array_equal(trials.hit[1, 0], [1, 0, 1])
    assert trials.hit.attrs == {"boolean": 1, "column": "hit"}
    assert trials.tone.attrs["categories"] == ["a", "b"]
    assert_array_equal(encode(trials.tone)[0][1, 0], [1, nan, 0])


def test_a_full_table_keeps_its_dtypes_and_has_no_padding():
    trials = from_frame(pd.DataFrame({"trial": [7, 8], "data_trial": [0.5, 1], "padding": [True, False]}))
    assert list(trials.coords) == ["trial"]
    assert trials.trial.values.tolist() == [0, 1]
    assert trials.data_data_trial.dtype == np.int64
    assert trials.data_data_trial.attrs["column"] == "trial"
    assert trials.data_padding.dtype == bool


@pytest.mark.parametrize(
    ("column", "codes", "categories"),
    [
        (pd.Categorical(["lo", None, "hi"], ["lo", "mid", "hi"]), [0, nan, 2], ["lo", "mid", "hi"]),
        (pd.Categorical([2, None, 1], [2, 1]), [0, nan, 1], [2, 1]),
        (pd.Categorical([True, None, False]), [1, nan, 0], [False, True]),
        (pd.array([2, None, 1], "Int64"), [2, nan, 1], None),
        (pd.array([2.5, None, 1], "Float64"), [2.5, nan, 1], None),
        (pd.array([True, None, False], "boolean"), [1, nan, 0], None),
        (pd.array(["b", None, "a"], "string"), [1, nan, 0], ["a", "b"]),
        (pd.array([2, None, 1], "int64[pyarrow]"), [2, nan, 1], None),
        (pd.array([2.5, None, 1], "double[pyarrow]"), [2.5, nan, 1], None),
        (pd.array([True, None, False], "bool[pyarrow]"), [1, nan, 0], None),
        (pd.array(["b", None, "a"], pd.ArrowDtype(pa.string())), [1, nan, 0], ["a", "b"]),
        (
            pd.arrays.ArrowExtensionArray(pa.array(["b", None, "a"]).dictionary_encode()),
            [0, nan, 1],
            ["b", "a"],
        ),
        (np.array([2, None, 1.5], object), [2, nan, 1.5], None),
        (np.array([True, None, False], object), [1, nan, 0], None),
        (np.array([Decimal("0.5"), None, Decimal(2)], object), [0.5, nan, 2], None),
        (np.array([None, None, None], object), [nan, nan, nan], None),
    ],
)
def test_pandas_dtypes(column, codes, categories):
    values, found = encode(from_frame(pd.DataFrame({"x": column})).x)
    assert_array_equal(values, codes)
    assert found == categories


def test_groups_follow_a_declared_order_and_may_be_index_levels():
    frame = pd.DataFrame({"phase": pd.Categorical(["post", "pre"], ["pre", "mid", "post"]), "x": [1, 2]})
    trials = from_frame(frame.set_index("phase"), ["phase"])
    assert trials.phase.values.tolist() == ["pre", "post"]
    assert_array_equal(trials.x, [[2], [1]])


def test_padding_rounds_neither_dates_nor_long_ids():
    frame = pd.DataFrame({"g": [1, 1, 2], "id": [2**60 + 1] * 3, "day": [datetime.date(2020, 1, 2)] * 3})
    trials = from_frame(frame, ["g"])
    assert trials.id.values[0, 0] == str(2**60 + 1)
    assert_array_equal(trials.day[1], np.array(["2020-01-02", "NaT"], "datetime64[s]"))


@pytest.mark.parametrize(
    ("frame", "groups", "message"),
    [
        (pd.DataFrame({"x": []}), [], "empty"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), [], "two columns named 'x'"),
        (pd.DataFrame({"subject": [1], "x": [1]}), ["subjcet"], "Did you mean 'subject'"),
        (pd.DataFrame({"g": ["a", None], "x": [1, 2]}), ["g"], "'g'.*index 1"),
        (pd.DataFrame(dict.fromkeys("abx", range(20_000))), ["a", "b"], "20000 × 20000.*limit"),
    ],
)
def test_bad_frames(frame, groups, message):
    with pytest.raises(InputError, match=message):
        from_frame(frame, groups)


def test_encode_passes_numbers_through_uncopied():
    values = np.arange(3.0)
    assert encode(xr.DataArray(values))[0] is values


@pytest.mark.parametrize("dtype", [str, object, "S"])
def test_encode_hand_made_labels(dtype):
    codes, categories = encode(xr.DataArray(np.array([["b", ""], ["a", "b"]], dtype)))
    assert_array_equal(codes, [[1, nan], [0, 1]])
    assert categories == ["a", "b"]


def test_encode_names_the_place_of_a_bad_value():
    tones = xr.DataArray([["a", "b"], ["a", "c"]], {"subject": ["01", "02"]}, ("subject", "trial"), "tone")
    with pytest.raises(InputError, match="'tone' holds 'c' at subject 02, trial 1"):
        encode(tones.assign_attrs(categories=["a", "b"]))
    with pytest.raises(InputError, match="'x' holds 'oops' at trial 1"):
        encode(from_frame(pd.DataFrame({"x": [1.5, "oops", 2]})).x)
    with pytest.raises(InputError, match="dates"):
        encode(xr.DataArray(np.array(["2020-01-01"], "datetime64[s]")))
