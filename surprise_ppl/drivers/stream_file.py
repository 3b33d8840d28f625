"""A saved `Stream`, as JSON. Reading one runs no code."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.drivers.parameters import fixed
from surprise_ppl.engines import Grid, Particles
from surprise_ppl.errors import InputError
from surprise_ppl.rules import Rule
from surprise_ppl.rules.kinds import rules_by_name

_FORMAT_VERSION = 1


class Saved(NamedTuple):
    rule: Rule
    params: Mapping[str, Any]
    options: Mapping[str, Any]
    trials: int
    state: Mapping[str, Any] | None


def write_stream(path: str | PathLike[str], saved: Saved) -> None:
    content = {
        "format_version": _FORMAT_VERSION,
        **saved._asdict(),
        "rule": {"name": type(saved.rule).__name__, "parameters": saved.rule.parameters | saved.rule.options},
        "params": {
            name: {"__fixed__": v.value} if isinstance(v, fixed) else v for name, v in saved.params.items()
        },
    }
    text = json.dumps(content, default=_encode)
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def read_stream(path: str | PathLike[str]) -> Saved:
    rules = rules_by_name()
    try:
        content = json.loads(Path(path).expanduser().read_text(encoding="utf-8"), object_hook=_decode)
        if (version := content.pop("format_version")) <= _FORMAT_VERSION:
            rule = rules[content["rule"]["name"]](**content["rule"]["parameters"])
            return Saved(**{**content, "rule": rule})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} can't be read as a saved Stream: {error}") from None
    raise InputError(f"{path} has format version {version}. Upgrade surprise-ppl to read it.")


def _encode(value: Any) -> Any:
    if isinstance(value, Grid | Particles):
        return {f"__{type(value).__name__}__": asdict(value)}
    if isinstance(value, xr.DataArray | pd.Series):
        return {"__labelled__": xr.DataArray(value).to_dict()}
    if isinstance(value, np.generic):
        return value.item()
    if not (hasattr(value, "shape") or isinstance(value, range)):
        raise InputError(
            f"The setting {value!r} can't be saved. Bind it to the model with functools.partial."
        )
    array = np.asarray(value)
    return {"__array__": array.ravel().tolist(), "shape": array.shape, "dtype": array.dtype.name}


def _decode(content: dict[str, Any]) -> Any:
    for engine in (Grid, Particles):
        if f"__{engine.__name__}__" in content:
            return engine(**content[f"__{engine.__name__}__"])
    if "__labelled__" in content:
        return xr.DataArray.from_dict(content["__labelled__"])
    if "__array__" in content:
        return np.array(content["__array__"], content["dtype"]).reshape(content["shape"])
    return fixed(content["__fixed__"]) if "__fixed__" in content else content
