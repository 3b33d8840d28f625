"""`observe` and `summarise`: a learner and its trials in, a labelled Dataset out."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from surprise_ppl.data import read_netcdf
from surprise_ppl.data.names import TRIAL, find_column
from surprise_ppl.drivers.chunks import Chunks, FaultFound, run_in_segments
from surprise_ppl.drivers.devices import Device, Devices, require_memory
from surprise_ppl.drivers.request import OutputChoice, Request, Units, Varying
from surprise_ppl.drivers.results import labelled, labelled_summary, place_of
from surprise_ppl.drivers.scan import (
    COUNTED,
    MSE,
    PADDING_FLAG,
    TRUTH,
    Batch,
    Summary,
    count_name,
    fault_error,
)
from surprise_ppl.drivers.sequences import Sequences, read_sequences
from surprise_ppl.drivers.storage import Arrays, Sink, Store, Totals, any_defined
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError
from surprise_ppl.learner import Learner
from surprise_ppl.model.program import Model
from surprise_ppl.plan import SAMPLE_SIZE, Plan
from surprise_ppl.rules import Bayes, Rule

type Progress = Callable[[int, int], None]  # It is given the trial updates done, and their total.

_BYTES_PER_SEQUENCE = 200  # Of indices and totals.
_AVERAGED = ("shannon", "bayesian", "confidence_corrected", "gamma")


def observe(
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
    device: Device = "auto",
    store: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """How surprising each trial is to an observer, and what the observer learns from it.

    Args:
        model: A NumPyro function that describes one trial, or an `sp.Learner`.
        data: An array or Series for the model's first argument, or a mapping, DataFrame or Dataset that
            feeds its arguments by name. A Dataset's dimensions other than `trial` are independent
            sequences. NaN in the observation means that nothing was observed.
        rule: How the belief moves; see `sp.rules`.
        params: The model's other arguments. As for the rule's parameters, a number is fixed, a list is
            swept, a DataArray aligns by dimension, and `sp.fixed` holds a vector.
        outputs: Names of outputs, and functions whose arguments are named after outputs and columns. The
            default is `shannon`, `bayesian`, `confidence_corrected` where it is defined, `gamma` where the
            rule has one, `prediction`, and each site's mean and sd. For a learner it is all that it gives.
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
        request = Request.of(model, rule, params, outputs, engine, reference, units, seed, by_trial=True)
        run = Run(request, read_sequences(request, data), device, progress)
        if store is not None:
            if (path := Path(store).expanduser()).exists(follow_symlinks=False):
                raise InputError(f"{path} exists already, and is left as it is. Give `store` a new name.")
            run.store(path)
            return read_netcdf(path, lazy=True)
        flat = run.collect()
    result = run.labelled(
        {name: values.reshape(run.shape + values.shape[2:]) for name, values in flat.items()}
    )
    return result.drop_vars(
        request.left_out(lambda name: name in flat and any_defined(flat[name])) & flat.keys()
    )


