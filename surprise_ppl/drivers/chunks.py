"""Dividing the scan among cores and devices, in chunks of sequences × trials.

A chunk is small enough to stay in the processor's cache, so memory does not grow with the work. Its shape is
one of a few, so data of a new length seldom compile anything.
"""

import functools
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from surprise_ppl.drivers import scan
from surprise_ppl.drivers.devices import COMPILER_OPTIONS, Devices
from surprise_ppl.drivers.scan import Batch, Occurrence, Rows
from surprise_ppl.drivers.storage import Arrays, Sink, Totals
from surprise_ppl.plan import Plan, Setup, State

_AXIS = "sequences"


class _Kernels(NamedTuple):
    init: Callable[[Setup], Any]
    advance: Callable[[Setup, State, Mapping[str, Any]], Any]


@functools.lru_cache(maxsize=256)
def _kernels(plan: Plan, summary: scan.Summary | None, devices: Devices) -> _Kernels:
    def chunk(setup: Setup, state: State, trials: Mapping[str, jax.Array]) -> Any:
        state, (outputs, faults) = scan.advance(plan, setup, state, trials, summary)
        if summary:
            outputs = {name: values.sum(axis=0, keepdims=True) for name, values in outputs.items()}
        return state, outputs, faults

    init, advance = (_sharded(run, devices) for run in (functools.partial(scan.init, plan), chunk))
    return _Kernels(jax.jit(init), jax.jit(advance, compiler_options=COMPILER_OPTIONS))


def _sharded(run: Callable[..., Any], devices: Devices) -> Callable[..., Any]:
    """Each device runs its own share of the sequences, with its own loops, and none waits for another."""
    if len(devices.members) == 1:
        return run

    def on_device(constants: Any, seed: Any, shared_out: Any) -> Any:
        arguments, parameters, *others = scan.batch_last(shared_out)
        return scan.batch_first(run(Setup(constants, arguments, parameters, seed), *others))

    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    mesh = Mesh(np.array(devices.members), (_AXIS,))
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=split, check_vma=False
    )

    def sharded(setup: Setup, *others: Any) -> Any:
        shared_out = scan.batch_first((setup.arguments, setup.parameters, *others))
        return scan.batch_last(mapped(setup.constants, setup.seed, shared_out))

    return sharded


_VECTOR = 8
# How many numbers a device's states hold in one trial of a chunk, and in the whole chunk.
_CPU_BUDGETS = (2**11, 2**19)
_ACCELERATOR_BUDGETS = (2**22, 2**27)
_WIDEST_ON_CPU, _NARROWEST = 256, 128
# XLA runs a scan as one loop only while its inputs are small. Otherwise it schedules each trial's operations
# one by one, which takes over a microsecond a trial, and a narrow chunk has too little work to hide that.
_NARROW, _MOST_IN_ONE_LOOP = 16, 2**14


class FaultFound(Exception):
    def __init__(self, occurrence: Occurrence) -> None:
        self.occurrence = occurrence


def _power_of_two(least: float) -> int:
    return 2 ** max(0, math.ceil(math.log2(least)))


def best_width(plan: Plan, devices: Devices) -> int:
    """How many sequences a device should have in a chunk, given enough of them."""
    if not plan.cost.batched:
        return 1
    held = plan.cost.held
    if not devices.is_cpu:
        return _power_of_two(_ACCELERATOR_BUDGETS[0] / held)
    narrowest = min(_NARROWEST, max(_VECTOR, _power_of_two(_CPU_BUDGETS[1] / held)))
    return min(_WIDEST_ON_CPU, max(narrowest, _power_of_two(_CPU_BUDGETS[0] / held)))


