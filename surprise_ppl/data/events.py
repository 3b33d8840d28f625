"""`write_events`: a result's outputs as BIDS events files, which are regressors for fMRI and EEG."""

import re
import warnings
from collections.abc import Mapping
from itertools import product
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data import sidecars
from surprise_ppl.data.arrays import encode
from surprise_ppl.data.cells import meaning, spell
from surprise_ppl.data.files import MAIN_ENTITIES, entities_in
from surprise_ppl.data.names import PADDING, SOURCE_FILE, SOURCE_ROW, TRIAL, find_column, fold, free_name
from surprise_ppl.data.writing import to_frame, write_frame
from surprise_ppl.errors import InputError, listed

_MOST_MEASURES = 256
_TIMING = {
    "onset": "a column's name, or an array with a time for each trial",
    "duration": "a column's name, or a number (0 for an impulse)",
}
_SHORT = {"subject": "sub", "session": "ses"}
_ORDER = ("subject", "session", "task", "tracksys", "acq", "ce", "rec", "dir", "run", "recording", "desc")
_DATATYPES = ("func", "eeg", "meg", "ieeg", "nirs", "beh")
# What `read_trials` fills in for a file whose name lacks an entity that other files have.
_ABSENT = "none"
# A sign before a word or a number, as in +reward, is a label. Anything more could compute in a spreadsheet.
_FORMULA = re.compile(r"=|[+@-](?![\w .,%$€£+-]*$)")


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
    real = ~result[PADDING].variable.astype(bool) if PADDING in result.coords else xr.Variable((), True)
    places = pd.DataFrame(
        np.argwhere(real.set_dims({dim: result.sizes[dim] for dim in dims}).values), columns=dims
    )
    if places.empty:
        raise InputError("The result has no trials to write.")
    in_names = {} if single else _entity_columns(result, entities)
    if single:
        folder, names = target.parent, pd.Series(target.name, places.index)
    else:
        folder, names = target, _file_names(result, places, entities | {"desc": desc}, datatype)
    if "task" in in_names:
        # The table's own column of tasks stays, unless the files' names repeat it.
        tasks = map(spell, _at_rows(result[in_names["task"]].variable, places))
        if not all(f"_task-{task}_" in name for task, name in zip(tasks, names, strict=True)):
            del in_names["task"]
    events = _events_of(result, places, {"onset": onset, "duration": duration}, set(in_names.values()))
    table = _without_infinities(events.table, list(events.measures))

    # Everything that can be refused is, before the first file is written.
    files = {}
    for name, rows in table.groupby(names, sort=False):
        positions = places.loc[rows.index]
        position = _one_sequence(result, positions.drop(columns=TRIAL), str(name))
        rows = _in_order_of_onset(rows, positions[TRIAL], str(name))
        sidecars.require_writable(folder / str(name), overwrite)
        files[folder / str(name)] = rows, sidecars.model_of(result, position)

    reports = []
    for file, (rows, model) in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError, NotADirectoryError:
            raise InputError(f"Cannot make the folder {file.parent}: a file is in its way.") from None
        reports.append(
            sidecars.collinearity(rows[list(events.measures)].select_dtypes("number").astype(float))
        )
        write_frame(rows, file, _text_cell)
        sidecars.write_sidecar(file, events.described, model, reports[-1])
    if not single:
        sidecars.describe_folder(folder, names.unique().tolist())
    report = xr.concat(reports, pd.Index(list(map(str, files)), name="file", dtype=object))
    sidecars.warn_if_collinear(report, events.measures)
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
    naming = [dim for name in _entity_columns(result, entities).values() for dim in result[name].dims]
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


def _in_order_of_onset(rows: pd.DataFrame, trials: pd.Series, name: str) -> pd.DataFrame:
    """A trial without an onset stays after the one before it."""
    onset, duration = rows["onset"], rows["duration"]
    known = onset.ffill()
    falls = known.diff() < 0
    parts = rows[[key for key in rows if re.search("block|run|session", fold(key))]].astype(str)
    new_part = parts.ne(parts.shift()).iloc[1:].eq(falls.iloc[1:], axis=0).all().any()
    restarts = falls & (new_part | (known == known.bfill().iloc[0]) & (falls.sum() * 5 <= len(rows)))
    # Blocks that are only out of order do not overlap in time.
    restarts &= known[::-1].cummax()[::-1] > known.cummin().shift()
    faults = {
        "has an infinite onset": np.isinf(onset),
        "begins before the last, as if the clock started again. Name the column of runs with run=": restarts,
        "has a duration that is negative or infinite": (duration < 0) | np.isinf(duration),
    }
    for fault, where in faults.items():
        if where.any():
            raise InputError(f"{name}: trial {trials[where].iloc[0]} {fault}.")
    return rows.loc[known.sort_values(kind="stable", na_position="first").index]


