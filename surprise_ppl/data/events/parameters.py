"""The observer and the rule behind one file, with the values that their parameters had for it."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError

_SETTING = re.compile(r"(\w+)=(\[.*?\]|<.*?>|[^,]+)")
_ARGUMENT = "argument_"
_COPIED = {"engine": "Engine", "reference": "Reference", "units": "Units"}


def model_of(result: xr.Dataset, position: Mapping[str, int]) -> dict[str, Any]:
    """`position` is the file's place along each dimension that tells sequences apart."""
    rule, _, settings = result.attrs["rule"].removesuffix(")").partition("(")
    of_rule = {
        name: _value(result, "rule", name, text, position) for name, text in _SETTING.findall(settings)
    }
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
