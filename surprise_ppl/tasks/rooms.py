"""Exploring a maze whose doors are rewired now and then."""

from itertools import accumulate

import numpy as np
import xarray as xr

from surprise_ppl.checks import Checks
from surprise_ppl.tasks.sequences import Seed, Sequence, change_points, for_each_seed

_CHECKS = Checks("The maze task's {}")
_DOORS = 4
_LONGEST_SIDE = 16
_DIMS = {"true_p": ("trial", "from_room", "class"), "layouts": ("layout", "from_room", "class")}


def maze(trials: int = 1000, *, hazard: float = 0.005, side: int = 4, seed: Seed = 0) -> xr.Dataset:
    """A random walk through `side` × `side` rooms on a torus, each with four doors (Faraji et al.).

    `environment` 1 is environment 0 with its rooms permuted. The walk starts in 0, and before each later
    trial the two swap with probability `hazard`; `change` marks those trials. A trial leads from `room` to
    `next_room`, and `x` numbers that among the other rooms. `layouts` holds both environments' probabilities
    of `x`, and `true_p` those in force.
    """
    _CHECKS.whole(1, trials=trials)
    _CHECKS.probability(hazard=hazard)
    _CHECKS.whole(3, _LONGEST_SIDE, side=side)
    rooms = int(side) ** 2

    def draw(rng: np.random.Generator) -> Sequence:
        changes, plan, choices = rng.spawn(3)
        change = change_points(changes, trials, hazard)
        environment = change.cumsum() % 2
        torus, names = _torus(side), plan.permutation(rooms)
        doors = np.stack([torus, names[torus][names.argsort()]])
        # With a table for each door of each environment, a step is one look-up.
        tables = doors.transpose(0, 2, 1).reshape(-1, rooms).tolist()
        taken = (environment * _DOORS + choices.integers(_DOORS, size=trials)).tolist()
        walk = np.array(
            [*accumulate(taken, lambda room, door: tables[door][room], initial=plan.integers(rooms))]
        )
        layouts = np.zeros((2, rooms, rooms - 1), np.float32)  # which holds quarters exactly
        np.put_along_axis(layouts, _among_others(doors, np.arange(rooms)[:, None]), 1 / _DOORS, axis=-1)
        return {
            "x": _among_others(walk[1:], walk[:-1]),
            "room": walk[:-1],
            "next_room": walk[1:],
            "environment": environment,
            "change": change,
            "true_p": layouts[environment],
            "layouts": layouts,
        }

    task = for_each_seed(draw, seed, _CHECKS, _DIMS)
    return task.assign_attrs(task=f"maze(hazard={hazard}, side={side})", rooms=rooms, classes=rooms - 1)


def between_rooms(p: xr.DataArray) -> xr.DataArray:
    """Probabilities over the other rooms, as square matrices [`from_room`, `to_room`]."""
    p = p.transpose(..., "from_room", "class")
    rooms = p.sizes["from_room"]
    square = np.zeros((*p.shape[:-1], rooms), p.dtype)
    square[..., ~np.eye(rooms, dtype=bool)] = p.values.reshape(*p.shape[:-2], -1)
    coordinates = {name: values for name, values in p.coords.items() if "class" not in values.dims}
    return xr.DataArray(square, coordinates, (*p.dims[:-1], "to_room"))


def _torus(side: int) -> np.ndarray:
    """The room behind each door of each room."""
    grid = np.arange(side**2).reshape(side, side)
    return np.stack([np.roll(grid, by, axis).ravel() for axis in (0, 1) for by in (-1, 1)], axis=1)


def _among_others(reached: np.ndarray, left: np.ndarray) -> np.ndarray:
    return reached - (reached > left)
