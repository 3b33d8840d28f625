"""A request and its data, ready to run: what `observe` and `summarise` share."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.batching.devices import Device, Devices
from surprise_ppl.drivers.batching.pieces import run_in_pieces
from surprise_ppl.drivers.batching.sinks import Arrays, Sink, Totals, require_memory
from surprise_ppl.drivers.batching.tiles import FaultFound, Tiles
from surprise_ppl.drivers.faults import fault_error
from surprise_ppl.drivers.labelling import place_of
from surprise_ppl.drivers.lanes import Lanes
from surprise_ppl.drivers.parameters import Varying
from surprise_ppl.drivers.plan import Plan, Request
from surprise_ppl.drivers.scan import PADDING_FLAG
from surprise_ppl.drivers.sequences import Sequences
from surprise_ppl.errors import InputError

type Progress = Callable[[int, int], None]  # trial updates done, and in all

_BYTES_PER_LANE = 200  # of indices and totals


@dataclass
class Batch:
    request: Request
    plan: Plan
    sequences: Sequences
    sizes: Mapping[str, int]  # of the dimensions that the lanes run over
    lanes: Lanes
    devices: Devices
    progress: Progress | None

    @classmethod
    def of(
        cls,
        request: Request,
        read: tuple[Sequences, Plan, list[Any]],
        device: Device,
        progress: Progress | None,
        extras: Mapping[str, Varying] | None = None,
    ) -> Batch:
        """`extras` are per-trial values that go to the scan, and not to the model."""
        sequences, plan, constants = read
        parameters = request.parameters.selected(sequences.dataset)
        parameters = parameters.aligned(sequences.coordinates(), taken={*plan.reported, TRIAL})
        swept = {
            dim: size for dim, (size, _) in parameters.dimensions().items() if dim not in sequences.sizes
        }
        for dim in swept.keys() & {dim for dims in sequences.event_dims.values() for dim in dims}:
            raise InputError(
                f"A parameter runs over {dim!r}, which is an axis of each trial's values. "
                "Put it in the Dataset as a variable, or hold it with sp.fixed."
            )
        sizes = {**swept, **sequences.sizes}
        count = math.prod(sizes.values())
        require_memory(
            count * _BYTES_PER_LANE, f"Keeping track of {count:,} sequences", "Run the sweep in parts."
        )
        data = {**sequences.trials, **(extras or {})}
        if sequences.padding is not None:
            data[PADDING_FLAG] = Varying(sequences.padding, tuple(sequences.sizes))
        lanes = Lanes.of(plan, constants, request.rule, parameters, data, sizes, request.seed)
        return cls(
            replace(request, parameters=parameters),
            plan,
            sequences,
            sizes,
            lanes,
            Devices.of(device),
            progress,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.sizes.values(), self.sequences.length)

    def collect[Held: (Arrays, Totals)](self, new_sink: Callable[[int, int], Held]) -> dict[str, np.ndarray]:
        """The outputs, with lanes on their first axis."""

        def attempt() -> Held:
            with jax.default_device(self.devices.members[0]):
                sink = run_in_pieces(self.plan, self.lanes, self.devices, new_sink)
            if sink is None:
                self.run_into(sink := new_sink(self.lanes.count, self.lanes.length))
            else:
                self._reporter()(math.prod(self.shape))
            return sink

        return self.with_enough_resources(attempt).outputs

    def run_into(self, sink: Sink) -> None:
        Tiles(self.plan, self.lanes, self.devices, self._reporter()).run(sink)

    def with_enough_resources[Result](self, attempt: Callable[[], Result]) -> Result:
        """Start again on a stronger engine whenever the one in use says that it has too little."""
        while True:
            try:
                return attempt()
            except FaultFound as found:
                lane, trial, fault = found.occurrence
            if not (fault.retry and (engine := self.plan.engine.stronger())):
                position = dict(
                    zip(self.sizes, np.unravel_index(lane, (1, *self.sizes.values()))[1:], strict=True)
                )
                place = place_of(self.request, self.sequences, position, trial)
                raise fault_error(fault, place, self.lanes.values_at(lane, trial))
            self.plan = replace(self.plan, engine=engine)

    def _reporter(self) -> Callable[[int], None]:
        lock, done = threading.Lock(), 0

        def report(updates: int) -> None:
            nonlocal done
            if self.progress:
                with lock:
                    done += updates
                    self.progress(done, math.prod(self.shape))

        return report
