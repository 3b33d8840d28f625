"""The observer's outputs as a spline in one parameter, for engines too slow to run at every step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.interpolate import CubicSpline

from surprise_ppl.drivers.batching.sinks import require_memory
from surprise_ppl.fitting.likelihood import Scanned
from surprise_ppl.fitting.threads import Progress, compiled, in_threads

FIRST_KNOTS, MOST_KNOTS = 33, 129
_REACH = float(np.arcsinh(10.0))  # knots are even in arcsinh of the standard value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Arrays are (sequences, knots, trials, …), and slopes are per interval. It is flat beyond the ends."""

    values: Mapping[str, Any]
    slopes: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        scanned: Scanned,
        periods: Mapping[str, float],
        progress: Progress,
        coarser: Table | None = None,
    ) -> Table:
        """With twice the intervals of `coarser`, whose knots are kept."""
        count = 2 * coarser.knots - 1 if coarser else FIRST_KNOTS
        knots = np.sinh(np.linspace(-_REACH, _REACH, count))
        lanes = next(iter(scanned.trials.values())).shape[-1]
        shapes = jax.eval_shape(Scanned.outputs, scanned, np.zeros((1, lanes)))
        size = 32 * count * sum(shape.size for shape in shapes.values())
        require_memory(size, "The table of the observer's outputs", "Give tabulate=False.")
        points = [np.full((1, lanes), knot) for knot in (knots[1::2] if coarser else knots)]
        runs = in_threads(compiled(Scanned.outputs, scanned, points[0]), points, "Tabulating", progress)
        values = {name: np.stack([run[name] for run in runs], axis=1) for name in shapes}
        for name, new in values.items():
            if coarser:
                new = np.insert(np.asarray(coarser.values[name]), np.arange(1, coarser.knots), new, axis=1)
            new = _filled_outwards(new)
            values[name] = np.unwrap(new, period=periods[name], axis=1) if name in periods else new
        steps = np.arange(count)
        slopes = {name: CubicSpline(steps, v, axis=1)(steps, 1) for name, v in values.items()}
        return jax.device_put(cls(values, slopes))

    @property
    def knots(self) -> int:
        return next(iter(self.values.values())).shape[1]

    def outputs(self, standard: Array) -> dict[str, Array]:
        position = jnp.clip(jnp.arcsinh(standard[0]) / _REACH / 2 + 0.5, 0, 1) * (self.knots - 1)
        left = jnp.minimum(position.astype(int), self.knots - 2)

        def hermite(values: Array, slopes: Array, left: Array, share: Array) -> Array:
            first, rise = values[left], values[left + 1] - values[left]
            bend = (1 - share) * (slopes[left] - rise) - share * (slopes[left + 1] - rise)
            return first + share * (rise + (1 - share) * bend)

        return {
            n: jax.vmap(hermite)(v, self.slopes[n], left, position - left) for n, v in self.values.items()
        }


def _filled_outwards(values: np.ndarray) -> np.ndarray:
    """Where the engine fails at an extreme value, the nearest knot at which it worked stands in."""
    middle = values.shape[1] // 2
    values[:, middle] = np.nan_to_num(values[:, middle], nan=0, posinf=0, neginf=0)
    for knot in (*range(middle + 1, values.shape[1]), *range(middle - 1, -1, -1)):
        inner = values[:, knot - np.sign(knot - middle)]
        values[:, knot] = np.where(np.isfinite(values[:, knot]), values[:, knot], inner)
    return values