def _text_cell(text: str) -> str:
    """BIDS has a row on each line and a cell between tabs, whatever the quotation marks."""
    text = text.replace("\t", r"\t").replace("\r", r"\r").replace("\n", r"\n")
    if _FORMULA.match(text.lstrip()):
        return "'" + text
    return '"' + text.replace('"', '""') + '"' if text.startswith('"') else text or "n/a"


def _without_infinities(table: pd.DataFrame, measures: list[str]) -> pd.DataFrame:
    infinite = np.isinf(table[measures].select_dtypes(float))
    if (count := int(infinite.sum().sum())) > 0:
        names = listed(infinite.columns[infinite.any()])
        warnings.warn(
            f"{count} infinite values of {names} are written as n/a, as BIDS has none.", stacklevel=3
        )
    return table.assign(**{name: table[name].mask(infinite[name]) for name in infinite})


class Events(NamedTuple):
    table: pd.DataFrame  # a row for each trial that is not padding
    described: dict[str, dict[str, Any]]  # the sidecar's entry for each column
    measures: dict[str, str]  # the output behind each column that holds one


def _events_of(
    result: xr.Dataset, positions: pd.DataFrame, timing: dict[str, Any], in_names: set[str]
) -> Events:
    """`positions` has each row's index along each dimension. The columns `in_names` are left out."""
    dims = list(positions)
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
            taken = {*columns, *outputs, *sidecars.OWN_KEYS, *_unmet(name, element)}
            name = free_name(name, taken) if name in taken else name
            words = "The trial's line in its source" if key == SOURCE_ROW else f"The data's {own!r}{which}"
            columns[name], described[name] = element, {"Description": words}
    for name, (element, about) in outputs.items():
        columns[name], described[name] = element, about

    # One flat dimension, so that no column's name can clash with that of a dimension.
    flat = {
        f"_{at}": (TRIAL, _at_rows(column, positions), column.attrs)
        for at, column in enumerate(columns.values())
    }
    table = to_frame(xr.Dataset(flat)).drop(columns=TRIAL).set_axis(list(columns), axis=1)
    flags = table.select_dtypes(["bool", "boolean"])
    return Events(table.astype(dict.fromkeys(flags, "Int64")), described, measures)


def _at_rows(variable: xr.Variable, positions: pd.DataFrame) -> np.ndarray:
    values = variable.values[tuple(positions[dim].to_numpy() for dim in variable.dims)]
    return np.broadcast_to(values, len(positions))


def _column_named(result: xr.Dataset, name: str) -> xr.DataArray:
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


def _unmet(name: str, values: xr.Variable) -> list[str]:
    """The name, if BIDS asks of such a column what this one cannot give: files, a schema or numbers."""
    needs_more = name in ("stim_file", "HED") and bool(values.notnull().any())
    return [name] if needs_more or (name == "response_time" and values.dtype.kind not in "iuf") else []


def _distinct(name: str, taken: set[str]) -> str:
    return _distinct(f"{name}_", taken) if name in taken else name


def _seconds(result: xr.Dataset, name: str, given: Any, sizes: dict[str, int]) -> xr.Variable:
    if given is None or isinstance(given, str):
        try:
            array = _column_named(result, given or name)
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


