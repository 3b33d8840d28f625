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

from surprise_ppl.drivers.lanes import Lanes, Rows
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.drivers.tiles import FaultFound, Tiles, begin, best_width, cores
from surprise_ppl.engines.interface import Belief

_SHORTEST_PIECE = 512
_FEWEST_PIECES = 8
_MOST_LANES = 16  # with more sequences than this, they fill the vector units themselves
_ATTEMPTS = 3

_same = jax.jit(lambda engine, first, second: engine.same(first, second), static_argnums=0)


def run_in_pieces(plan: Plan, lanes: Lanes, progress: Callable[[int], None]) -> dict[str, np.ndarray] | None:
    """The outputs as (lanes, trials, *event), or None if the sequences have to be run whole."""
    count = min(lanes.length // _SHORTEST_PIECE, cores() * best_width(plan) // lanes.count)
    if (
        not (lanes.rule.forgets and plan.engine.vectorised)
        or lanes.count > _MOST_LANES
        or count < _FEWEST_PIECES
    ):
        return None
    pieces = _cut(lanes, count)
    tiles = Tiles(plan, pieces, lambda _: None)
    is_first = np.arange(pieces.count) % count == 0
    prior, faults = begin(plan, pieces.setup())
    if np.any(faults.codes):
        return None

    def handed_on(ends: Belief) -> Belief:
        return jax.tree.map(
            lambda first, end: np.where(is_first, first, np.roll(end, 1, axis=-1)), prior, ends
        )

    try:
        starts = handed_on(tiles.run(prior, first_trial=max(0, pieces.length - _SHORTEST_PIECE)))
        for _ in range(_ATTEMPTS):
            used, starts = starts, handed_on(tiles.run(starts))
            if np.all(_same(plan.engine, used, starts)):
                progress(lanes.count * lanes.length)
                return {
                    name: values.reshape(lanes.count, -1, *values.shape[2:])[:, : lanes.length]
                    for name, values in tiles.outputs.items()
                }
    except FaultFound:
        pass  # the whole run will find the first one
    return None


def _cut(lanes: Lanes, count: int) -> Lanes:
    length = math.ceil(lanes.length / count)

    def repeated(rows: Rows) -> Rows:
        return rows._replace(of_lane=rows.of_lane.repeat(count))

    def cut(rows: Rows) -> Rows:
        event_shape = rows.values.shape[2:]
        padded = np.full((len(rows.values), count * length, *event_shape), np.nan)
        padded[:, : lanes.length] = rows.values
        of_lane = (rows.of_lane[:, None] * count + np.arange(count)).ravel()
        return Rows(padded.reshape(-1, length, *event_shape), of_lane)

    return replace(
        lanes,
        count=lanes.count * count,
        vacant=None,
        rule_parameters={name: repeated(rows) for name, rows in lanes.rule_parameters.items()},
        settings={name: repeated(rows) for name, rows in lanes.settings.items()},
        trials={name: cut(rows) for name, rows in lanes.trials.items()},
    )
