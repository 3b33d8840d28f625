"""Evidence of mass between the nodes, which the density's own values on them would not show.

There are two sources. The prior and each likelihood have a *ceiling* at each node: their value, or, where
interval arithmetic finds a peak beside the node, the height of that peak. Ceilings combine as the
densities do, so every belief has one. And a log density is smooth even where the density has underflowed,
so its slopes point to a narrow peak from far down its flanks.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.grid.mesh import Mesh
from surprise_ppl.engines.nodes.space import Space, floored, is_ruled_out
from surprise_ppl.model.graph import Slot
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Trial

_JUMP = 8  # A step this many times those beside it is a jump.
_SEEN = 4.0  # The nodes see a peak whose flanks, extended, meet no more than this far above them.
_PLAUSIBLE = 50.0  # A bound on a log density this far above every node is taken for an overflow.
_DIP = 0.05  # A hidden dip counts as a peak of this height, so that many dips do not add up to a high one.


class Lattice:
    """The nodes of some boxes, as neighbours along each axis. Values hold them flat, on the last axis."""

    def __init__(self, coordinates: Array, sides: Sequence[int] = ()) -> None:
        """The coordinates are (dimensions, nodes, boxes). Boxes are cubes, unless `sides` are given."""
        dimensions, nodes, boxes = coordinates.shape
        self.shape = (*(sides or [round(nodes ** (1 / dimensions))] * dimensions), boxes)
        self.axes = range(-dimensions - 1, -1)
        grids = coordinates.reshape(dimensions, *self.shape)
        self.gaps = []
        for grid, axis in zip(grids, self.axes, strict=True):
            line = grid[tuple(slice(None if other == axis else 1) for other in self.axes)]
            self.gaps.append(jnp.diff(line, axis=axis))

    def _unfolded(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], *self.shape)

    def extremes(self, values: Array) -> tuple[Array, Array]:
        least = most = self._unfolded(values)
        for axis in self.axes:
            least = jnp.fmin(least, jnp.fmin(*_beside(least, axis)))
            most = jnp.fmax(most, jnp.fmax(*_beside(most, axis)))
        return least.reshape(values.shape), most.reshape(values.shape)

    def steps(self, values: Array) -> Array:
        """The lesser of the steps to either side, so that a lone jump does not count."""
        sizes = (jnp.abs(jnp.diff(self._unfolded(values), axis=axis)) for axis in self.axes)
        return jnp.stack(
            [
                _at_nodes(jnp.fmin(size, jnp.fmax(*_beside(size, axis, mirror=True))), axis)
                for size, axis in zip(sizes, self.axes, strict=True)
            ]
        ).reshape(-1, *values.shape)

    def crossings(self, values: Array) -> Array:
        grid, found = self._unfolded(values), []
        for axis in self.axes:
            left, right = _part(grid, axis, None, -1), _part(grid, axis, 1, None)
            size = jnp.abs(right - left)
            smooth = size <= _JUMP * jnp.fmax(*_beside(size, axis, mirror=True))
            found.append(_at_nodes(((left < 0) != (right < 0)) & smooth, axis))
        return functools.reduce(jnp.logical_or, found).reshape(values.shape)

    def rises(self, values: Array, trusted: Array | bool = False) -> Array:
        """For each axis, how far the lines through the nodes on either side of a gap meet above it.

        That bounds a concave function. The gap at a box's face has a line on one side only, which counts if
        the function bends no faster than a parabola, or in a `trusted` box.
        """
        grid, found = self._unfolded(values), []
        for gaps, axis in zip(self.gaps, self.axes, strict=True):
            left, right = _part(grid, axis, None, -1), _part(grid, axis, 1, None)
            slopes = (right - left) / gaps

            def face(
                near: int, far: int, slopes: Array = slopes, gaps: Array = gaps, axis: int = axis
            ) -> Array:
                bend, stretch = (
                    _entry(part, axis, far) / _entry(part, axis, near) for part in (slopes, gaps)
                )
                return jnp.where(trusted | ((bend > 0.5) & (bend < 2 + stretch)), jnp.inf, -jnp.inf)

            from_left = jnp.concatenate([face(1, 2), _part(slopes, axis, None, -1)], axis)
            from_right = jnp.concatenate([-_part(slopes, axis, 1, None), face(-2, -3)], axis)
            rise = jnp.minimum(left + from_left * gaps, right + from_right * gaps) - jnp.maximum(left, right)
            found.append(_at_nodes(jnp.where((rise > 0) & ~is_ruled_out(-rise), rise, 0), axis))
        return jnp.stack(found).reshape(-1, *values.shape)

    def overshoot(self, values: Array) -> Array:
        return self.rises(values).sum(axis=0)


def _part(values: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return lax.slice_in_dim(values, start, stop, axis=values.ndim + axis)


def _entry(values: Array, axis: int, index: int) -> Array:
    return _part(values, axis, index, index + 1 or None)


def _beside(values: Array, axis: int, mirror: bool = False) -> tuple[Array, Array]:
    """The entries before and after each. At the ends, the entry itself or its one neighbour stands in."""
    first, last = _entry(values, axis, int(mirror)), _entry(values, axis, -1 - mirror)
    return (
        jnp.concatenate([first, _part(values, axis, None, -1)], axis),
        jnp.concatenate([_part(values, axis, 1, None), last], axis),
    )


def _at_nodes(of_gaps: Array, axis: int) -> Array:
    """For each node, the greater of the values in the gaps to either side."""
    before = jnp.concatenate([_entry(of_gaps, axis, 0), of_gaps], axis)
    return jnp.maximum(before, jnp.concatenate([of_gaps, _entry(of_gaps, axis, -1)], axis))


class Bounded(NamedTuple):
    """A log density on the nodes, as (trials, nodes, boxes, 1)."""

    value: Array
    ceiling: Array
    steepness: Array  # (dimensions, boxes): The greatest entry marks the axis that best separates a peak.


def bounded(
    space: Space, trial: Trial, sites: Iterable[Site], position: Array, sides: Sequence[int] = ()
) -> Bounded:
    """The log density of these sites, with its ceiling. Positions are (coordinates, nodes, boxes, 1)."""
    sites, dimensions = list(sites), len(space.extents)
    lattice, points = Lattice(position[:dimensions, ..., 0], sides), position.reshape(len(position), -1)
    # Kinks leave small overestimates, and splitting them away is cheap only on a line.
    slight = 0.05 if dimensions == 1 else 1.0

    def of_sequence(known: Mapping[Slot, Any]) -> tuple[list[tuple[Array, Array]], Array]:
        enclosure = space.point_function(known, sites).enclose(
            points[:dimensions], points[dimensions:], lattice
        )
        pairs = []
        for interval in enclosure.outputs:
            value = ceiling = interval.value
            if interval.low is not None:
                (low, high), (least, most) = interval.ends, lattice.extremes(value)
                enough = jnp.where(enclosure.unresolved, 0, slight)
                best = jnp.where(jnp.isfinite(value), value, 0).max(axis=-1, keepdims=True)
                high = jnp.where(high < jnp.maximum(best, 0) + _PLAUSIBLE, high, most + 2 * slight)
                ceiling = jnp.where(least - low > enough, value + _DIP * jnp.minimum(least - low, 1), value)
                ceiling = jnp.where(high > most + enough, high, ceiling)
            pairs.append((value, ceiling))
        return pairs, enclosure.steepness

    pairs, steepness = trial.model.per_sequence(of_sequence)
    value, ceiling = (
        space.weighted_total(trial, sites, [part.swapaxes(-1, -2) for part in parts]).reshape(
            -1, *position.shape[1:]
        )
        for parts in zip(*pairs, strict=True)
    )
    return Bounded(value, ceiling, steepness[..., 0].reshape(dimensions, *position.shape[1:3]).max(axis=1))


@dataclass(frozen=True)
class CeilingSpace(Space):
    """Positions come twice on the last axis, and a log density is given with its ceiling beside it.

    A replay of the history on this space therefore gives the belief's ceiling too.
    """

    def _log_density(self, trial: Trial, sites: Iterable[Site], position: Array) -> Array:
        return jnp.concatenate(bounded(self, trial, sites, position[..., :1])[:2], axis=-1)


class Suspect(NamedTuple):
    """A density that the mesh must resolve. Both are normalised by the total on the nodes."""

    log_density: Array
    ceiling: Array
    log_prior: Array  # The prior's factor in it, or zero if it has none.


def hidden_mass(
    space: Space, mesh: Mesh, position: Array, log_volume: Array, suspects: list[Suspect], steepness: Array
) -> Array:
    """The greatest share of any of the densities that each box might hide, as (axes, boxes)."""
    dimensions, shape = len(space.extents), log_volume.shape[:2]
    log_density, ceiling, log_prior = (jnp.stack(parts)[..., 0] for parts in zip(*suspects, strict=True))
    log_volume, log_density = log_volume[..., 0], floored(log_density)

    def share(height: Array, gap: Array, counts: Array) -> Array:
        # A peak that the nodes miss by more is narrower, as a Gaussian's width goes with 1/√gap.
        log_mass = jnp.where(counts, height + log_volume, -jnp.inf)
        narrowing = jnp.where(counts, jnp.minimum(gap, 1) * lax.rsqrt(1 + jnp.minimum(gap, 1e16)), 0)
        return (jnp.exp(jnp.minimum(log_mass, 100)) * narrowing).max(axis=(-3, -2))

    gap = ceiling - log_density
    along = jnp.arange(dimensions)[:, None] == (steepness + 1e-30 * mesh.width).argmax(axis=0)
    under_ceilings = jnp.where(along, share(ceiling, gap, gap > 0), 0)

    highest = _holds_highest_node(space, mesh, jnp.where(mesh.used, log_density.max(axis=1), -jnp.inf))
    trusted = highest.reshape(len(highest), *[1] * dimensions, -1)
    rises = Lattice(position[:dimensions, ..., 0]).rises(log_density.reshape(len(suspects), -1), trusted)
    rises, highest = rises.reshape(dimensions, -1, *shape), highest[:, None]
    rise = rises.sum(axis=0)
    peak = log_density + rise
    if dimensions > 1:
        # Along a funnel these lines overshoot without end. So a peak is not taken to fit the data much
        # better than the best node that matters, nor to rise above a ceiling that was found for it.
        fit = jnp.where(log_density + log_volume > -20, log_density - log_prior, -jnp.inf)
        most = log_prior + fit.max(axis=(1, 2), keepdims=True) + _SEEN
        peak = jnp.where(highest, peak, jnp.where(gap > 1, -jnp.inf, jnp.minimum(peak, most)))
    between_flanks = share(peak, rise, (rises > _SEEN) & (rises == rises.max(axis=0)))

    divisible = mesh.width > float(jnp.finfo(gap.dtype).eps) ** 0.7
    return jnp.where(divisible, jnp.maximum(under_ceilings, between_flanks), 0)


def _holds_highest_node(space: Space, mesh: Mesh, tops: Array) -> Array:
    """For each density, the boxes in which each hypothesis has its own peak, however slight its share."""
    if space.choices:
        index = jnp.ravel_multi_index(tuple(mesh.hypothesis.astype(int)), space.choices, mode="clip")
        best = jax.ops.segment_max(tops.T, index, math.prod(space.choices))[index].T
    else:
        best = tops.max(axis=-1, keepdims=True)
    return tops >= best - 1e-6 * (1 + jnp.abs(best))