def _entity_columns(result: xr.Dataset, given: Mapping[str, Any]) -> dict[str, str]:
    """The result's column for each entity that has one."""
    by_folded = {fold(name): str(name) for name in (*result.dims, *result.coords)}
    wanted = {entity: entity if value is None else value for entity, value in given.items()}
    found = {entity: by_folded[fold(name)] for entity, name in wanted.items() if fold(name) in by_folded}
    # A task may share its name with a column, as in task="reward". A column of tasks seldom changes.
    if given.get("task") is not None and "task" in found and TRIAL in (task := result[found["task"]]).dims:
        rows = task.transpose(..., TRIAL).values.reshape(-1, task.sizes[TRIAL])
        own = [pd.Series(row).dropna() for row in rows]
        changes = any(row.ne(row.shift()).sum() > min(row.nunique(), max(len(row) // 2, 1)) for row in own)
        if "task" not in fold(task.name) and (changes or task.dtype.kind not in "OUT"):
            del found["task"]
    return found


def _file_names(
    result: xr.Dataset, positions: pd.DataFrame, given: Mapping[str, Any], datatype: str | None
) -> pd.Series:
    """Each row's path within the folder. Names follow those of the files that the trials came from."""
    if datatype not in (None, *_DATATYPES):
        raise InputError(f"`datatype` must be one of {listed(_DATATYPES)}, not {datatype!r}.")
    columns = _entity_columns(result, {entity: given[entity] for entity in given if entity != "desc"})
    rows = pd.DataFrame(
        {entity: _at_rows(result[name].variable, positions) for entity, name in columns.items()},
        positions.index,
    )
    known = SOURCE_FILE in result.coords
    rows[SOURCE_FILE] = (
        _at_rows(result[SOURCE_FILE].variable, positions) if known else result.attrs.get("source", "")
    )
    groups = rows.groupby(list(rows), sort=False, dropna=False)
    spellings: dict[tuple[str, str], str] = {}
    names = []
    for row in groups.head(1).to_dict("records"):
        source = str(row.pop(SOURCE_FILE))
        # From the root, so that the folders above a relative path lend it no entities.
        path = Path("/", "" if re.search(r"[*?\[]|, ", source) else source)
        labels = _labels(
            entities_in(path), {str(entity): spell(label) for entity, label in row.items()}, given
        )
        labels = {entity: _checked(entity, label, spellings) for entity, label in labels.items()}
        names.append(
            _path(labels, datatype or (path.parent.name if path.parent.name in _DATATYPES else "beh"))
        )
    return pd.Series(names).take(groups.ngroup().to_numpy()).set_axis(positions.index)


def _labels(in_source: dict[str, str], in_row: dict[str, str], given: Mapping[str, Any]) -> dict[str, str]:
    labels = dict(in_source)
    for entity, label in in_row.items():
        if given[entity] is None and in_source:
            filled_in = entity not in in_source and label == ("1" if entity == "run" else _ABSENT)
            # The source's spelling, such as run-01, is that of the images.
            same = entity in in_source and (
                entity not in MAIN_ENTITIES or meaning(label) == meaning(in_source[entity])
            )
            if filled_in or same:
                continue
        labels[entity] = label
    labels |= {
        entity: spell(value) for entity, value in given.items() if value is not None and entity not in in_row
    }
    for entity in ("subject", "task"):
        if entity not in labels:
            raise InputError(
                f"A BIDS name needs a {entity}, and the result has none. Give {entity}= a label or a "
                "column's name, or write one sequence to a path that ends in .tsv."
            )
    return labels


def _checked(entity: str, label: str, spellings: dict[tuple[str, str], str]) -> str:
    bare = label if entity == "task" else re.sub(f"^{_SHORT.get(entity, entity)}[-_]", "", label)
    plain = re.sub("[^0-9A-Za-z+]", "", bare)
    if entity == "task" and plain != label:
        raise InputError(
            f"The task {label!r} cannot go in a BIDS name, which takes only letters, digits and +. "
            f"Give it a label with task=, such as task={plain or 'main'!r}."
        )
    if not plain or (entity == "run" and not plain.isdecimal()):
        needs = "a whole number" if entity == "run" else "letters or digits"
        raise InputError(f"The {entity} {label!r} cannot go in a BIDS name, which needs {needs}.")
    if (other := spellings.setdefault((entity, plain.lower()), label)) != label:
        raise InputError(
            f"The {entity}s {other!r} and {label!r} would share the BIDS label {plain!r}. Rename one."
        )
    return plain


def _path(labels: dict[str, str], datatype: str) -> str:
    order = sorted(labels, key=lambda entity: _ORDER.index(entity if entity in _ORDER else "dir"))
    parts = {entity: f"{_SHORT.get(entity, entity)}-{labels[entity]}" for entity in order}
    folders = [parts[entity] for entity in _SHORT if entity in parts]
    return str(PurePosixPath(*folders, datatype, "_".join([*parts.values(), "events.tsv"])))