def summarise(
    model: Model | Learner,
    data: Any,
    *,
    rule: Rule = Bayes(),
    params: Mapping[str, Any] | None = None,
    outputs: OutputChoice = None,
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
        `trials`, the number observed; `log_score`, the mean of −`shannon`; the mean of each of
        `outputs` (by default the surprises and `gamma`); and with `truth`, `mse`, the mean squared error
        summed over the output's elements.
    """
    if truth is not None and not (isinstance(truth, Mapping) and len(truth) == 1):
        raise InputError(
            f'`truth` must map one output to one variable, as in {{"mean_mean": "true_mean"}}, not {truth!r}.'
        )
    truth = dict(truth or {})
    with jax.enable_x64(True):
        request = Request.of(model, rule, params, outputs, engine, reference, units, seed, by_trial=True)
        sequences, plan, constants = read_sequences(request, data)
        averaged = _averaged(request, plan)
        scored = tuple(name for name in ("shannon",) if name in plan.available)
        if not (request.outputs and {*scored, *truth} <= {*averaged}):
            plan = sequences.plan(request, [*(request.outputs or averaged), *scored, *truth])
        summary = Summary(tuple(dict.fromkeys((*scored, *averaged))), next(iter(truth), None))
        true_values = _true_values(sequences, *truth.values()) if truth else None
        run = Run(request, (sequences, plan, constants), device, progress, summary, true_values)
        totals = run.collect()

    with np.errstate(invalid="ignore"):
        means = {
            name: totals[name] / totals[count_name(name)] for name in (*summary.averaged, *[MSE] * len(truth))
        }
    undefined = request.left_out(lambda name: name in summary.averaged and totals[count_name(name)].any())
    found = {COUNTED: totals[count_name(COUNTED)].astype(int)}
    if scored:
        found["log_score"] = -means["shannon"]
    found |= {name: means[name] for name in (*averaged, *[MSE] * len(truth)) if name not in undefined}
    arrays = {name: values.reshape(run.shape[:-1]) for name, values in found.items()}
    return labelled_summary(run.request, run.plan, sequences, tuple(run.sizes), arrays, truth)


def _averaged(request: Request, plan: Plan) -> list[str]:
    """A learner that gives no surprise has each of its single numbers averaged."""
    names = [name for name in plan.outputs if name != SAMPLE_SIZE]
    if request.outputs:
        return names
    return [name for name in _AVERAGED if name in names] or [
        name for name in names if not plan.reported[name].shape
    ]


def _true_values(sequences: Sequences, column: str) -> Varying:
    dataset = sequences.dataset
    variable = dataset.variables[find_column(column, "The data", {str(n): str(n) for n in dataset.variables})]
    if variable.dtype.kind not in "biuf":
        raise InputError(f"The truth {column!r} must hold numbers.")
    dims = [dim for dim in sequences.sizes if dim in variable.dims]
    order = dict.fromkeys((*dims, TRIAL, *variable.dims))
    return Varying(variable.set_dims({dim: dataset.sizes[dim] for dim in order}).values, tuple(dims))


class Run:
    """A request and its data, laid out as a batch on the devices."""

    def __init__(
        self,
        request: Request,
        read: tuple[Sequences, Plan, list[Any]],
        device: Device = "auto",
        progress: Progress | None = None,
        summary: Summary | None = None,
        truth: Varying | None = None,
    ) -> None:
        sequences, self.plan, constants = read
        parameters = request.parameters.selected(sequences.dataset)
        parameters = parameters.aligned(sequences.coordinates(), taken={*self.plan.reported, TRIAL})
        swept = {
            dim: size for dim, (size, _) in parameters.dimensions().items() if dim not in sequences.sizes
        }
        for dim in swept.keys() & {dim for dims in sequences.event_dims.values() for dim in dims}:
            raise InputError(
                f"A parameter runs over {dim!r}, which is an axis of each trial's values. "
                "Put it in the Dataset as a variable, or hold it with sp.fixed."
            )
        self.request, self.sequences = replace(request, parameters=parameters), sequences
        self.sizes = {**swept, **sequences.sizes}  # The dimensions that the batch runs over.
        count = math.prod(self.sizes.values())
        require_memory(
            count * _BYTES_PER_SEQUENCE, f"Keeping track of {count:,} sequences", "Run the sweep in parts."
        )
        data = {**sequences.trials, **({TRUTH: truth} if truth else {})}
        if sequences.padding is not None:
            data[PADDING_FLAG] = Varying(sequences.padding, tuple(sequences.sizes))
        self.batch = Batch.of(self.request, self.plan, constants, data, self.sizes)
        self._devices, self._progress, self._summary = Devices.of(device), progress, summary

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.sizes.values(), self.sequences.length)

    def collect(self) -> dict[str, np.ndarray]:
        """The outputs, or their totals, with the sequences on the first axis."""
        new_sink: Any = Totals if self._summary else Arrays

        def attempt() -> dict[str, np.ndarray]:
            with jax.default_device(self._devices.members[0]):
                sink = run_in_segments(self.plan, self._summary, self.batch, self._devices, new_sink)
            if sink is None:
                self._run_into(sink := new_sink(self.batch.count, self.batch.length))
            else:
                self._reporter()(math.prod(self.shape))
            return sink.outputs

        return self._with_enough_resources(attempt)

    def store(self, path: Path) -> None:
        def attempt() -> None:
            with Store(path, self.shape, self.labelled) as sink:
                self._run_into(sink)
                sink.leave_out(self.request.left_out(sink.has_values))

        self._with_enough_resources(attempt)

    def labelled(self, arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
        return labelled(self.request, self.plan, self.sequences, (*self.sizes, TRIAL), arrays)

    def _run_into(self, sink: Sink) -> None:
        Chunks(self.plan, self._summary, self.batch, self._devices, self._reporter()).run(sink)

    def _with_enough_resources[Result](self, attempt: Callable[[], Result]) -> Result:
        """Start again with a stronger plan whenever a fault says that this one has too few resources."""
        while True:
            try:
                return attempt()
            except FaultFound as found:
                sequence, trial, fault = found.occurrence
            if not (fault.retry and (plan := self.plan.stronger())):
                indices = np.unravel_index(sequence, (1, *self.sizes.values()))[1:]
                place = place_of(
                    self.request, self.sequences, dict(zip(self.sizes, indices, strict=True)), trial
                )
                raise fault_error(fault, place, self.batch.values_at(sequence, trial))
            self.plan = plan

    def _reporter(self) -> Callable[[int], None]:
        lock, done = threading.Lock(), 0

        def report(updates: int) -> None:
            nonlocal done
            if self._progress:
                with lock:
                    done += updates
                    self._progress(done, math.prod(self.shape))

        return report
