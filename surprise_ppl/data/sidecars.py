"""The JSON beside a BIDS table, which gives its columns' levels and units.

One that this package writes also has the model behind the table, how collinear its measures are, and a
checksum that proves who wrote it.
"""

import ast
import hashlib
import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.files import BIDS_TABLES, inherited_by
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError

_NAME = "surprise-ppl"
_CHECKSUM = "EventsSHA256"
# The keys that are not columns.
OWN_KEYS = ("Description", "Model", "Collinearity", "GeneratedBy", _CHECKSUM)

_SETTING = re.compile(r"(\w+)=(\[.*?\]|<.*?>|[^,]+)")
_ARGUMENT = "argument_"
_COPIED = {"engine": "Engine", "reference": "Reference", "units": "Units"}

# The attribute of a variable that holds each key of a column's entry.
ATTRIBUTES = {"Description": "description", "Units": "units", "Levels": "levels"}

_HIGH = 0.95
_FEWEST_TRIALS = 10  # in fewer, high correlations come by chance
_SINGULAR = 1e-10
_MOST_PAIRS_NAMED = 4


def read_sidecars(table: Path) -> dict[str, dict[str, Any]]:
    """The attributes that a table's sidecars give to each column. The nearest entry for a column wins."""
    if not table.name.endswith(("events.tsv", "participants.tsv", *BIDS_TABLES)):
        return {}
    described: dict[str, dict[str, Any]] = {}
    for file in inherited_by(table.with_suffix(".json")):
        try:
            content = json.loads(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            warnings.warn(
                f"{file} is not readable, so its levels and units are ignored: {error}", stacklevel=2
            )
            continue
        for column, entry in content.items() if isinstance(content, dict) else ():
            if isinstance(entry, dict) and column not in described:
                described[column] = {
                    name: entry[key]
                    for key, name in ATTRIBUTES.items()
                    if isinstance(entry.get(key), dict if key == "Levels" else str)
                }
    return described


def write_sidecar(events: Path, columns: dict[str, Any], model: dict[str, Any], report: xr.Dataset) -> None:
    collinearity = {
        "Description": "Pearson's r and variance inflation factors over trials, before any convolution",
        "Trials": report["trials"].item(),
        "Correlation": report["correlation"].round(6).to_pandas().to_dict(),
        "VIF": report["vif"].round(4).to_pandas().to_dict(),
    }
    about = {"Model": model, "Collinearity": collinearity, **_generated_by(), _CHECKSUM: _checksum(events)}
    _write_json(events.with_suffix(".json"), {"Description": "Surprise on each trial"} | columns | about)


def describe_folder(folder: Path, names: list[str]) -> None:
    """Marks the folder as a BIDS derivative, unless it already says what it is."""
    if not os.path.lexists(file := folder / "dataset_description.json"):
        about = {"Name": "Surprise regressors", "BIDSVersion": "1.10.0", "DatasetType": "derivative"}
        _write_json(file, about | _generated_by())
    # BIDS 1.11 allows `desc` on derived events of every datatype but func.
    beyond = any(re.search("/func/.*_desc-", name) for name in names)
    if beyond and not os.path.lexists(file := folder / ".bidsignore"):
        file.write_text("sub-*/func/*_desc-*\nsub-*/ses-*/func/*_desc-*\n", encoding="utf-8")


def require_writable(events: Path, overwrite: bool) -> None:
    # A link counts though its target is absent, as in a DataLad dataset whose files were not fetched.
    taken = [file for file in (events, events.with_suffix(".json")) if os.path.lexists(file)]
    if taken and not _is_ours(events):
        raise InputError(
            f"{taken[0]} exists, and is not as write_events left it, so it is never overwritten. Nothing was "
            "written. Choose another folder, such as derivatives/surprise, or add a label with desc=."
        )
    if taken and not overwrite:
        raise InputError(
            f"{events} is from an earlier write_events. Nothing was written. Give overwrite=True to replace "
            "it, or desc= to keep both."
        )


def _is_ours(events: Path) -> bool:
    try:
        recorded = json.loads(events.with_suffix(".json").read_text(encoding="utf-8"))[_CHECKSUM]
        return not os.path.lexists(events) or recorded == _checksum(events)
    except OSError, ValueError, KeyError, TypeError:
        return False


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _generated_by() -> dict[str, Any]:
    return {"GeneratedBy": [{"Name": _NAME, "Version": version(_NAME)}]}


def _write_json(file: Path, content: dict[str, Any]) -> None:
    with replacing(file) as temporary:
        text = json.dumps(_strict(content), indent=2, ensure_ascii=False, default=str)
        temporary.write_text(text + "\n", encoding="utf-8")


def _strict(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {key: _strict(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(own) for own in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "n/a" if math.isnan(value) else str(value)
    return value


def model_of(result: xr.Dataset, position: Mapping[str, int]) -> dict[str, Any]:
    """`position` is the file's place along each dimension that tells sequences apart."""
    rule, _, settings = result.attrs["rule"].removesuffix(")").partition("(")
    owner = "learner" if result.attrs.get("engine") == "learner" else "rule"
    of_rule = {name: _value(result, owner, name, text, position) for name, text in _SETTING.findall(settings)}
    of_observer, from_data = {}, {}
    for key, text in result.attrs.items():
        if key.startswith(_ARGUMENT):
            name, (origin, _, value) = key.removeprefix(_ARGUMENT), text.partition(": ")
            if origin == "params":
                of_observer[name] = _value(result, "observer", name, value, position)
            elif origin == "default":
                of_observer[name] = _literal(value)
            else:
                from_data[name] = value or text
    return {
        "Observer": {"Name": result.attrs["model"], "Parameters": of_observer, "Columns": from_data},
        "Rule": {"Name": rule, "Parameters": of_rule},
        **{label: result.attrs[key] for key, label in _COPIED.items() if key in result.attrs},
    }


def _value(result: xr.Dataset, owner: str, name: str, text: str, position: Mapping[str, int]) -> Any:
    """A parameter with several values has them in a coordinate, with a prefix if its own name was taken."""
    for key in (f"{owner}_{name}", name) if text.startswith(("[", "<")) else ():
        if key in result.coords and TRIAL not in result[key].dims:
            return result[key].isel(position, missing_dims="ignore").values.tolist()
    # For the observer, a list without a coordinate is a vector that was held fixed.
    if text.startswith("<by ") or (text.startswith("[") and owner == "rule"):
        raise InputError(
            f"The sidecar needs the value of {name}, which was {text}, and the result does not hold it. "
            f"Put it back with result.assign_coords({owner}_{name}=...)."
        )
    return _literal(text)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text


class CollinearityWarning(UserWarning):
    """Two measures are so alike that a regression cannot tell their effects apart."""


def collinearity(measures: pd.DataFrame) -> xr.Dataset:
    """Over the trials that have every measure. A constant or empty column has neither statistic."""
    complete = measures.dropna(axis=1, how="all").dropna()
    varying = complete.loc[:, complete.std() > 1e-12 * complete.abs().max()]
    correlation = varying.corr()
    # A factor is an entry on the inverse's diagonal. This form spares columns outside an exact dependence.
    values, vectors = np.linalg.eigh(correlation.to_numpy())
    involved = vectors**2 @ (values < _SINGULAR) > _SINGULAR
    factors = np.where(
        involved, np.inf, vectors**2 @ np.where(values < _SINGULAR, 0, 1 / np.maximum(values, _SINGULAR))
    )
    names = list(measures)
    return xr.Dataset(
        {
            "correlation": (
                ("measure", "versus"),
                correlation.reindex(index=names, columns=names).to_numpy(float),
            ),
            "vif": ("measure", pd.Series(factors, varying.columns).reindex(names).to_numpy(float)),
            "trials": len(complete),
        },
        {"measure": names, "versus": names},
    )


def warn_if_collinear(report: xr.Dataset, outputs: Mapping[str, str]) -> None:
    """The elements of one output, such as the probabilities of two classes, are expected to be."""
    names = report["measure"].values.tolist()
    correlations = report["correlation"].values[report["trials"].values >= _FEWEST_TRIALS]
    high = (np.abs(correlations) > _HIGH).sum(axis=0)
    pairs = [
        (a, b)
        for a, b in combinations(range(len(names)), 2)
        if high[a, b] and outputs[names[a]] != outputs[names[b]]
    ]
    if not pairs:
        return
    pairs.sort(key=lambda pair: -high[pair])
    named = [
        f"{names[a]} and {names[b]} in {high[a, b]} of {report.sizes['file']} files "
        f"(median r = {np.nanmedian(correlations[:, a, b]):.3f})"
        for a, b in pairs[:_MOST_PAIRS_NAMED]
    ]
    more = f"; and {len(pairs) - len(named)} more pairs" if len(pairs) > len(named) else ""
    warnings.warn(
        f"Measures correlate above {_HIGH}: {'; '.join(named)}{more}. One regression cannot tell their "
        "effects apart: fit a model for each, and compare the models.",
        CollinearityWarning,
        stacklevel=3,
    )
