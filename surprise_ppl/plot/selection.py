"""Choosing the part of a result that one figure shows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.data.names import PADDING, TRIAL, as_list
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.plot.style import COLOURS, short_text

WINDOW = 300
_MOST_DRAWN = 5000
_MOST_OVERLAID_UNASKED = 4


@dataclass(frozen=True)
class Selection:
    """The sequence that a figure shows, with a named layer for each overlaid value or one unnamed layer."""

    layers: list[tuple[str, xr.Dataset]]
    caption: str

    @property
    def first(self) -> xr.Dataset:
        return self.layers[0][1]

    @property
    def period(self) -> float | None:
        """The period of a result about angles, if all the layers share it."""
        periods = [period.values for _, layer in self.layers if (period := period_of(layer)) is not None]
        distinct = np.unique(periods)
        return float(distinct[0]) if len(distinct) == 1 else None


def outer_dims(result: xr.Dataset) -> tuple[list[str], list[str]]:
    """The swept dimensions, and those that tell sequences apart."""
    dims = next(output.dims for output in result.data_vars.values() if TRIAL in output.dims)
    of_data = {dim for column in result.coords.values() if TRIAL in column.dims for dim in column.dims}
    outer = [str(dim) for dim in dims[: dims.index(TRIAL)]]
    return [dim for dim in outer if dim not in of_data], [dim for dim in outer if dim in of_data]


def select(result: xr.Dataset, selection: Mapping[str, Any]) -> Selection:
    if not isinstance(result, xr.Dataset) or "observation" not in result.attrs:
        raise InputError(
            "sp.plot takes the Dataset that sp.observe returns, with its attributes. From a sweep, take one "
            "job's Dataset. Other results have their own figures, such as sp.plot.plot_fit and plot_gaze."
        )
    result = result.drop_vars([name for name, output in result.data_vars.items() if TRIAL not in output.dims])
    if not result.data_vars or not all(result.sizes.values()):
        raise InputError("The result has no trials to plot.")
    swept, sequences = outer_dims(result)
    chosen = {dim: _positions(result, dim, wanted) for dim, wanted in selection.items() if dim != TRIAL}
    notes = [
        f"{name} {short_text(value.item())}"
        for name, value in result.coords.items()
        if not value.ndim and name != PADDING
    ]

    position = _sequence(result, sequences, chosen)
    overlaid = _overlaid(result, swept, chosen)
    position |= {dim: chosen.get(dim, [0])[0] for dim in swept if dim not in overlaid}
    notes += [
        f"{dim} {short_text(result[dim].values[at])}"
        + (f" (of {result.sizes[dim]})" if dim not in chosen and result.sizes[dim] > 1 else "")
        for dim, at in position.items()
    ]
    notes += [
        f"{len(positions)} of {result.sizes[dim]} values of {dim}"
        for dim, positions in overlaid.items()
        if len(positions) < result.sizes[dim]
    ]
    shown, window = _window(result.isel({**chosen, **overlaid, **position}), selection.get(TRIAL))
    layers = [
        (f"{dim} = {short_text(value)}", shown.isel({dim: at}))
        for dim in overlaid
        for at, value in enumerate(shown[dim].values)
    ]
    return Selection(layers or [("", shown)], ", ".join(notes + window))


def first_sequence(data: xr.Dataset, dims: list[str], labels: Mapping[str, Any]) -> dict[str, int]:
    """The position of the first sequence that has these labels, and trials."""
    return _sequence(data, dims, {dim: _positions(data, dim, label) for dim, label in labels.items()})


def _positions(result: xr.Dataset, dim: str, wanted: Any) -> list[int]:
    if dim not in result.dims:
        raise InputError(f"The result has no dimension {dim!r}. {suggest(dim, result.dims)}")
    labels = result[dim].values.tolist()
    positions = []
    for value in as_list(np.asarray(wanted, object).tolist()) or [None]:
        found = [at for at, label in enumerate(labels) if _same(label, value)]
        if not found:
            raise InputError(f"The result has no {dim} {value!r}. It has {listed(labels)}.")
        positions.append(found[0])
    return positions


def _same(label: Any, value: Any) -> bool:
    both_floats = isinstance(label, float) and isinstance(value, float)
    return math.isclose(label, value) if both_floats else label == value


def _sequence(result: xr.Dataset, dims: list[str], chosen: Mapping[str, list[int]]) -> dict[str, int]:
    """The position of the first sequence that fits the choice and has trials."""
    if several := [dim for dim in dims if len(chosen.get(dim, [])) > 1]:
        raise InputError(f"A figure shows one sequence, so choose one {several[0]}.")
    fixed = {dim: chosen[dim][0] for dim in dims if dim in chosen}
    position = dict.fromkeys(dims, 0) | fixed
    if PADDING not in result.coords:
        return position
    present = ~result[PADDING].isel(fixed, missing_dims="ignore").all(TRIAL)
    if not present.any():
        place = ", ".join(f"{dim} {result[dim].values[at]}" for dim, at in fixed.items())
        raise InputError(f"There are no trials for {place or 'this sequence'}.")
    first = np.unravel_index(present.values.argmax(), present.shape)
    return position | {str(dim): int(at) for dim, at in zip(present.dims, first, strict=True)}


def _overlaid(result: xr.Dataset, swept: list[str], chosen: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """Choose at most one swept dimension to overlay, and the positions along it."""
    if asked := {dim: chosen[dim] for dim in swept if len(chosen.get(dim, [])) > 1}:
        if len(asked) > 1 or any(len(positions) > len(COLOURS) for positions in asked.values()):
            raise InputError(f"A figure overlays up to {len(COLOURS)} values of one swept parameter.")
        return asked
    for dim in swept:
        if dim not in chosen and (size := result.sizes[dim]) > 1:
            return {dim: list(range(size)) if size <= _MOST_OVERLAID_UNASKED else [0, size // 2, size - 1]}
    return {}


def _window(sequence: xr.Dataset, wanted: Any) -> tuple[xr.Dataset, list[str]]:
    if PADDING in sequence.coords:
        sequence = sequence.isel({TRIAL: ~sequence[PADDING].values})
    if not (wanted is None or isinstance(wanted, slice)):
        raise InputError(f"`trial` must be a slice, such as slice(100, 300), not {wanted!r}.")
    shown = sequence.isel({TRIAL: slice(WINDOW)}) if wanted is None else sequence.sel({TRIAL: wanted})
    trials, length = shown[TRIAL].values, sequence.sizes[TRIAL]
    if not len(trials):
        raise InputError(f"trial={wanted} holds none of the sequence's {length:,} trials.")
    step = math.ceil(len(trials) / _MOST_DRAWN)
    notes = [f"trials {trials[0]}–{trials[-1]} of {length:,}"] if len(trials) < length else []
    notes += [f"thinned to one trial in {step}"] if step > 1 else []
    return shown.isel({TRIAL: slice(None, None, step)}), notes


def period_of(result: xr.Dataset) -> xr.DataArray | None:
    """The size of a full turn, if the result is from the built-in observer of angles."""
    if result.attrs.get("model") != "von_mises" or "argument_period" not in result.attrs:
        return None
    for name in ("observer_period", "period"):  # swept, or a column
        if name in result.coords:
            return result[name].reset_coords(drop=True)
    return xr.DataArray(float(result.attrs["argument_period"].partition(": ")[2]))


def unwrapped_copies(angles: np.ndarray, period: float) -> list[np.ndarray]:
    """Copies of the unwrapped angles, a period apart, so that no line jumps across the panel."""
    finite = np.isfinite(angles)
    if not finite.any():
        return [angles]
    whole = np.full_like(angles, np.nan)
    whole[finite] = np.unwrap(angles[finite], period=period)
    turns = np.floor(whole[finite] / period).astype(int)
    return [whole - turn * period for turn in range(turns.min() - 1, turns.max() + 2)]
