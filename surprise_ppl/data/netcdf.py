"""Datasets as netCDF files, including names, labels and attributes that the format cannot hold."""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.errors import InputError

FORMAT_VERSION = 1
_JSON_ATTRIBUTES = "json_attributes"
_UNSAFE_IN_NAME = re.compile(r"[/%\x00-\x20]|^\.")
_EMPTY_NAME = "%"


def write_netcdf(dataset: xr.Dataset, path: str | PathLike[str]) -> None:
    """Writes the Dataset so that `read_netcdf` gives it back. Any netCDF-4 reader can open the file."""
    with replacing(path) as temporary:
        _write(dataset, temporary)


@contextmanager
def filling_netcdf(
    dataset: xr.Dataset, path: str | PathLike[str], dtype: type = float
) -> Iterator[dict[str, Any]]:
    """Like `write_netcdf`, but the caller writes the values of the data variables, which are floats."""
    import h5netcdf

    with replacing(path) as temporary:
        _write(dataset.drop_vars(dataset.data_vars), temporary)
        with h5netcdf.File(temporary, "a") as file:
            for dim, size in dataset.sizes.items():
                if _escape(dim) not in file.dimensions:
                    file.dimensions[_escape(dim)] = size
            variables = {}
            for name, array in dataset.data_vars.items():
                variables[str(name)] = file.create_variable(
                    _escape(name), tuple(map(_escape, array.dims)), dtype
                )
                variables[str(name)].attrs.update(_stored_attrs(array.attrs))
            yield variables


def _write(dataset: xr.Dataset, path: Path) -> None:
    stored = {_escape(name): _stored(variable) for name, variable in dataset.variables.items()}
    coords = {_escape(name): stored.pop(_escape(name)) for name in dataset.coords}
    attrs = _stored_attrs({**dataset.attrs, "format_version": FORMAT_VERSION})
    xr.Dataset(stored, coords, attrs).to_netcdf(path, engine="h5netcdf")


def read_netcdf(path: str | PathLike[str], lazy: bool = False) -> xr.Dataset:
    """The Dataset that `write_netcdf` wrote. If `lazy`, numbers are read only when they are used."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    try:
        stored = (xr.open_dataset if lazy else xr.load_dataset)(file, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is not a readable netCDF-4 file: {error}") from error
    attrs = dict(stored.attrs)
    if (version := attrs.pop("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {version}, and this surprise-ppl reads up to {FORMAT_VERSION}. "
            "Upgrade surprise-ppl."
        )
    variables = {_unescape(name): _restored(name, variable) for name, variable in stored.variables.items()}
    coords = {_unescape(name): variables.pop(_unescape(name)) for name in stored.coords}
    dataset = xr.Dataset(variables, coords, _restored_attrs(attrs))
    dataset.set_close(stored.close if lazy else None)
    return dataset


def _escape(name: Hashable) -> str:
    return _UNSAFE_IN_NAME.sub(lambda mark: f"%{ord(mark[0]):02X}", str(name)) or _EMPTY_NAME


def _unescape(name: Hashable) -> str:
    return "" if name == _EMPTY_NAME else unquote(str(name))


def _stored(variable: xr.Variable) -> xr.Variable:
    values = variable.values
    if values.dtype == object:
        if pd.api.types.infer_dtype(values.ravel(), skipna=False) in ("integer", "floating", "boolean"):
            values = np.array(values.tolist())
        else:
            values = np.where(pd.isna(values), "", np.frompyfunc(str, 1, 1)(values))
    return xr.Variable(tuple(map(_escape, variable.dims)), values, _stored_attrs(variable.attrs))


def _restored(name: Hashable, variable: xr.Variable) -> xr.Variable:
    restored = variable.to_base_variable()
    if variable.dtype.kind in "OUT" and variable.dims != (name,):
        values = variable.values.astype(object)
        values[values == ""] = np.nan
        restored = xr.Variable(variable.dims, values)
    restored.dims, restored.attrs = tuple(map(_unescape, variable.dims)), _restored_attrs(variable.attrs)
    restored.encoding = {}
    return restored


def _stored_attrs(attrs: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    """Anything but one number or one text is stored as JSON, so a list of one label stays a list."""
    as_json = {
        key: json.dumps(value, ensure_ascii=False, default=_plain)
        for key, value in attrs.items()
        if isinstance(value, bool) or not isinstance(value, str | int | float | np.number)
    }
    return {**attrs, **as_json, _JSON_ATTRIBUTES: json.dumps(list(as_json))} if as_json else dict(attrs)


def _restored_attrs(attrs: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    restored = {key: value.item() if isinstance(value, np.number) else value for key, value in attrs.items()}
    for key in json.loads(restored.pop(_JSON_ATTRIBUTES, "[]")):
        restored[key] = json.loads(restored[key])
    return restored


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
