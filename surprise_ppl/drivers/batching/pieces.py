"""Running a few long sequences as many short pieces, side by side.

Under a rule that forgets, the belief at any trial is set by the recent past. So each piece starts from
the belief that the end of the piece before it gives, without waiting for that piece's own start. The
result is kept only if every piece proves to have started where its predecessor ended.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from surprise_ppl.drivers.batching.devices import Devices
from surprise_ppl.drivers.batching.kernels import kernels
from surprise_ppl.drivers.batching.sinks import Arrays, Totals
from surprise_ppl.drivers.batching.tiles import FaultFound, Tiles, best_width
from surprise_ppl.drivers.lanes import Lanes, Rows
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.engines.interface import Belief

_SHORTEST_PIECE = 1024
_RUN_UP = 192  # trials for each block
_HEIGHT = 256
_WHOLE_VECTORS = 16  # lanes
_FEWEST_PIECES = 4
_LEAST_ROOM = 16  # for pieces. With less, the lanes run well whole, and a failed attempt costs much
_ATTEMPTS = 3

_same = jax.jit(lambda engine, first, second: engine.same(first, second), static_argnums=0)


def run_in_pieces[Held: (Arrays, Totals)](
    plan: Plan, lanes: Lanes, devices: Devices, new_sink: Callable[[int, int], Held]
) -> Held | None:
    """The outputs, or None if the sequences have to be run whole."""
    room = devices.threads * len(devices.members) * best_width(plan, devices) // lanes.count
    if not (lanes.rule.forgets and plan.engine.vectorised and room >= _LEAST_ROOM):
        return None
    # A trial refreshes one block, so many blocks remember for many times as long.
    run_up = _rounded_up(_RUN_UP * plan.engine.blocks, _HEIGHT)
    count = min(lanes.length // max(_SHORTEST_PIECE, run_up), room)
    if count < _FEWEST_PIECES:
        return None
    vector = max(1, _WHOLE_VECTORS // lanes.count)
    length = _rounded_up(lanes.length / (count // vector * vector or count), _HEIGHT)
    count = math.ceil(lanes.length / length)
    pieces = _cut(lanes, count, length)
    tiles = Tiles(plan, pieces, devices, lambda _: None, least_height=_HEIGHT)
    is_first = np.arange(pieces.count) % count == 0
    prior, faults = jax.device_get(kernels(plan, Devices(devices.members[:1])).begin(pieces.setup()))
    if np.any(faults.codes):
        return None

    def handed_on(ends: list[Belief]) -> Belief:
        def from_predecessor(first: np.ndarray, *groups: np.ndarray) -> np.ndarray:
            return np.where(
                is_first, first, np.roll(np.concatenate(groups, axis=-1)[..., : pieces.count], 1, axis=-1)
            )

        return jax.tree.map(from_predecessor, prior, *ends)

    try:
        starts = handed_on(tiles.run(None, prior, first_trial=length - max(run_up, length // 8)))
        for _ in range(_ATTEMPTS):
            sink = new_sink(pieces.count, length)
            used, starts = starts, handed_on(tiles.run(sink, starts))
            if np.all(_same(plan.engine, used, starts)):
                sink.join(lanes.count, lanes.length)
                return sink
    except FaultFound:
        pass  # the whole run will find the first one
    return None


def _rounded_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _cut(lanes: Lanes, count: int, length: int) -> Lanes:
    def repeated(rows: Rows) -> Rows:
        return rows._replace(of_lane=rows.of_lane.repeat(count))

    def cut(rows: Rows) -> Rows:
        event_shape = rows.values.shape[2:]
        padded = np.empty((len(rows.values), count * length, *event_shape))
        padded[:, : lanes.length], padded[:, lanes.length :] = rows.values, np.nan
        of_lane = (rows.of_lane[:, None] * count + np.arange(count)).ravel()
        return Rows(padded.reshape(-1, length, *event_shape), of_lane)

    return replace(
        lanes,
        count=lanes.count * count,
        rule_parameters={name: repeated(rows) for name, rows in lanes.rule_parameters.items()},
        settings={name: repeated(rows) for name, rows in lanes.settings.items()},
        trials={name: cut(rows) for name, rows in lanes.trials.items()},
    )
