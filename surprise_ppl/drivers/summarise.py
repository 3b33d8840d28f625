"""`summarise`: what `observe` computes, averaged over trials as it goes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from surprise_ppl.data.names import TRIAL, find_column
from surprise_ppl.drivers.batching.batch import Batch, Progress
from surprise_ppl.drivers.batching.devices import Device
from surprise_ppl.drivers.batching.sinks import Totals
from surprise_ppl.drivers.labelling import labelled_summary
from surprise_ppl.drivers.parameters import Varying
from surprise_ppl.drivers.plan import Request, Units
from surprise_ppl.drivers.sequences import Sequences, read_sequences
from surprise_ppl.drivers.totals import COUNTED, MSE, count_name, truth_name
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError
from surprise_ppl.model.program import Model
from surprise_ppl.rules import Bayes, Rule

_DEFAULTS = ("shannon", "bayesian", "confidence_corrected", "gamma")


def summarise(
    model: Model,
    data: Any,
    *,
    rule: Rule = Bayes(),
    params: Mapping[str, Any] | None = None,
    outputs: str | Iterable[str] | None = None,
    truth: Mapping[str, str] | None = None,
    engine: EngineChoice = "auto",
    reference: Reference = "flat",
    units: Units = "nats",
    seed: int = 0,
    device: Device = "auto",
    progress: Progress | None = None,
) -> xr.Dataset:
    """Each sequence's means over its observed trials, in memory that does not grow with their number.

    The arguments are those of `observe`. `truth` maps one output to the variable of the data that holds
    its true value, as in `{"mean_mean": "true_mean"}`.

    Returns:
        `trials`, the number observed; `log_score`, the mean log predictive density; the mean of each of
        `outputs` (by default the surprises and `gamma`); and with `truth`, `mse`, the mean squared error
        summed over the output's elements.
    """
    if truth is not None and not (isinstance(truth, Mapping) and len(truth) == 1):
        raise InputError(
            f'`truth` must map one output to one variable, as in {{"mean_mean": "true_mean"}}, not {truth!r}.'
        )
    truth = dict(truth or {})
    with jax.enable_x64(True):
        request = Request.of(model, rule, params, outputs, engine, reference, units, seed)
        sequences, plan, constants = read_sequences(request, data)
        averaged = (
            plan.outputs if request.outputs else tuple(name for name in _DEFAULTS if name in plan.outputs)
        )
        needed = request.with_outputs(plan, ("shannon", *averaged, *truth))
        plan = replace(needed, averaged=tuple(dict.fromkeys(("shannon", *averaged))), truths=tuple(truth))
        extras = {truth_name(name): _true_values(sequences, column) for name, column in truth.items()}
        batch = Batch.of(request, (sequences, plan, constants), device, progress, extras)
        totals = batch.collect(Totals)

    with np.errstate(invalid="ignore"):
        means = {
            name: totals[name] / totals[count_name(name)] for name in (*plan.averaged, *[MSE] * len(truth))
        }
    undefined = request.left_out(lambda name: name in plan.averaged and totals[count_name(name)].any())
    shown = [name for name in averaged if name not in undefined]
    summary = {COUNTED: totals[count_name("shannon")].astype(int), "log_score": -means["shannon"]}
    summary |= {name: means[name] for name in (*shown, *[MSE] * len(truth))}
    arrays = {name: values.reshape(batch.shape[:-1]) for name, values in summary.items()}
    return labelled_summary(batch.request, batch.plan, sequences, tuple(batch.sizes), arrays, truth)


def _true_values(sequences: Sequences, column: str) -> Varying:
    dataset = sequences.dataset
    variable = dataset.variables[find_column(column, "The data", {str(n): str(n) for n in dataset.variables})]
    if variable.dtype.kind not in "biuf":
        raise InputError(f"The truth {column!r} must hold numbers.")
    dims = [dim for dim in sequences.sizes if dim in variable.dims]
    order = dict.fromkeys((*dims, TRIAL, *variable.dims))
    return Varying(variable.set_dims({dim: dataset.sizes[dim] for dim in order}).values, tuple(dims))
