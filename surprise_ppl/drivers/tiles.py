"""Running the scan in tiles of lanes × trials, on every core.

A tile is small enough to stay in the processor's cache. Its shape is one of a few powers of two, so
data of a new length seldom compile anything.
"""

import functools
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surprise_ppl.drivers import scan
from surprise_ppl.drivers.faults import Occurrence, first_fault
from surprise_ppl.drivers.lanes import Lanes
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.engines.interface import Belief

type Progress = Callable[[int, int], None]  # trial updates done, and in all

_CACHED_NUMBERS = 2048  # in the beliefs of one tile's lanes
_TILE_NUMBERS = 2**18  # in those of all its trials
_VECTOR = 8
_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}

begin = jax.jit(scan.begin, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0, compiler_options=_COMPILER_OPTIONS)
def _advance(plan: Plan, setup: scan.Setup, belief: Belief, trials: Mapping[str, jax.Array]) -> Any:
    """`scan.advance` on data and outputs that have lanes first, as the caller stores them."""
    lanes_last = {name: jnp.moveaxis(values, 0, -1) for name, values in trials.items()}
    belief, (outputs, faults) = scan.advance(plan, setup, belief, lanes_last)
    return belief, {name: jnp.moveaxis(values, -1, 0) for name, values in outputs.items()}, faults


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _power_of_two(least: float) -> int:
    return 2 ** max(0, math.ceil(math.log2(least)))


def _belief_size(plan: Plan) -> int:
    return 2 * sum(math.prod(site.shape) for site in plan.program.latents)


def best_width(plan: Plan) -> int:
    """How many lanes a tile should have, given enough of them."""
    if not plan.engine.vectorised:
        return 1
    if jax.default_backend() != "cpu":
        return _power_of_two(2**22 / _belief_size(plan))
    return min(256, max(2 * _VECTOR, _power_of_two(_CACHED_NUMBERS / _belief_size(plan))))


class FaultFound(Exception):
    def __init__(self, occurrence: Occurrence) -> None:
        self.occurrence = occurrence


@dataclass
class Tiles:
    """`outputs` fills with arrays of (lanes, trials, *event)."""

    plan: Plan
    lanes: Lanes
    progress: Callable[[int], None]  # told of each tile's number of trial updates
    outputs: dict[str, np.ndarray] = field(default_factory=dict)

    @functools.cached_property
    def _width(self) -> int:
        count = self.lanes.count
        groups = math.ceil(count / best_width(self.plan))
        if count >= 4 * _VECTOR * cores() and jax.default_backend() == "cpu":
            groups = math.ceil(groups / cores()) * cores()
        width = math.ceil(count / groups)
        return _power_of_two(width) if width < _VECTOR else math.ceil(width / _VECTOR) * _VECTOR

    @functools.cached_property
    def height(self) -> int:
        if not self.plan.engine.vectorised:  # a trial costs far more than a call, and padding would too
            return 1 if self.plan.engine.islands else 2 ** min(8, max(3, self.lanes.length.bit_length() - 7))
        events = max(math.prod(rows.values.shape[2:]) for rows in self.lanes.trials.values())
        budget = _TILE_NUMBERS if jax.default_backend() == "cpu" else 2**27
        fitting = _power_of_two(budget / (self._width * max(_belief_size(self.plan), events)))
        return min(fitting, _power_of_two(max(128, self.lanes.length / 16)))

    def run(self, start: Belief | None = None, first_trial: int = 0) -> Belief:
        """Every lane's final belief, if the engine is vectorised. Raises `FaultFound`."""
        groups = range(0, self.lanes.count, self._width)
        work = functools.partial(self._run_group, start, first_trial)
        if len(groups) == 1:
            ends = [work(0)]
        else:
            with ThreadPoolExecutor(cores()) as pool:
                try:
                    ends = list(pool.map(work, groups))
                finally:
                    pool.shutdown(cancel_futures=True)
        if not self.plan.engine.vectorised:
            return None
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1)[..., : self.lanes.count], *ends)

    def _run_group(self, start: Belief | None, first_trial: int, first_lane: int) -> Belief:
        lanes = np.minimum(np.arange(first_lane, first_lane + self._width), self.lanes.count - 1)
        real = min(self._width, self.lanes.count - first_lane)
        with jax.enable_x64(True):  # the setting is local to a thread
            setup = self.lanes.setup(lanes)
            if start is None:
                belief, faults = begin(self.plan, setup)
                if self.lanes.vacant is not None:
                    faults = replace(faults, codes=np.where(self.lanes.vacant[lanes], 0, faults.codes))
                self._check(faults, lanes, 0)
            else:
                belief = jax.tree.map(lambda leaf: leaf[..., lanes], start)
            for begins in range(first_trial, self.lanes.length, self.height):
                height = min(self.height, self.lanes.length - begins)
                belief, outputs, faults = _advance(
                    self.plan, setup, belief, self._data(lanes, begins, height)
                )
                self._check(faults, lanes, begins)
                for name, values in outputs.items():
                    stored = self._stored(name, values.shape[2:])
                    stored[first_lane : first_lane + real, begins : begins + height] = np.asarray(values)[
                        :real, :height
                    ]
                self.progress(real * height)
            return belief if self.plan.engine.vectorised else None

    def _data(self, lanes: np.ndarray, begins: int, height: int) -> dict[str, np.ndarray]:
        data = {}
        for name, (values, of_lane) in self.lanes.trials.items():
            data[name] = np.empty((len(lanes), self.height, *values.shape[2:]))
            data[name][:, :height] = values[of_lane[lanes], begins : begins + height]
            data[name][:, height:] = np.nan
        return data

    def _stored(self, name: str, event_shape: tuple[int, ...]) -> np.ndarray:
        if name in self.outputs:
            return self.outputs[name]
        return self.outputs.setdefault(name, np.empty((self.lanes.count, self.lanes.length, *event_shape)))

    @staticmethod
    def _check(faults: scan.Faults, lanes: np.ndarray, begins: int) -> None:
        if found := first_fault(faults):
            trial = None if found.trial is None else begins + found.trial
            raise FaultFound(Occurrence(int(lanes[found.lane]), trial, found.fault))
