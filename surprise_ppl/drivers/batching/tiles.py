"""Running the scan in tiles of lanes × trials, on every core.

A tile is small enough to stay in the processor's cache, so memory does not grow with the work. Its
shape is one of a few, so data of a new length seldom compile anything.
"""

import functools
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from surprise_ppl.drivers import scan
from surprise_ppl.drivers.batching.devices import Devices
from surprise_ppl.drivers.batching.kernels import kernels
from surprise_ppl.drivers.batching.sinks import Sink
from surprise_ppl.drivers.faults import Occurrence, first_fault
from surprise_ppl.drivers.lanes import Lanes
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.engines.interface import Belief

_VECTOR = 8
# How many numbers a device's beliefs hold in one trial of a tile, and in the whole tile.
_CPU_BUDGETS = (2**11, 2**19)
_ACCELERATOR_BUDGETS = (2**22, 2**27)
_WIDEST_ON_CPU, _NARROWEST = 256, 128


class FaultFound(Exception):
    def __init__(self, occurrence: Occurrence) -> None:
        self.occurrence = occurrence


def _power_of_two(least: float) -> int:
    return 2 ** max(0, math.ceil(math.log2(least)))


def _belief_size(plan: Plan) -> int:
    return 2 * sum(math.prod(site.shape) for site in plan.program.latents)


def _numbers_read(plan: Plan) -> int:
    """On one trial, or reported for it."""
    whole = any(measure.site for measure in plan.measures.values())
    return _belief_size(plan) // (1 if whole else plan.engine.blocks)


def best_width(plan: Plan, devices: Devices) -> int:
    """How many lanes a device should have in a tile, given enough of them."""
    if not plan.engine.vectorised:
        return 1
    held = plan.engine.numbers_held(plan.demands)
    if not devices.is_cpu:
        return _power_of_two(_ACCELERATOR_BUDGETS[0] / held)
    narrowest = min(_NARROWEST, max(_VECTOR, _power_of_two(_CPU_BUDGETS[1] / held)))
    return min(_WIDEST_ON_CPU, max(narrowest, _power_of_two(_CPU_BUDGETS[0] / held)))


@dataclass
class Tiles:
    plan: Plan
    lanes: Lanes
    devices: Devices
    progress: Callable[[int], None]  # told of each tile's number of trial updates
    least_height: int = 128  # unless the cache is too small
    _stop: threading.Event = field(default_factory=threading.Event)

    @functools.cached_property
    def _width(self) -> int:
        shards, threads = len(self.devices.members), self.devices.threads
        count = math.ceil(self.lanes.count / shards)
        groups = math.ceil(count / best_width(self.plan, self.devices))
        if count > _VECTOR * threads:
            groups = math.ceil(groups / threads) * threads
        width = math.ceil(count / groups)
        return shards * (_power_of_two(width) if width < _VECTOR else math.ceil(width / _VECTOR) * _VECTOR)

    @functools.cached_property
    def _height(self) -> int:
        if self.plan.is_costly:  # a trial costs far more than a call, and padding would too
            return 1 if self.plan.engine.islands else 2 ** min(8, max(3, self.lanes.length.bit_length() - 7))
        events = max(math.prod(rows.values.shape[2:]) for rows in self.lanes.trials.values())
        budget = (_CPU_BUDGETS if self.devices.is_cpu else _ACCELERATOR_BUDGETS)[1] * len(
            self.devices.members
        )
        fitting = _power_of_two(budget / (self._width * max(_numbers_read(self.plan), events)))
        return min(fitting, _power_of_two(max(self.least_height, self.lanes.length / 16)))

    def run(self, sink: Sink | None, start: Belief | None = None, first_trial: int = 0) -> list[Belief]:
        """Each group of lanes' final belief, if `start` gives the first. Raises `FaultFound`."""
        groups = range(0, self.lanes.count, self._width)
        work = functools.partial(self._run_group, sink, start, first_trial)
        if len(groups) == 1 or self.devices.threads == 1:
            return list(map(work, groups))
        with ThreadPoolExecutor(self.devices.threads) as pool:
            try:
                return list(pool.map(work, groups))
            except BaseException:  # a fault or an interrupt need not wait for the other groups
                self._stop.set()
                raise

    def _run_group(
        self, sink: Sink | None, start: Belief | None, first_trial: int, first_lane: int
    ) -> Belief:
        if self._stop.is_set():
            return None
        lanes = np.minimum(np.arange(first_lane, first_lane + self._width), self.lanes.count - 1)
        begin, advance = kernels(self.plan, self.devices)
        # Both settings are local to a thread.
        with jax.enable_x64(True), jax.default_device(self.devices.members[0]):
            setup = self.lanes.setup(lanes)
            if start is None:
                belief, faults = begin(setup)
                self._check(
                    replace(faults, codes=np.asarray(faults.codes) * ~self.lanes.vacant(lanes)), lanes, 0
                )
            else:
                belief = jax.tree.map(lambda leaf: leaf[..., lanes], start)
            # Each tile is sent off before the last one is collected, so that the device never waits.
            unread = None
            for begins in range(first_trial, self.lanes.length, self._height):
                trials = slice(begins, min(begins + self._height, self.lanes.length))
                belief, *results = advance(setup, belief, self._data(lanes, trials))
                if unread:
                    unread()
                unread = functools.partial(self._collect, sink, lanes, trials, *results)
                if self._stop.is_set():
                    return None
            if unread:
                unread()
        return None if start is None else belief

    def _collect(
        self,
        sink: Sink | None,
        lanes: np.ndarray,
        trials: slice,
        outputs: Mapping[str, jax.Array],
        faults: scan.Faults,
    ) -> None:
        self._check(faults, lanes, trials.start)
        width, height = lanes[-1] + 1 - lanes[0], trials.stop - trials.start
        if sink:
            real = {name: np.asarray(values)[:height, ..., :width] for name, values in outputs.items()}
            lanes_first = {
                name: values.transpose(-1, *range(values.ndim - 1)) for name, values in real.items()
            }
            sink.take(slice(int(lanes[0]), int(lanes[-1]) + 1), trials, lanes_first)
        self.progress(int(width * height))

    def _data(self, lanes: np.ndarray, trials: slice) -> dict[str, np.ndarray]:
        data, height = {}, trials.stop - trials.start
        for name, (values, of_lane) in self.lanes.trials.items():
            data[name] = np.empty((self._height, *values.shape[2:], len(lanes)))
            data[name][:height] = np.moveaxis(values[of_lane[lanes], trials], 0, -1)
            data[name][height:] = np.nan
        return data

    @staticmethod
    def _check(faults: scan.Faults, lanes: np.ndarray, begins: int) -> None:
        if found := first_fault(faults):
            trial = None if found.trial is None else begins + found.trial
            raise FaultFound(Occurrence(int(lanes[found.lane]), trial, found.fault))
