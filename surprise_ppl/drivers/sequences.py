"""From any form of `data` to the numbers that feed a learner: its columns, its sequences and its labels."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data import encode, fold, from_frame
from surprise_ppl.data.names import PADDING, TRIAL
from surprise_ppl.data.parsing import numbered
from surprise_ppl.data.sequences import require_one_person, require_only_trials
from surprise_ppl.drivers.request import Request, Varying
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.program import Offer, source_of
from surprise_ppl.model.trial import PREVIOUS
from surprise_ppl.plan import Outputs, Plan


def is_table(data: Any) -> bool:
    return isinstance(data, xr.Dataset | pd.DataFrame)


def as_mapping(request: Request, data: Any) -> Mapping[str, Any]:
    """A bare array feeds the model's first argument. A mapping's keys must all be arguments."""
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        raise InputError(f"`data` is the path {str(data)!r}. Read it first, with sp.read_trials.")
    if not isinstance(data, Mapping):
        return {request.first_argument: data}
    request.require_arguments(data, "The data mapping")
    return data


def count_trials(arrays: Mapping[str, Any]) -> int:
    """The common length of the arrays. Single numbers hold for every trial."""
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"The data have unequal numbers of trials: {sizes}.")
    if not any(lengths.values()):
        raise InputError("The data are empty: give an array with at least one trial on its first axis.")
    return max(lengths.values())


def as_dataset(request: Request, data: Any) -> xr.Dataset:
    if isinstance(data, pd.DataFrame):
        dataset = _from_frame(request, data)
    elif isinstance(data, pd.Series) and isinstance(data.index, pd.MultiIndex):
        dataset = _from_frame(request, data.to_frame(request.first_argument))
    elif isinstance(data, xr.Dataset):
        dataset = data
    else:
        dataset = from_mapping(as_mapping(request, data))
    if TRIAL not in dataset.dims:
        raise InputError(
            f"The data need a dimension named 'trial'. They have {listed(dataset.dims) or 'none'}."
        )
    if empty := [dim for dim, size in dataset.sizes.items() if not size]:
        raise InputError(f"The data are empty: dimension {empty[0]!r} has length 0.")
    if "source" in dataset.attrs and dataset.attrs.get("blank_rows") != "missing":
        columns = match_columns(request, dataset)
        if outcome := columns.get("x", columns.get(request.first_argument)):
            needs_pairs = PREVIOUS in request.signature and PREVIOUS not in columns
            require_only_trials(dataset, outcome, needs_pairs=needs_pairs)
    return dataset


def _from_frame(request: Request, frame: pd.DataFrame) -> xr.Dataset:
    """The outer levels of a MultiIndex split the rows into sequences."""
    *outer, inner = frame.index.names
    groups = [f"level_{at}" if name is None else str(name) for at, name in enumerate(outer)]
    frame = frame.rename_axis([*groups, inner])
    dataset = from_frame(frame, groups).assign_attrs(source="DataFrame")
    columns = match_columns(request, dataset)
    require_one_person(
        numbered(frame),
        groups,
        "The DataFrame",
        outcome=columns.get("x", columns.get(request.first_argument, "x")),
        inputs=columns.values(),
        chosen=bool(groups),
        index=frame.index,
    )
    return dataset


def from_mapping(data: Mapping[str, Any]) -> xr.Dataset:
    labelled = {name: value for name, value in data.items() if isinstance(value, xr.DataArray)}
    plain = {name: _variable(name, value) for name, value in data.items() if name not in labelled}
    if not labelled:
        count_trials(plain)
    try:
        return xr.Dataset(
            {**dict(zip(labelled, xr.align(*labelled.values(), join="exact"), strict=True)), **plain}
        )
    except ValueError as error:
        raise InputError(f"The data's arrays don't line up: {error}") from None


def _variable(name: str, value: Any) -> xr.Variable:
    if isinstance(value, pd.Series | pd.Categorical) and len(value):
        return from_frame(pd.DataFrame({name: pd.array(value)}))[name].variable
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f"The trials of {name} have unequal shapes. Ragged sequences need a table."
        ) from None
    if array.dtype.kind == "U":  # NumPy would have made a NaN among labels into the label "nan"
        array = np.asarray(value, object)
    return xr.Variable(
        (TRIAL, *(f"{name}_dim_{axis}" for axis in range(array.ndim - 1)))[: array.ndim], array
    )


def match_columns(request: Request, dataset: xr.Dataset) -> dict[str, str]:
    """The variable that feeds each argument. Names match exactly, or else loosely."""
    names = [name for name in dataset.variables if isinstance(name, str)]
    columns = {}
    for argument in request.arguments:
        loose = [name for name in names if fold(name) == fold(argument) and name not in request.arguments]
        if argument in names:
            columns[argument] = argument
        elif len(loose) > 1:
            raise InputError(f"The argument {argument!r} could mean any of the columns {listed(loose)}.")
        elif loose:
            columns[argument] = loose[0]
    return columns


@dataclass(frozen=True)
class Sequences:
    dataset: xr.Dataset
    columns: Mapping[str, str]  # the variable that feeds each argument
    categories: Mapping[str, list[Any]]  # of the arguments that are labels
    sizes: Mapping[str, int]  # of the dimensions that make independent sequences
    event_dims: Mapping[str, tuple[str, ...]]
    offers: Mapping[str, Offer]
    trials: Mapping[str, Varying]  # one value is (trial, *event)
    padding: np.ndarray | None  # (*sequences, trial)

    @property
    def length(self) -> int:
        return self.dataset.sizes[TRIAL]

    def plan(self, request: Request, outputs: Outputs) -> Plan:
        """The request's plan for these data, with other outputs."""
        return request.plan(self.offers, outputs=outputs)[0].for_length(self.length)

    def coordinates(self) -> dict[str, Any]:
        """For each sequence dimension, and for `trial`, its labels, or its length if it has none."""
        indexes, sizes = self.dataset.xindexes, {**self.sizes, TRIAL: self.length}
        return {dim: self.dataset[dim].values if dim in indexes else size for dim, size in sizes.items()}


