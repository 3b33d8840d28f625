"""Results as netCDF files, including names, labels and attributes that the format cannot hold."""

import errno
import json
import os
import re
import shutil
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
# netCDF separates groups with slashes, and the names of coordinates with white space.
_UNSAFE_IN_NAME = re.compile(r"[/%\s\x00-\x1f]|^\.")
_UNSAFE_IN_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_EMPTY_NAME = "%"
_HEADER_BYTES, _BYTES_BESIDE_TEXT = 2**12, 40  # What HDF5 adds at most to a variable and to a label.
# HDF5 reserves these attributes, or a reader would change the values according to them.
_RESERVED_ATTRIBUTE = re.compile(
    r"_.*|CLASS|NAME|(DIMENSION|REFERENCE)_(LIST|LABELS)|coordinates|dtype|calendar|bounds"
    r"|scale_factor|add_offset|missing_value"
)


def write_netcdf(dataset: xr.Dataset, path: str | PathLike[str]) -> None:
    """Writes the Dataset so that `read_netcdf` gives it back. Any netCDF-4 reader can open the file."""
    stored = _stored_dataset(dataset)
    with replacing_netcdf(path, _size(stored)) as temporary:
        _write(stored, temporary, path)


def write_tree(tree: xr.DataTree, path: str | PathLike[str]) -> None:
    """Writes a group for each node, which is ArviZ's own layout."""
    groups = {node.path: _stored_dataset(node.to_dataset(inherit=False)) for node in tree.subtree}
    groups["/"].attrs["is_tree"] = 1
    with replacing_netcdf(path, sum(map(_size, groups.values()))) as temporary:
        _write(xr.DataTree.from_dict(groups), temporary, path)


@contextmanager
def filling_netcdf(
    dataset: xr.Dataset, path: str | PathLike[str], dtype: type = float
) -> Iterator[dict[str, Any]]:
    """Like `write_netcdf`, but the caller writes the values of the data variables, which are floats.

    A variable that the caller removes from the dict is left out of the file.
    """
    import h5netcdf

    labels = _stored_dataset(dataset.drop_vars(dataset.data_vars))
    size = sum(array.size * np.dtype(dtype).itemsize + _HEADER_BYTES for array in dataset.data_vars.values())
    with replacing_netcdf(path, _size(labels) + size) as temporary:
        _write(labels, temporary, path)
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
        for name in dataset.data_vars:
            if str(name) not in variables:
                _delete(_escape(name), temporary)


@contextmanager
def replacing_netcdf(path: str | PathLike[str], size: int) -> Iterator[Path]:
    """As `replacing`. The room for `size` bytes is checked first, since a failed write can crash HDF5."""
    with replacing(path) as temporary:
        if size > shutil.disk_usage(temporary.parent).free:
            raise OSError(errno.ENOSPC, "")
        for length in (size, 0):  # This fails if the system limits the size of a file.
            os.truncate(temporary, length)
        try:
            yield temporary
        except (OSError, RuntimeError) as error:
            if code := re.search(r"errno = ([1-9]\d*)", str(error)):  # HDF5 may give it only as text.
                raise OSError(int(code[1]), str(error)) from error
            raise


def _size(stored: xr.Dataset) -> int:
    size = _HEADER_BYTES * (len(stored.variables) + len(stored.dims) + 2) + len(str(stored.attrs))
    for variable in stored.variables.values():
        if variable.dtype.kind in "OUT":
            size += variable.size * _BYTES_BESIDE_TEXT + sum(map(len, variable.values.ravel().tolist()))
        else:
            size += variable.nbytes
    return size


def _write(stored: xr.Dataset | xr.DataTree, file: Path, path: str | PathLike[str]) -> None:
    stored.attrs["format_version"] = FORMAT_VERSION
    try:
        stored.to_netcdf(file, engine="h5netcdf")
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot write {path}, since netCDF cannot hold its content: {error}") from error


def _delete(name: str, file: Path) -> None:
    """netCDF cannot delete a variable, but HDF5 can once no dimension refers to it."""
    import h5py

    with h5py.File(file, "a") as opened:
        for dimension in opened[name].dims:
            for scale in dimension.values():
                dimension.detach_scale(scale)
        del opened[name]


