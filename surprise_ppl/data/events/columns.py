"""A result as one long table of events, and what each of its columns means."""

import re
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.flatten import to_frame
from surprise_ppl.data.labels import encode
from surprise_ppl.data.names import PADDING, TRIAL, find_column, fold, free_name
from surprise_ppl.data.table import SOURCE_FILE, SOURCE_ROW
from surprise_ppl.errors import InputError

_MOST_MEASURES = 256
_TIMING = {
    "onset": "a column's name, or an array with a time for each trial",
    "duration": "a column's name, or a number (0 for an impulse)",
}


class Events(NamedTuple):
    table: pd.DataFrame  # a row for each trial that is not padding
    described: dict[str, dict[str, Any]]  # the sidecar's entry for each column
    measures: dict[str, str]  # the output behind each column that holds one
    positions: pd.DataFrame  # of each row, along each dimension of the result


def events_of(result: xr.Dataset, dims: list[str], timing: dict[str, Any], in_names: set[str]) -> Events:
    """`dims` tell the rows apart. The columns `in_names` go into the files' names instead."""
    sizes = {dim: result.sizes[dim] for dim in dims}
    columns: dict[str, xr.Variable] = {}
    described: dict[str, dict[str, Any]] = {}
    for name, given in timing.items():
        columns[name] = _seconds(result, name, given, sizes)
        described[name] = {"Description": f"The event's {name}", "Units": "s"}

    measures = {}
    outputs: dict[str, tuple[xr.Variable, dict[str, Any]]] = {}
    for output, array in result.data_vars.items():
        for name, element, which in _elements(str(output), array, dims):
            name = _distinct(name, {*columns, *outputs})
            formula, units = array.attrs.get("formula"), array.attrs.get("units")
            about = {"Description": f"{output}{which}" + (f": {formula}" if formula else "")}
            outputs[name] = element, about | {k: v for k, v in (("Formula", formula), ("Units", units)) if v}
            measures[name] = str(output)
        if len(measures) > _MOST_MEASURES:
            raise InputError(
                f"With {output!r} there are over {_MOST_MEASURES} columns. Choose some outputs or elements, "
                "as in result[['shannon', 'bayesian']]."
            )

    skipped = {PADDING, SOURCE_FILE, TRIAL, *in_names}
    for key, array in result.coords.items():
        own = str(array.attrs.get("column", key))
        repeats = fold(own) in timing and array.variable.broadcast_equals(columns[fold(own)])
        if TRIAL not in array.dims or key in skipped or repeats:
            continue
        for name, element, which in _elements(own, array, dims):
            name = free_name(name, {*columns, *outputs}) if name in {*columns, *outputs} else name
            meaning = "The trial's line in its source" if key == SOURCE_ROW else f"The data's {own!r}{which}"
            columns[name], described[name] = element, {"Description": meaning}
    for name, (element, about) in outputs.items():
        columns[name], described[name] = element, about

    real = ~result[PADDING].variable.astype(bool) if PADDING in result.coords else xr.Variable((), True)
    positions = pd.DataFrame(np.argwhere(real.set_dims(sizes).values), columns=dims)
    # One flat dimension, so that no column's name can clash with that of a dimension.
    flat = {
        f"_{at}": (TRIAL, at_rows(column, positions), column.attrs)
        for at, column in enumerate(columns.values())
    }
    table = to_frame(xr.Dataset(flat)).drop(columns=TRIAL).set_axis(list(columns), axis=1)
    flags = table.select_dtypes(["bool", "boolean"])
    return Events(table.astype(dict.fromkeys(flags, "Int64")), described, measures, positions)


def at_rows(variable: xr.Variable, positions: pd.DataFrame) -> np.ndarray:
    values = variable.values[tuple(positions[dim].to_numpy() for dim in variable.dims)]
    return np.broadcast_to(values, len(positions))


def column_named(result: xr.Dataset, name: str) -> xr.DataArray:
    """By its name in the result, or in the table that it was read from."""
    own = {str(key): str(array.attrs.get("column", key)) for key, array in result.coords.items()}
    return result[find_column(name, "The result", {key: key for key in own}, own)]


def _elements(name: str, array: xr.DataArray, dims: list[str]) -> list[tuple[str, xr.Variable, str]]:
    """A name, the values and a remark for each element of a vector, or for the one of a scalar."""
    axes = [dim for dim in array.dims if dim not in dims]
    elements = []
    for index in product(*(range(array.sizes[dim]) for dim in axes)):
        labels = [str(array[dim].values[at]) for dim, at in zip(axes, index, strict=True)]
        words = [
            re.sub(r"\W+", "_", label).strip("_") or str(at) for label, at in zip(labels, index, strict=True)
        ]
        which = "".join(f", {dim} {label}" for dim, label in zip(axes, labels, strict=True))
        elements.append(
            ("_".join([name, *words]), array.variable.isel(dict(zip(axes, index, strict=True))), which)
        )
    return elements


def _distinct(name: str, taken: set[str]) -> str:
    return _distinct(f"{name}_", taken) if name in taken else name


def _seconds(result: xr.Dataset, name: str, given: Any, sizes: dict[str, int]) -> xr.Variable:
    if given is None or isinstance(given, str):
        try:
            array = column_named(result, given or name)
        except InputError as error:
            raise InputError(
                f"{error} Events need their {name} in seconds: give {name}= {_TIMING[name]}."
            ) from None
    elif isinstance(given, xr.DataArray):
        if not set(given.dims) <= set(sizes):
            raise InputError(f"`{name}` has the dimensions {given.dims}, and the trials have {tuple(sizes)}.")
        try:
            array = given.sel({dim: result[dim] for dim in given.indexes})
        except KeyError:
            raise InputError(f"`{name}` lacks some of the result's labels along {given.dims}.") from None
    else:
        array = xr.DataArray(np.asarray(given))
        array = array.rename(dim_0=TRIAL) if array.ndim == 1 else array
    if any(sizes.get(str(dim)) != size for dim, size in array.sizes.items()) or (
        name == "onset" and TRIAL not in array.dims
    ):
        raise InputError(
            f"`{name}` has the shape {array.shape} for {sizes[TRIAL]} trials. Give {_TIMING[name]}."
        )
    values, labels = encode(array / np.timedelta64(1, "s") if array.dtype.kind == "m" else array)
    if labels is not None:
        raise InputError(f"`{name}` must be in seconds, not text such as {labels[0]!r}.")
    return xr.Variable(array.dims, values.astype(float))
