"""The JSON beside each events file, which also proves that this package wrote the file."""

import hashlib
import json
import math
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.errors import InputError

_NAME = "surprise-ppl"
_CHECKSUM = "EventsSHA256"


def write_sidecar(events: Path, columns: dict[str, Any], model: dict[str, Any], report: xr.Dataset) -> None:
    collinearity = {
        "Description": "Pearson's r and variance inflation factors over trials, before any convolution",
        "Trials": report["trials"].item(),
        "Correlation": report["correlation"].round(6).to_pandas().to_dict(),
        "VIF": report["vif"].round(4).to_pandas().to_dict(),
    }
    about = {"Model": model, "Collinearity": collinearity, **_generated_by(), _CHECKSUM: _checksum(events)}
    _write_json(events.with_suffix(".json"), columns | about)


def describe_folder(folder: Path) -> None:
    """Marks the folder as a BIDS derivative, unless it already says what it is."""
    if not os.path.lexists(file := folder / "dataset_description.json"):
        about = {"Name": "Surprise regressors", "BIDSVersion": "1.10.0", "DatasetType": "derivative"}
        _write_json(file, about | _generated_by())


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
