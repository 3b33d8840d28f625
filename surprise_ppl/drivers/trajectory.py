"""`trajectory`: one sequence, as a pure JAX function."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jax import Array

from surprise_ppl.drivers import scan
from surprise_ppl.drivers.datasets import as_mapping, count_trials, is_table
from surprise_ppl.drivers.faults import fault_error, first_fault
from surprise_ppl.drivers.lanes import Lanes
from surprise_ppl.drivers.parameters import Varying
from surprise_ppl.drivers.plan import Plan, Request, Units
from surprise_ppl.drivers.sequences import read_sequences
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.program import Model, Offer, source_of
from surprise_ppl.numerics.precision import in_float64
from surprise_ppl.rules import Bayes, Rule


def trajectory(
    model: Model,
    data: Any,
    *,
    rule: Rule = Bayes(),
    params: Mapping[str, Any] | None = None,
    outputs: str | Iterable[str] | None = None,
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
    lanes = Lanes.of(plan, constants, rule, parameters, trials, sizes, request.seed)
    in_lanes = {name: rows.for_lanes(slice(None)) for name, rows in lanes.trials.items()}
    results, faults = in_float64(functools.partial(run_lanes, plan), lanes.setup(), in_lanes)

    if not any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((faults, lanes.setup(), results))
    ):
        for found in filter(None, map(first_fault, faults)):
            if not found.fault.improper:
                place = [] if found.trial is None else [f"trial {found.trial}"]
                raise fault_error(found.fault, place, lanes.values_at(found.lane, found.trial))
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


@jax.jit(static_argnums=0)
def run_lanes(
    plan: Plan, setup: scan.Setup, trials: Mapping[str, Array]
) -> tuple[dict[str, Array], list[scan.Faults]]:
    """Outputs have the axes (lanes, trials, ...), and are NaN from a lane's first fault on."""
    arguments, rule, trials = jax.tree.map(lambda v: v.astype(float), (setup.arguments, setup.rule, trials))
    setup = setup._replace(arguments=arguments, rule=rule)
    prior, in_prior = scan.begin(plan, setup)
    _, (outputs, in_trials) = scan.advance(plan, setup, prior, trials)
    spoilt = (in_prior.codes + jax.lax.cummax(in_trials.codes)) > 0

    def finish(values: Array) -> Array:
        flags = jnp.expand_dims(spoilt, range(1, values.ndim - 1))
        return jnp.moveaxis(jnp.where(flags, jnp.nan, values), -1, 0)

    return {name: finish(values) for name, values in outputs.items()}, [in_prior, in_trials]