@dataclass
class Chunks:
    plan: Plan
    summary: scan.Summary | None
    batch: Batch
    devices: Devices
    progress: Callable[[int], None]  # It is told each chunk's number of trial updates.
    least_height: int = 128  # A chunk has fewer trials only if the cache is too small.
    _stop: threading.Event = field(default_factory=threading.Event)

    @functools.cached_property
    def _width(self) -> int:
        shards, threads = len(self.devices.members), self.devices.threads
        count = math.ceil(self.batch.count / shards)
        groups = math.ceil(count / best_width(self.plan, self.devices))
        if count > _VECTOR * threads:
            groups = math.ceil(groups / threads) * threads
        width = math.ceil(count / groups)
        return shards * (_power_of_two(width) if width < _VECTOR else math.ceil(width / _VECTOR) * _VECTOR)

    @functools.cached_property
    def _height(self) -> int:
        if self.plan.cost.slow:  # A trial costs far more than a call, and padding would too.
            return 1 if self.plan.is_sampled else 2 ** min(8, max(3, self.batch.length.bit_length() - 7))
        events = max(math.prod(rows.values.shape[2:]) for rows in self.batch.trials.values())
        budget = (_CPU_BUDGETS if self.devices.is_cpu else _ACCELERATOR_BUDGETS)[1] * len(
            self.devices.members
        )
        fitting = _power_of_two(budget / (self._width * max(self.plan.cost.read, events)))
        if self.devices.is_cpu and self._width <= _NARROW:
            size = self._width * _power_of_two(len(self.batch.trials) * events + 1)
            fitting = min(fitting, max(self.least_height, _MOST_IN_ONE_LOOP // size))
        return min(fitting, _power_of_two(max(self.least_height, self.batch.length / 16)))

    def run(self, sink: Sink | None, start: State | None = None, first_trial: int = 0) -> list[State]:
        """Each group of sequences' final state, if `start` gives the first. Raises `FaultFound`."""
        groups = range(0, self.batch.count, self._width)
        work = functools.partial(self._run_group, sink, start, first_trial)
        if len(groups) == 1 or self.devices.threads == 1:
            return list(map(work, groups))
        with ThreadPoolExecutor(self.devices.threads) as pool:
            try:
                return list(pool.map(work, groups))
            except BaseException:  # A fault or an interrupt need not wait for the other groups.
                self._stop.set()
                raise

    def _run_group(
        self, sink: Sink | None, start: State | None, first_trial: int, first_sequence: int
    ) -> State:
        if self._stop.is_set():
            return None
        sequences = np.minimum(np.arange(first_sequence, first_sequence + self._width), self.batch.count - 1)
        init, advance = _kernels(self.plan, self.summary, self.devices)
        # Both settings are local to a thread.
        with jax.enable_x64(True), jax.default_device(self.devices.members[0]):
            setup = self.batch.setup(sequences)
            if start is None:
                state, faults = init(setup)
                _raise_any(faults.first(~self.batch.vacant(sequences)), sequences, 0)
            else:
                state = jax.tree.map(lambda leaf: leaf[..., sequences], start)
            # Each chunk is sent off before the last one is collected, so that the device never waits.
            unread = None
            for begins in range(first_trial, self.batch.length, self._height):
                trials = slice(begins, min(begins + self._height, self.batch.length))
                state, *results = advance(setup, state, self._data(sequences, trials))
                if unread:
                    unread()
                unread = functools.partial(self._collect, sink, sequences, trials, *results)
                if self._stop.is_set():
                    return None
            if unread:
                unread()
        return None if start is None else state

    def _collect(
        self,
        sink: Sink | None,
        sequences: np.ndarray,
        trials: slice,
        outputs: Mapping[str, jax.Array],
        faults: scan.Faults,
    ) -> None:
        width, height = sequences[-1] + 1 - sequences[0], trials.stop - trials.start
        _raise_any(faults.first(np.arange(self._height)[:, None] < height), sequences, trials.start)
        if sink:
            real = {name: np.asarray(values)[:height, ..., :width] for name, values in outputs.items()}
            by_sequence = {
                name: values.transpose(-1, *range(values.ndim - 1)) for name, values in real.items()
            }
            sink.take(slice(int(sequences[0]), int(sequences[-1]) + 1), trials, by_sequence)
        self.progress(int(width * height))

    def _data(self, sequences: np.ndarray, trials: slice) -> dict[str, np.ndarray]:
        data, height = {}, trials.stop - trials.start
        for name, (values, index) in self.batch.trials.items():
            data[name] = np.empty((self._height, *values.shape[2:], len(sequences)))
            data[name][:height] = np.moveaxis(values[index[sequences], trials], 0, -1)
            data[name][height:] = np.nan
        return data


def _raise_any(found: Occurrence | None, sequences: np.ndarray, begins: int) -> None:
    if found:
        trial = None if found.trial is None else begins + found.trial
        raise FaultFound(Occurrence(int(sequences[found.sequence]), trial, found.fault))


_SHORTEST_SEGMENT = 1024
_RUN_UP = 192  # A segment's start is found from this many trials for each block.
_HEIGHT = 256
_WHOLE_VECTORS = 16  # A multiple of this many sequences fills the processor's vectors.
_FEWEST_SEGMENTS = 4
_LEAST_ROOM = (
    16  # With room for fewer segments, the sequences run well whole, and a failed attempt costs much.
)
_ATTEMPTS = 3

_same = jax.jit(lambda plan, first, second: plan.same(first, second), static_argnums=0)


def run_in_segments[Held: (Arrays, Totals)](
    plan: Plan,
    summary: scan.Summary | None,
    batch: Batch,
    devices: Devices,
    new_sink: Callable[[int, int], Held],
) -> Held | None:
    """Run a few long sequences as many short segments, side by side. Returns None if they must run whole.

    If a learner forgets, its state at any trial is set by the recent past. So each segment starts from the
    state that the end of the one before it gives, without waiting for that one's own start. The result is
    kept only if every segment proves to have started where its predecessor ended.
    """
    room = devices.threads * len(devices.members) * best_width(plan, devices) // batch.count
    if not (plan.cost.forgets and room >= _LEAST_ROOM):
        return None
    # A trial refreshes one block, so many blocks remember for many times as long.
    run_up = _rounded_up(_RUN_UP * plan.cost.blocks, _HEIGHT)
    count = min(batch.length // max(_SHORTEST_SEGMENT, run_up), room)
    if count < _FEWEST_SEGMENTS:
        return None
    vector = max(1, _WHOLE_VECTORS // batch.count)
    length = _rounded_up(batch.length / (count // vector * vector or count), _HEIGHT)
    count = math.ceil(batch.length / length)
    segments = _cut(batch, count, length, plan.outcomes)
    chunks = Chunks(plan, summary, segments, devices, lambda _: None, least_height=_HEIGHT)
    is_first = np.arange(segments.count) % count == 0
    initial, faults = jax.device_get(
        _kernels(plan, summary, Devices(devices.members[:1])).init(segments.setup())
    )
    if np.any(faults.codes):
        return None

    def handed_on(ends: list[State]) -> State:
        def from_predecessor(first: np.ndarray, *groups: np.ndarray) -> np.ndarray:
            return np.where(
                is_first, first, np.roll(np.concatenate(groups, axis=-1)[..., : segments.count], 1, axis=-1)
            )

        return jax.tree.map(from_predecessor, initial, *ends)

    try:
        starts = handed_on(chunks.run(None, initial, first_trial=length - max(run_up, length // 8)))
        for _ in range(_ATTEMPTS):
            sink = new_sink(segments.count, length)
            used, starts = starts, handed_on(chunks.run(sink, starts))
            if np.all(_same(plan, used, starts)):
                sink.join(batch.count, batch.length)
                return sink
    except FaultFound:
        pass  # The run of the whole sequences will find the first fault.
    return None


def _rounded_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _cut(batch: Batch, count: int, length: int, outcomes: list[str]) -> Batch:
    """The last segment is filled with missing trials, whose other columns stay valid for a step."""

    def repeated(rows: Rows) -> Rows:
        return rows._replace(rows=rows.rows.repeat(count))

    def cut(name: str, rows: Rows) -> Rows:
        event_shape = rows.values.shape[2:]
        padded = np.empty((len(rows.values), count * length, *event_shape))
        padded[:, : batch.length] = rows.values
        padded[:, batch.length :] = np.nan if name in outcomes else rows.values[:, -1:]
        index = (rows.rows[:, None] * count + np.arange(count)).ravel()
        return Rows(padded.reshape(-1, length, *event_shape), index)

    return replace(
        batch,
        count=batch.count * count,
        parameters={name: repeated(rows) for name, rows in batch.parameters.items()},
        settings={name: repeated(rows) for name, rows in batch.settings.items()},
        trials={name: cut(name, rows) for name, rows in batch.trials.items()},
    )
