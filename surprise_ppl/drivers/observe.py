"""`observe`: an observer and its trials in, a labelled Dataset out."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.faults import fault_error
from surprise_ppl.drivers.labelling import labelled, place_of
from surprise_ppl.drivers.lanes import Lanes
from surprise_ppl.drivers.pieces import run_in_pieces
from surprise_ppl.drivers.plan import Plan, Request, Units
from surprise_ppl.drivers.sequences import read_sequences
from surprise_ppl.drivers.tiles import FaultFound, Progress, Tiles
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.engines.model.reading import Model
from surprise_ppl.rules import Bayes, Rule


def observe(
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
    progress: Progress | None = None,
) -> xr.Dataset:
    """How surprising each trial is to an observer, and what the observer learns from it.

    Args:
        model: A NumPyro function that describes one trial.
        data: An array or Series for the model's first argument, or a mapping, DataFrame or Dataset that
            feeds its arguments by name. A Dataset's dimensions other than `trial` are independent
            sequences. NaN in the observation means that nothing was observed.
        rule: How the belief moves; see `sp.rules`.
        params: The model's other arguments. As for the rule's parameters, a number is fixed, a list is
            swept, a DataArray aligns by dimension, and `sp.fixed` holds a vector.
        outputs: The outputs to compute. The default is `shannon`, `bayesian`, `confidence_corrected`
            where it is defined, `gamma` where the rule has one, `prediction`, and each site's mean and sd.
        engine: How beliefs are held: "conjugate", "grid", "particles", or one of `sp.engines` with its
            settings. "auto" takes the first of those three that suits the model, and says why in the
            result's `engine_reason`.
        reference: What multiplies the likelihood to make the scaled likelihood.
        units: Of surprise and entropy. They never change what is learnt.
        seed: For engines that draw samples.
        progress: Called with the number of trial updates done so far, and the number in all.

    Returns:
        The outputs in float64, with dimensions (swept parameters, sequences, trial). The data's columns
        are kept as coordinates.
    """
    with jax.enable_x64(True):
        request = Request.of(model, rule, params, outputs, engine, reference, units, seed)
        sequences, plan, constants = read_sequences(request, data)
        parameters = request.parameters.aligned(sequences.coordinates(), taken={*plan.reported, TRIAL})
        request = replace(request, parameters=parameters)
        swept = {
            dim: size for dim, (size, _) in parameters.dimensions().items() if dim not in sequences.sizes
        }
        sizes = {**swept, **sequences.sizes}
        lanes = Lanes.of(plan, constants, rule, parameters, sequences.trials, sizes, request.seed)
        shape = (*sizes.values(), sequences.length)
        padding = None if sequences.padding is None else np.broadcast_to(sequences.padding, shape)
        if padding is not None:
            lanes = replace(lanes, vacant=padding.all(axis=-1).ravel())
        try:
            plan, flat = _run_with_enough(plan, lanes, progress)
        except FaultFound as found:
            lane, trial, fault = found.occurrence
            position = dict(zip(sizes, np.unravel_index(lane, shape[:-1]), strict=True)) if sizes else {}
            place = place_of(request, sequences, position, trial)
            raise fault_error(fault, place, lanes.values_at(lane, trial)) from None

    arrays = {name: flat[name].reshape(shape + flat[name].shape[2:]) for name in plan.reported}
    if outputs is None and not rule.needs_scaled_likelihood:  # a default is given only where it is defined
        undefined = (
            np.isnan(flat.get("confidence_corrected", 0)).all() and not np.isnan(flat["shannon"]).all()
        )
        plan = (
            replace(plan, outputs=tuple(o for o in plan.outputs if o != "confidence_corrected"))
            if undefined
            else plan
        )
    if padding is not None:
        for values in arrays.values():
            values[padding] = np.nan
    return labelled(request, plan, sequences, (*sizes, TRIAL), arrays)


def _run_with_enough(
    plan: Plan, lanes: Lanes, progress: Progress | None
) -> tuple[Plan, dict[str, np.ndarray]]:
    """Start again on a stronger engine whenever the one in use says that it has too little."""
    while True:
        try:
            return plan, _run(plan, lanes, progress)
        except FaultFound as found:
            if not (found.occurrence.fault.retry and (engine := plan.engine.stronger())):
                raise
            plan = replace(plan, engine=engine)


def _run(plan: Plan, lanes: Lanes, progress: Progress | None) -> dict[str, np.ndarray]:
    lock, done = threading.Lock(), 0

    def report(updates: int) -> None:
        nonlocal done
        with lock:
            done += updates
            if progress:
                progress(done, lanes.count * lanes.length)

    if (outputs := run_in_pieces(plan, lanes, report)) is not None:
        return outputs
    tiles = Tiles(plan, lanes, report)
    tiles.run()
    return tiles.outputs