def read_sequences(request: Request, data: Any, can_raise: bool = True) -> tuple[Sequences, Plan, list[Any]]:
    dataset = as_dataset(request, data)
    columns = match_columns(request, dataset)
    variables, categories = _encoded(dataset, columns)
    unused = [str(name) for name in dataset.data_vars if name not in columns.values()]
    unnamed = {
        dim for v in variables.values() for dim in v.dims if "_dim_" in str(dim) and not is_table(data)
    }

    sources = {
        name: source_of(v.values, v.dims.index(TRIAL) if TRIAL in v.dims else None)
        for name, v in variables.items()
    }

    errors = []
    for events in _event_dim_choices(variables, unnamed):
        event_dims = _in_one_order(
            {name: [str(d) for d in v.dims if d in events] for name, v in variables.items()}
        )
        offers = {
            name: Offer(tuple(v.sizes[dim] for dim in event_dims[name]), _is_boolean(v), source=sources[name])
            for name, v in variables.items()
        }
        try:
            plan, constants = request.plan(offers, unused, can_raise)
            break
        except InputError as error:
            errors.append(error)
    else:
        raise errors[0]
    # A name that a measure takes may be an output, which comes before a column of that name.
    columns = {name: column for name, column in columns.items() if name in plan.arguments}
    variables = {name: variable for name, variable in variables.items() if name in columns}
    plan.check_labels(categories)
    _require_order_of_plates(plan, event_dims)
    _point_out_near_names(request, plan, unused)

    fed = [dim for variable in variables.values() for dim in variable.dims]
    sizes = {str(dim): dataset.sizes[dim] for dim in fed if dim != TRIAL and dim not in events}
    padding = dataset.variables.get(PADDING) if PADDING in dataset.coords else None
    if padding is not None:
        sizes |= {str(dim): size for dim, size in padding.sizes.items() if dim != TRIAL}
    frame = {**sizes, TRIAL: dataset.sizes[TRIAL]}
    trials = {}
    for name, variable in variables.items():
        if padding is not None:
            variable = variable.where(~padding)
        dims = [dim for dim in sizes if dim in variable.dims]
        full = {dim: dataset.sizes[dim] for dim in (*dims, TRIAL, *event_dims[name])}
        trials[name] = Varying(variable.set_dims(full).values, tuple(dims))
    mask = None if padding is None else padding.set_dims(frame).values
    sequences = Sequences(dataset, columns, categories, sizes, event_dims, offers, trials, mask)
    return sequences, plan.for_length(frame[TRIAL]), constants


