"""A Dataset as the numbers that feed a model: which dimensions are sequences, and what labels mean."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.data import encode
from surprise_ppl.data.names import PADDING, TRIAL
from surprise_ppl.drivers.categories import require_meaningful_labels
from surprise_ppl.drivers.datasets import as_dataset, is_table, match_columns
from surprise_ppl.drivers.parameters import Varying
from surprise_ppl.drivers.plan import Plan, Request
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.program import Offer, source_of
from surprise_ppl.model.trial import PREVIOUS


@dataclass(frozen=True)
class Sequences:
    dataset: xr.Dataset
    columns: Mapping[str, str]  # the variable that feeds each argument
    categories: Mapping[str, list[Any]]  # of the arguments that are labels
    sizes: Mapping[str, int]  # of the dimensions that make independent sequences
    event_dims: Mapping[str, tuple[str, ...]]
    trials: Mapping[str, Varying]  # one value is (trial, *event)
    padding: np.ndarray | None  # (*sequences, trial)

    @property
    def length(self) -> int:
        return self.dataset.sizes[TRIAL]

    def coordinates(self) -> dict[str, Any]:
        """For each sequence dimension its labels, or its length if it has none."""
        indexes = self.dataset.xindexes
        return {dim: self.dataset[dim].values if dim in indexes else size for dim, size in self.sizes.items()}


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
    require_meaningful_labels(plan, categories)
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
    return (
        Sequences(dataset, columns, categories, sizes, event_dims, trials, mask),
        plan.for_length(frame[TRIAL]),
        constants,
    )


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
    for site in plan.program.observed:
        for name in plan.program.observed_through(site):
            dims = [dim for dim in event_dims.get(name, ()) if dim in site.plates]
            if dims != (plates := [plate for plate in site.plates if plate in dims]):
                raise InputError(
                    f"{name} has the dimensions {listed(dims)}, but site {site.name!r} has its plates in the "
                    f"order {listed(plates)}. Transpose the data."
                )


def _point_out_near_names(request: Request, plan: Plan, unused: list[str]) -> None:
    """A table may have any columns, but one that nearly names an argument left at its default is suspect."""
    given = {*plan.program.arguments, *request.parameters.observer, *request.parameters.static}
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
            own = set(encode(column)[1] or ())  # it takes the labels of the observation, which has them all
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
