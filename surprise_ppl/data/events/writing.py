"""`write_events`: regressors for fMRI and EEG."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.events.collinearity import collinearity, warn_if_collinear
from surprise_ppl.data.events.columns import events_of
from surprise_ppl.data.events.naming import entity_columns, file_names
from surprise_ppl.data.events.parameters import model_of
from surprise_ppl.data.events.sidecars import describe_folder, require_writable, write_sidecar
from surprise_ppl.data.names import TRIAL
from surprise_ppl.data.tsv import write_frame
from surprise_ppl.errors import InputError, listed


def write_events(
    result: xr.Dataset,
    path: str | PathLike[str],
    *,
    onset: Any = None,
    duration: Any = None,
    subject: Any = None,
    session: Any = None,
    task: Any = None,
    run: Any = None,
    desc: str | None = None,
    datatype: str | None = None,
    overwrite: bool = False,
) -> xr.Dataset:
    """Writes each trial's outputs as BIDS events: a table and a JSON sidecar for each subject and run.

    Args:
        result: of `sp.observe`, with one value of each swept parameter selected.
        path: a folder, or a file ending in .tsv if there is one sequence.
        onset, duration: in seconds, as a column's name, an array or (for duration) a number. By default,
            the data's columns of those names.
        subject, session, task, run: a label, or the column that holds it, where the data do not say.
        desc: a label that is added to every name, so that several models can share a folder.
        datatype: the folder under each subject, such as "func". By default that of the data, or "beh".
        overwrite: whether to replace files that an earlier call wrote. No other file is ever replaced.

    Returns:
        For each `file`, the `correlation` of each pair of measures and each measure's `vif`.
    """
    entities = {"subject": subject, "session": session, "task": task, "run": run}
    dims = _row_dims(result, entities)
    target = Path(path).expanduser()
    single = target.suffix == ".tsv"
    in_names = set() if single else set(entity_columns(result, entities).values())
    events = events_of(result, dims, {"onset": onset, "duration": duration}, in_names)
    if events.table.empty:
        raise InputError("The result has no trials to write.")
    if single:
        folder, names = target.parent, pd.Series(target.name, events.table.index)
    else:
        folder, names = target, file_names(result, events.positions, entities | {"desc": desc}, datatype)
    table = _without_infinities(events.table, list(events.measures))

    # Everything that can be refused is, before the first file is written.
    files = {}
    for name, rows in table.groupby(names, sort=False):
        positions = events.positions.loc[rows.index]
        position = _one_sequence(result, positions.drop(columns=TRIAL), str(name))
        _check_times(rows, positions[TRIAL], str(name))
        require_writable(folder / str(name), overwrite)
        files[folder / str(name)] = rows, model_of(result, position)

    reports = []
    for file, (rows, model) in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError, NotADirectoryError:
            raise InputError(f"Cannot make the folder {file.parent}: a file is in its way.") from None
        reports.append(collinearity(rows[list(events.measures)].select_dtypes("number").astype(float)))
        write_frame(rows, file)
        write_sidecar(file, events.described, model, reports[-1])
    if not single:
        describe_folder(folder)
    report = xr.concat(reports, pd.Index(list(map(str, files)), name="file", dtype=object))
    warn_if_collinear(report, events.measures)
    return report


def _row_dims(result: Any, entities: dict[str, Any]) -> list[str]:
    """The dimensions that come before `trial`, or name files, and then `trial`. Others are of vectors."""
    if not isinstance(result, xr.Dataset):
        advice = "Choose outputs with two brackets, as in result[['shannon']]."
        raise InputError(
            f"Expected a Dataset from sp.observe, not a {type(result).__name__}. "
            + (advice if isinstance(result, xr.DataArray) else "From a sweep, take one job's Dataset.")
        )
    outputs = [array.dims for array in result.data_vars.values()]
    if not outputs or not all(TRIAL in own for own in outputs):
        raise InputError("Events need outputs for each trial. Use sp.observe, and keep only such variables.")
    if not {"model", "rule"} <= result.attrs.keys():
        raise InputError(
            "The result does not say which observer and rule made it. Give what sp.observe returned, or copy "
            "its attributes with .assign_attrs(result.attrs)."
        )
    leading = [dim for own in outputs for dim in own[: own.index(TRIAL)]]
    naming = [dim for name in entity_columns(result, entities).values() for dim in result[name].dims]
    dims = [str(dim) for dim in dict.fromkeys([*leading, *naming]) if dim != TRIAL]
    of_data = {dim for array in result.coords.values() if TRIAL in array.dims for dim in array.dims}
    for dim in dims:
        if result.sizes[dim] > 1 and dim not in {*of_data, *naming}:
            raise InputError(f"The result has {result.sizes[dim]} values of {dim!r}. {_select(result, dim)}")
    return [*dims, TRIAL]


def _select(result: xr.Dataset, dim: str) -> str:
    return f"Select one first, as in result.sel({dim}={result[dim].values.tolist()[0]!r})."


def _one_sequence(result: xr.Dataset, positions: pd.DataFrame, name: str) -> dict[str, int]:
    for dim in positions.columns[positions.nunique() > 1]:
        fix = "write to a folder" if "/" not in name else f"name it as an entity, as in run={dim!r}"
        raise InputError(f"{name} would hold several values of {dim!r}. {_select(result, dim)} Or {fix}.")
    return {dim: int(positions[dim].iloc[0]) for dim in positions}


def _check_times(rows: pd.DataFrame, trials: pd.Series, name: str) -> None:
    onset, duration = rows["onset"], rows["duration"]
    faults = {
        "has no onset. Give it one with onset=, or leave the trial out": ~np.isfinite(onset),
        "begins before the last. If a run starts there, name its column with run=": onset.diff() < 0,
        "has a duration that is negative or infinite": (duration < 0) | np.isinf(duration),
    }
    for fault, where in faults.items():
        if where.any():
            raise InputError(f"{name}: trial {trials[where].iloc[0]} {fault}.")


def _without_infinities(table: pd.DataFrame, measures: list[str]) -> pd.DataFrame:
    infinite = np.isinf(table[measures].select_dtypes(float))
    if (count := int(infinite.sum().sum())) > 0:
        names = listed(infinite.columns[infinite.any()])
        warnings.warn(
            f"{count} infinite values of {names} are written as n/a, as BIDS has none.", stacklevel=3
        )
    return table.assign(**{name: table[name].mask(infinite[name]) for name in infinite})