def _in_one_order(event_dims: Mapping[str, list[str]]) -> dict[str, tuple[str, ...]]:
    """Dimensions that variables share take the order in which they first appear."""
    order: list[str] = []
    result = {}
    for name, dims in event_dims.items():
        shared = iter([dim for dim in order if dim in dims])
        result[name] = tuple(next(shared) if dim in order else dim for dim in dims)
        order += [dim for dim in dims if dim not in order]
    return result


def _require_order_of_plates(plan: Plan, event_dims: Mapping[str, tuple[str, ...]]) -> None:
    program = plan.programs[0]
    for site in program.observed:
        for name in program.observed_through(site):
            dims = [dim for dim in event_dims.get(name, ()) if dim in site.plates]
            if dims != (plates := [plate for plate in site.plates if plate in dims]):
                raise InputError(
                    f"{name} has the dimensions {listed(dims)}, but site {site.name!r} has its plates in the "
                    f"order {listed(plates)}. Transpose the data."
                )


def _point_out_near_names(request: Request, plan: Plan, unused: list[str]) -> None:
    """A table may have any columns, but one that nearly names an argument left at its default is suspect."""
    given = {*plan.arguments, *request.parameters.observer, *request.parameters.static}
    for argument in request.signature.keys() - given:
        for column in get_close_matches(argument, unused, n=1, cutoff=0.8):
            warnings.warn(
                f"The column {column!r} is not used, and the argument {argument!r} keeps its default. "
                "If they are the same thing, map one to the other with `columns`.",
                stacklevel=4,
            )


def _is_boolean(variable: xr.Variable) -> bool:
    return variable.dtype == bool or bool(variable.attrs.get("boolean"))


def _encoded(
    dataset: xr.Dataset, columns: Mapping[str, str]
) -> tuple[dict[str, xr.Variable], dict[str, list[Any]]]:
    variables, categories = {}, dict[str, list[Any]]()
    for argument in sorted(columns, key=lambda name: name == PREVIOUS):
        column = dataset[columns[argument]]
        if argument == PREVIOUS and categories and column.dtype.kind in "OUT":
            own = set(encode(column)[1] or ())  # It takes the observation's labels.
            fitting = max(categories.values(), key=lambda labels: len(own & set(labels)))
            column = column.assign_attrs(categories=categories.get("x", fitting))
        values, labels = encode(column)
        variables[argument] = xr.Variable(column.dims, values, column.attrs if labels is None else None)
        if labels is not None:
            categories[argument] = labels
    return variables, categories


def _event_dim_choices(variables: Mapping[str, xr.Variable], certain: set[Any]) -> Iterator[set[Any]]:
    """The dimensions that could belong to a single trial's values, in the order in which they are tried.

    The observation's dimensions after `trial` are sequences unless the model needs them. Those that
    only other arguments have, such as the features of a regression, are not.
    """
    dims = [variable.dims for variable in variables.values()] or [()]
    leading = {dim for own in dims if TRIAL in own for dim in own[: own.index(TRIAL) + 1]}
    trailing = [dim for dim in dims[0] if dim not in leading | certain]
    others = {dim for own in dims for dim in own} - leading - set(dims[0])
    for extra in (others, set()) if others - certain else (others,):
        for start in range(len(trailing), -1, -1):
            yield certain | extra | set(trailing[start:])
