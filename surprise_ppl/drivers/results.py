"""Names, coordinates and attributes for a result, and for the place of a fault."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl import __version__
from surprise_ppl.data.names import TRIAL, free_name
from surprise_ppl.drivers.request import Request, Varying
from surprise_ppl.drivers.scan import COUNTED, MSE
from surprise_ppl.drivers.sequences import Sequences
from surprise_ppl.learner import options
from surprise_ppl.model.program import model_name
from surprise_ppl.model.trial import PREVIOUS
from surprise_ppl.plan import Measure, Plan

_MOST_VALUES_RECORDED = 16


def labelled(
    request: Request,
    plan: Plan,
    sequences: Sequences,
    dims: tuple[str, ...],
    arrays: Mapping[str, np.ndarray],
) -> xr.Dataset:
    """The outputs as data variables, and the data's columns as coordinates."""
    dataset = sequences.dataset
    coordinates = _swept_coordinates(request, sequences)
    variables = {}
    for name, measure in plan.reported.items():
        axes = _event_axes(plan, sequences, measure, dims)
        coordinates |= {dim: labels for dim, labels in axes.items() if labels is not None}
        variables[name] = xr.Variable((*dims, *axes), arrays[name], _variable_attributes(measure))

    taken: set[Any] = {*variables, *(dim for variable in variables.values() for dim in variable.dims)}
    renamed = {
        name: free_name(str(name), {*taken, *map(str, dataset.variables)})
        for name in dataset.variables
        if name in taken and name not in dataset.dims
    }
    coordinates.setdefault(TRIAL, np.arange(sequences.length))
    coordinates |= {renamed.get(name, name): variable for name, variable in dataset.variables.items()}
    columns = {argument: renamed.get(name, name) for argument, name in sequences.columns.items()}
    coordinates |= _aligned_coordinates(request, {*taken, *coordinates})
    return xr.Dataset(variables, coordinates, _attributes(request, plan, sequences, columns))


def labelled_summary(
    request: Request,
    plan: Plan,
    sequences: Sequences,
    dims: tuple[str, ...],
    arrays: Mapping[str, np.ndarray],
    truth: Mapping[str, str],
) -> xr.Dataset:
    """Means over trials, with those of the data's coordinates that don't run over trials."""
    described = {measure.name: _variable_attributes(measure) for measure in plan.measures}
    described = {
        name: own | {"formula": f"mean over trials of {own['formula']}"} for name, own in described.items()
    }
    described[COUNTED] = {"units": "1", "formula": "the number of observed trials"}
    described["log_score"] = {"units": request.units, "formula": "mean over trials of log P(x; belief)"}
    for name, column in truth.items():
        described[MSE] = {
            "units": f"squared, {described[name]['units']}",
            "formula": f"mean over trials of |{name} - {column}|^2",
        }
    variables = {name: xr.Variable(dims, values, described[name]) for name, values in arrays.items()}
    kept = {
        n: c.variable
        for n, c in sequences.dataset.coords.items()
        if set(c.dims) <= set(dims) and n not in variables
    }
    attributes = _attributes(request, plan, sequences, sequences.columns)
    return xr.Dataset(variables, _swept_coordinates(request, sequences) | kept, attributes)


def _swept_coordinates(request: Request, sequences: Sequences) -> dict[Any, Any]:
    return {
        dim: labels
        for dim, (_, labels) in request.parameters.dimensions().items()
        if labels is not None and dim not in sequences.sizes
    }


def _aligned_coordinates(request: Request, taken: set[Any]) -> dict[str, xr.Variable]:
    """Parameters that were given along dimensions, such as m for each subject."""
    owners = {request.parameters.owner: request.parameters.rule, "observer": request.parameters.observer}
    shared = request.parameters.rule.keys() & request.parameters.observer.keys()
    return {
        f"{owner}_{name}" if name in taken | shared else name: xr.Variable(varying.dims, varying.values)
        for owner, parameters in owners.items()
        for name, varying in parameters.items()
        if varying.dims and not varying.swept
    }


def _event_axes(plan: Plan, sequences: Sequences, measure: Measure, outer: tuple[str, ...]) -> dict[str, Any]:
    """The name and the labels of each axis of one trial's value."""
    categories, axes = dict(sequences.categories), {}
    if (outcome := _outcome(plan, sequences)) in categories:
        categories[PREVIOUS] = categories[outcome]
    for axis, size in zip(plan.axes(measure, sequences.event_dims), measure.shape, strict=True):
        clashes = axis.name in outer or sequences.dataset.sizes.get(axis.name, size) != size
        name, labels = axis.other_name if clashes else axis.name, categories.get(axis.labels_of)
        own = name in sequences.dataset.dims
        axes[name] = (
            None if own else np.asarray(labels) if labels and len(labels) == size else np.arange(size)
        )
    return axes


def _outcome(plan: Plan, sequences: Sequences) -> str:
    return next(name for name in plan.outcomes if name in sequences.columns)


def _variable_attributes(measure: Measure) -> dict[str, str]:
    return {"units": measure.units, "formula": measure.formula}


def _attributes(
    request: Request, plan: Plan, sequences: Sequences, columns: Mapping[str, str]
) -> dict[str, Any]:
    parameters = request.parameters
    of_rule = {name: _recorded(varying) for name, varying in parameters.rule.items()} | options(request.part)
    settings = ", ".join(f"{name}={value}" for name, value in of_rule.items())
    sources = {name: f"default: {parameter.default!r}" for name, parameter in request.signature.items()}
    sources |= {name: f"params: {value!r}" for name, value in parameters.static.items()}
    sources |= {name: f"params: {_recorded(varying)}" for name, varying in parameters.observer.items()}
    for name, column in sequences.columns.items():
        sources[name] = f"data: {sequences.dataset.variables[column].attrs.get('column', column)}"
    if plan.previous_of:
        sources[PREVIOUS] = f"the preceding {plan.previous_of}"
    return {
        **sequences.dataset.attrs,
        "model": model_name(request.model),
        "rule": f"{type(request.part).__name__}({settings})",
        **plan.attributes,
        "units": request.units,
        "observation": columns[_outcome(plan, sequences)],
        **{f"argument_{name}": source for name, source in sources.items()},
        "surprise_ppl_version": __version__,
    }


def _recorded(varying: Varying) -> str:
    if varying.dims and not (varying.swept and varying.values.size <= _MOST_VALUES_RECORDED):
        return f"<by {' and '.join(varying.dims)}>"
    if varying.values.size > _MOST_VALUES_RECORDED:
        return f"<array of shape {varying.shape}>"
    return str(varying.values.tolist())


def place_of(
    request: Request, sequences: Sequences, position: Mapping[str, Any], trial: int | None
) -> list[str]:
    """A sequence and a trial in the user's own terms, such as "subject 03", "run 2", "trial 17"."""
    dataset, swept = sequences.dataset, request.parameters.dimensions()
    if trial is not None:
        position = {**position, TRIAL: trial}
    place = []
    for dim, index in position.items():
        labels = dataset[dim].values if dim in dataset.dims else swept[dim][1]
        place.append(f"{dim} {index if labels is None else labels[index]}")
    if trial is not None and "source_row" in dataset.variables:
        cell = dataset.isel(position, missing_dims="ignore")
        file = (
            cell["source_file"].item() if "source_file" in cell else dataset.attrs.get("source", "the table")
        )
        place[-1] += f" (row {cell['source_row'].item():.0f} of {file})"
    return place
