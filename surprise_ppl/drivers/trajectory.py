"""`trajectory`: one sequence, as a pure JAX function."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jax import Array

from surprise_ppl.drivers.request import OutputChoice, Request, Units, Varying
from surprise_ppl.drivers.scan import Batch, Faults, fault_error, run_whole
from surprise_ppl.drivers.sequences import as_mapping, count_trials, is_table, read_sequences
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, listed
from surprise_ppl.learner import Learner
from surprise_ppl.model.program import Model, Offer, source_of
from surprise_ppl.numerics.precision import in_float64
from surprise_ppl.plan import Plan
from surprise_ppl.rules import Bayes, Rule


def trajectory(
    model: Model | Learner,
    data: Any,
    *,
    rule: Rule = Bayes(),
    params: Mapping[str, Any] | None = None,
    outputs: OutputChoice = None,
    engine: EngineChoice = "auto",
    reference: Reference = "flat",
    units: Units = "nats",
    seed: int = 0,
) -> dict[str, Array]:
    """What `observe` computes, for one sequence, for use under `jit`, `vmap`, `grad` or in a NumPyro model.

    Returns arrays of (swept parameters, trials, ...) in the caller's precision, though it always computes
    in float64. Where the scaled likelihood is improper, what needs it is NaN. Invalid values raise an error
    if they are known, and under a transformation give NaN from that trial on.
    """
    request = Request.of(model, rule, params, outputs, engine, reference, units, seed)
    trials, plan, constants = _read(request, data)
    parameters = request.parameters.selected(data) if isinstance(data, xr.Dataset) else request.parameters
    parameters = parameters.aligned({}, taken=())
    sizes = {dim: size for dim, (size, _) in parameters.dimensions().items()}
    batch = Batch.of(replace(request, parameters=parameters), plan, constants, trials, sizes)
    setup, data = batch.setup(), {name: rows.take() for name, rows in batch.trials.items()}
    results, faults = in_float64(functools.partial(run_whole, plan), setup, data)

    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((faults, setup, results))):
        for found in filter(None, map(Faults.first, faults)):
            if not found.fault.improper:
                place = [] if found.trial is None else [f"trial {found.trial}"]
                raise fault_error(found.fault, place, batch.values_at(found.sequence, found.trial))
    return {name: results[name].reshape(*sizes.values(), *results[name].shape[1:]) for name in plan.reported}


def _read(request: Request, data: Any) -> tuple[Mapping[str, Varying], Plan, list[Any]]:
    arrays = (
        {} if is_table(data) else {name: _array(value) for name, value in as_mapping(request, data).items()}
    )
    if not arrays or any(array is None for array in arrays.values()):
        with jax.enable_x64(True):
            sequences, plan, constants = read_sequences(request, data, can_raise=False)
        if sequences.sizes:
            raise InputError(
                f"`trajectory` takes one sequence. Select along {listed(sequences.sizes)}, or use `observe`."
            )
        return sequences.trials, plan, constants
    length = count_trials(arrays)
    offers = {
        name: Offer(array.shape[1:], array.dtype == bool, source=source_of(array, 0 if array.ndim else None))
        for name, array in arrays.items()
    }
    arrays = {name: array if array.ndim else array[None].repeat(length) for name, array in arrays.items()}
    with jax.enable_x64(True):
        plan, constants = request.plan(offers, can_raise=False)
    return {name: Varying(array) for name, array in arrays.items()}, plan.for_length(length), constants


def _array(value: Any) -> Any:
    """The value as an array, unless it has labels of some kind. Known numbers keep their precision."""
    if isinstance(value, pd.Series | xr.DataArray | np.ma.MaskedArray):
        return None
    try:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if is_traced else np.asarray(value)
    except TypeError, ValueError:
        return None
    return array if is_traced or array.dtype.kind in "biuf" else None