def read_netcdf(path: str | PathLike[str], lazy: bool = False) -> xr.Dataset:
    """The Dataset that `write_netcdf` wrote. If `lazy`, numbers are read only when they are used."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    with _reading(file):
        stored = (xr.open_dataset if lazy else xr.load_dataset)(file, engine="h5netcdf")
    if (version := stored.attrs.pop("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        stored.close()
        raise InputError(
            f"{file} has format version {version}, and this surprise-ppl reads up to {FORMAT_VERSION}. "
            "Upgrade surprise-ppl."
        )
    dataset = _restored_dataset(stored)
    dataset.set_close(stored.close if lazy else None)
    return dataset


def read_result(file: Path, lazy: bool = False) -> xr.Dataset | xr.DataTree:
    """What `write_netcdf` or `write_tree` wrote. A tree is read whole."""
    root = read_netcdf(file, lazy)
    if not root.attrs.pop("is_tree", False) and root.variables:
        return root
    with root, _reading(file), xr.open_datatree(file, engine="h5netcdf") as stored:
        groups = {node.path: node.to_dataset(inherit=False).load() for node in stored.descendants}
        groups = {path: _restored_dataset(group, has_gaps=False) for path, group in groups.items()}
        return xr.DataTree.from_dict({"/": root.load(), **groups})


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"{file} is not a readable netCDF-4 file: {error}") from error


def _escape(name: Hashable) -> str:
    return _UNSAFE_IN_NAME.sub(lambda mark: _percent_encoded(mark[0]), str(name)) or _EMPTY_NAME


def _percent_encoded(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode())


def _unescape(name: Hashable) -> str:
    return "" if name == _EMPTY_NAME else unquote(str(name))


def _stored_dataset(dataset: xr.Dataset) -> xr.Dataset:
    stored = {_escape(name): _stored(variable) for name, variable in dataset.variables.items()}
    coords = {_escape(name): stored.pop(_escape(name)) for name in dataset.coords}
    return xr.Dataset(stored, coords, _stored_attrs(dataset.attrs))


def _stored(variable: xr.Variable) -> xr.Variable:
    values = variable.values
    if values.dtype == object:
        if pd.api.types.infer_dtype(values.ravel(), skipna=False) in ("integer", "floating", "boolean"):
            values = np.array(values.tolist())
        else:
            values = np.where(pd.isna(values), "", np.frompyfunc(str, 1, 1)(values))
    return xr.Variable(tuple(map(_escape, variable.dims)), values, _stored_attrs(variable.attrs))


def _restored_dataset(stored: xr.Dataset, has_gaps: bool = True) -> xr.Dataset:
    """If it `has_gaps`, an empty text stands for a missing label."""
    variables = {}
    for name, variable in stored.variables.items():
        restored = variable.to_base_variable()
        if has_gaps and variable.dtype.kind in "OUT" and variable.dims != (name,):
            values = variable.values.astype(object)
            values[values == ""] = np.nan
            restored = xr.Variable(variable.dims, values)
        restored.dims, restored.attrs = tuple(map(_unescape, variable.dims)), _restored_attrs(variable.attrs)
        restored.encoding = {}
        variables[_unescape(name)] = restored
    coords = {_unescape(name): variables.pop(_unescape(name)) for name in stored.coords}
    return xr.Dataset(variables, coords, _restored_attrs(stored.attrs))


def _stored_attrs(attrs: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    """Anything but one number or one text is stored as JSON, so a list of one label stays a list."""
    named = {_attribute_name(key, value): value for key, value in attrs.items()}
    as_json = {key: _json(value) for key, value in named.items() if not _is_native(value)}
    return {**named, **as_json, **({_JSON_ATTRIBUTES: json.dumps(list(as_json))} if as_json else {})}


def _attribute_name(key: Hashable, value: Any) -> Hashable:
    name = _escape(key)
    read_as_dates = name == "units" and "since" in str(value)
    if read_as_dates or _RESERVED_ATTRIBUTE.fullmatch(name):
        return _percent_encoded(name[0]) + name[1:]
    return name


def _is_native(value: Any) -> bool:
    if isinstance(value, str):
        return not _UNSAFE_IN_TEXT.search(value)
    return isinstance(value, float | np.number) or (type(value) is int and abs(value) < 2**63)


def _json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=_plain)
    return json.dumps(value, default=_plain) if _UNSAFE_IN_TEXT.search(text) else text


def _restored_attrs(attrs: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    restored = {key: value.item() if isinstance(value, np.number) else value for key, value in attrs.items()}
    for key in json.loads(restored.pop(_JSON_ATTRIBUTES, "[]")):
        restored[key] = json.loads(restored[key])
    return {_unescape(key): value for key, value in restored.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
