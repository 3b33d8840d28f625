"""Turning a fault that the compiled scan found into a message."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from surprise_ppl.drivers.scan import Faults
from surprise_ppl.errors import InputError
from surprise_ppl.model.trial import Fault

_MOST_VALUES_SHOWN = 8


class Occurrence(NamedTuple):
    lane: int
    trial: int | None  # None for a fault in the prior
    fault: Fault


def first_fault(faults: Faults) -> Occurrence | None:
    """Codes are (lanes,) for the prior, and otherwise (trials, lanes)."""
    codes = np.asarray(faults.codes).T
    if not codes.any():
        return None
    lane, *trial = (int(index) for index in np.argwhere(codes)[0])
    return Occurrence(lane, trial[0] if trial else None, faults.kinds[codes[lane, *trial] - 1])


def fault_error(fault: Fault, place: Iterable[str], values: Mapping[str, Any]) -> InputError:
    """The cause, the values that show it, and the place."""
    shown = ", ".join(f"{name} = {_shown(values[name])}" for name in fault.arguments)
    where = ", ".join(place)
    found = f" Found {shown}" if shown else " This happens" if where else ""
    return InputError(f"{fault.cause}.{found}{f' at {where}' if where else ''}{'.' if found else ''}")


def _shown(value: Any) -> str:
    formatter: Any = {"float_kind": "{:.12g}".format}
    text = np.array2string(
        np.asarray(value, float), threshold=_MOST_VALUES_SHOWN, separator=", ", formatter=formatter
    )
    return text.replace("\n", "")
