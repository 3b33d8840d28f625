"""What all tasks share: change points, and a sequence for each seed."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import xarray as xr

from surprise_ppl.checks import Checks
from surprise_ppl.tasks.truth import TRUTH_OF

type Seed = int | Iterable[int]
type Sequence = dict[str, np.ndarray]


def change_points(rng: np.random.Generator, trials: int, hazard: float | np.ndarray) -> np.ndarray:
    change = rng.random(trials) < hazard
    change[0] = False
    return change


def held(values: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The first of `values` on every trial before the first change, the second until the next, and so on."""
    return np.repeat(values, np.diff(np.flatnonzero(change), prepend=0, append=len(change)), axis=0)


def for_each_seed(
    draw: Callable[[np.random.Generator], Sequence],
    seed: Seed,
    checks: Checks,
    dims: Mapping[str, tuple[str, ...]] | None = None,
) -> xr.Dataset:
    """The arrays that `draw` returns, which lie along `trial` unless `dims` says otherwise.

    `draw` spawns a stream for each kind of draw, so that the number of trials does not shift them.
    """
    seeds = checks.seeds(seed)
    arrays: Sequence = {}
    for row, one in enumerate(seeds):
        for name, values in draw(np.random.default_rng(one)).items():
            if not row:
                arrays[name] = np.empty((len(seeds), *values.shape), values.dtype)
            arrays[name][row] = values
    task = xr.Dataset(
        {name: (("seed", *(dims or {}).get(name, ["trial"])), values) for name, values in arrays.items()},
        {"seed": seeds, "trial": np.arange(arrays["x"].shape[1])},
    )
    for site in ("mean", "p"):
        if f"true_{site}" in task:
            task[f"true_{site}"].attrs[TRUTH_OF] = site
    return task if isinstance(seed, Iterable) else task.isel(seed=0)
