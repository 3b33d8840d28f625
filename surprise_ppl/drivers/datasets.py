"""Every form that `data` may take, as a Dataset with a `trial` dimension."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data import fold, from_frame
from surprise_ppl.data.names import TRIAL
from surprise_ppl.data.parsing import numbered
from surprise_ppl.data.sequences import require_one_person, require_only_trials
from surprise_ppl.drivers.plan import Request
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.trial import PREVIOUS


def is_table(data: Any) -> bool:
    return isinstance(data, xr.Dataset | pd.DataFrame)


def as_mapping(request: Request, data: Any) -> Mapping[str, Any]:
    """A bare array feeds the model's first argument. A mapping's keys must all be arguments."""
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        raise InputError(f"`data` is the path {str(data)!r}. Read it first, with sp.read_trials.")
    if not isinstance(data, Mapping):
        return {request.first_argument: data}
    request.require_arguments(data, "The data mapping")
    return data


def count_trials(arrays: Mapping[str, Any]) -> int:
    """The common length of the arrays. Single numbers hold for every trial."""
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"The data have unequal numbers of trials: {sizes}.")
    if not any(lengths.values()):
        raise InputError("The data are empty: give an array with at least one trial on its first axis.")
    return max(lengths.values())


def as_dataset(request: Request, data: Any) -> xr.Dataset:
    if isinstance(data, pd.DataFrame):
        dataset = _from_frame(request, data)
    elif isinstance(data, pd.Series) and isinstance(data.index, pd.MultiIndex):
        dataset = _from_frame(request, data.to_frame(request.first_argument))
    elif isinstance(data, xr.Dataset):
        dataset = data
    else:
        dataset = from_mapping(as_mapping(request, data))
    if TRIAL not in dataset.dims:
        raise InputError(
            f"The data need a dimension named 'trial'. They have {listed(dataset.dims) or 'none'}."
        )
    if empty := [dim for dim, size in dataset.sizes.items() if not size]:
        raise InputError(f"The data are empty: dimension {empty[0]!r} has length 0.")
    if "source" in dataset.attrs and dataset.attrs.get("blank_rows") != "missing":
        columns = match_columns(request, dataset)
        if outcome := columns.get("x", columns.get(request.first_argument)):
            needs_pairs = PREVIOUS in request.signature and PREVIOUS not in columns
            require_only_trials(dataset, outcome, needs_pairs=needs_pairs)
    return dataset


def _from_frame(request: Request, frame: pd.DataFrame) -> xr.Dataset:
    """The outer levels of a MultiIndex split the rows into sequences."""
    *outer, inner = frame.index.names
    groups = [f"level_{at}" if name is None else str(name) for at, name in enumerate(outer)]
    frame = frame.rename_axis([*groups, inner])
    dataset = from_frame(frame, groups).assign_attrs(source="DataFrame")
    columns = match_columns(request, dataset)
    require_one_person(
        numbered(frame),
        groups,
        "The DataFrame",
        outcome=columns.get("x", columns.get(request.first_argument, "x")),
        inputs=columns.values(),
        chosen=bool(groups),
        index=frame.index,
    )
    return dataset


def from_mapping(data: Mapping[str, Any]) -> xr.Dataset:
    labelled = {name: value for name, value in data.items() if isinstance(value, xr.DataArray)}
    plain = {name: _variable(name, value) for name, value in data.items() if name not in labelled}
    if not labelled:
        count_trials(plain)
    try:
        return xr.Dataset(
            {**dict(zip(labelled, xr.align(*labelled.values(), join="exact"), strict=True)), **plain}
        )
    except ValueError as error:
        raise InputError(f"The data's arrays don't line up: {error}") from None


def _variable(name: str, value: Any) -> xr.Variable:
    if isinstance(value, pd.Series | pd.Categorical) and len(value):
        return from_frame(pd.DataFrame({name: pd.array(value)}))[name].variable
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f"The trials of {name} have unequal shapes. Ragged sequences need a table."
        ) from None
    if array.dtype.kind == "U":  # NumPy would have made a NaN among labels into the label "nan"
        array = np.asarray(value, object)
    return xr.Variable(
        (TRIAL, *(f"{name}_dim_{axis}" for axis in range(array.ndim - 1)))[: array.ndim], array
    )


def match_columns(request: Request, dataset: xr.Dataset) -> dict[str, str]:
    """The variable that feeds each argument. Names match exactly, or else loosely."""
    names = [name for name in dataset.variables if isinstance(name, str)]
    columns = {}
    for argument in request.signature:
        loose = [name for name in names if fold(name) == fold(argument) and name not in request.signature]
        if argument in names:
            columns[argument] = argument
        elif len(loose) > 1:
            raise InputError(f"The argument {argument!r} could mean any of the columns {listed(loose)}.")
        elif loose:
            columns[argument] = loose[0]
    return columns
