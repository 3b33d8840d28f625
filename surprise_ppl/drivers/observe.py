"""`observe`: an observer and its trials in, a labelled Dataset out."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from surprise_ppl.data import read_netcdf
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.batching.batch import Batch, Progress
from surprise_ppl.drivers.batching.devices import Device
from surprise_ppl.drivers.batching.sinks import Arrays, any_defined
from surprise_ppl.drivers.batching.store import Store
from surprise_ppl.drivers.labelling import labelled
from surprise_ppl.drivers.plan import Request, Units
from surprise_ppl.drivers.sequences import read_sequences
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError
from surprise_ppl.model.program import Model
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
    device: Device = "auto",
    store: str | PathLike[str] | None = None,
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
        device: The kind of device. The work is shared among all local devices of that kind.
        store: A new netCDF file to stream the outputs to, for results too large for memory.
        progress: Called with the number of trial updates done so far, and the number in all.

    Returns:
        The outputs in float64, with dimensions (swept parameters, sequences, trial). The data's columns
        are kept as coordinates.
    """
    with jax.enable_x64(True):
        request = Request.of(model, rule, params, outputs, engine, reference, units, seed)
        batch = Batch.of(request, read_sequences(request, data), device, progress)
        if store is not None:
            return _stored(batch, Path(store).expanduser())
        flat = batch.collect(Arrays)

    result = _labelled(
        batch, {name: values.reshape(batch.shape + values.shape[2:]) for name, values in flat.items()}
    )
    undefined = request.left_out(lambda name: name in flat and any_defined(flat[name]))
    return result.drop_vars(undefined & flat.keys())


def _labelled(batch: Batch, arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
    return labelled(batch.request, batch.plan, batch.sequences, (*batch.sizes, TRIAL), arrays)


def _stored(batch: Batch, path: Path) -> xr.Dataset:
    if path.exists(follow_symlinks=False):
        raise InputError(f"{path} exists already, and is left as it is. Give `store` a new name.")

    def attempt() -> None:
        with Store(path, batch.shape, lambda arrays: _labelled(batch, arrays)) as sink:
            batch.run_into(sink)
            sink.leave_out(batch.request.left_out(sink.has_values))

    batch.with_enough_resources(attempt)
    return read_netcdf(path, lazy=True)
