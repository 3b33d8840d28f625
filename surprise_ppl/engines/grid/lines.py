"""The axes of a moving belief's grid: their nodes, where those should go, and log densities between them.

An axis is a smooth map from a node's index to its coordinate, so the trapezoid rule converges exponentially
on it. The same map gives a coarse line of nodes and a fine one. On a circle the last node is the first again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Kind = Literal["real", "half", "bounded", "circle", "discrete"]

LIMITS = {"real": 1e30, "half": 150.0, "bounded": 28.0, "circle": math.inf}  # Beyond, values overflow.
LOWEST = -1e60  # A log density is held above this, so that its differences stay finite.
_FINER = 1.5  # The fine line has this many nodes to each coarse one, and reaches as many cells further.
_SMOOTHING, _MARGIN = 1.5, 14  # The width and the reach, in nodes, of the Gaussian that smooths the map.
_STENCIL = 8
_ROUGH = 0.03  # A polynomial whose last terms add this many nats has not converged.


class Line(NamedTuple):
    """The nodes and the quadrature weights of one axis. A circle's coordinate counts turns."""

    nodes: Array
    weights: Array
    kind: Kind

    @classmethod
    def of(cls, knots: Array, kind: Kind, fine: bool) -> Line:
        count, periodic = len(knots), kind == "circle"
        index = np.arange(-_MARGIN, count + _MARGIN)
        if periodic:
            extended = _periodic(knots, index)
        else:
            inner = index.clip(0, count - 1)
            extended = knots[inner] + (index - inner) * jnp.diff(knots)[inner.clip(0, count - 2)]
        values, slopes = _smoothing(count, fine, periodic)
        middle = knots[count // 2]
        return cls(middle + values @ (extended - middle), slopes @ (extended - middle), kind)

    @property
    def gaps(self) -> Array:
        return jnp.diff(self.nodes)

    def at(self, index: Array) -> Array:
        """The nodes with these indices, which go on round a circle and stop at the ends of a line."""
        if self.kind == "circle":
            return _periodic(self.nodes, index)
        return self.nodes[index.clip(0, len(self.nodes) - 1)]

    def within(self, points: Array) -> Array:
        return points - jnp.floor(points - self.nodes[0]) if self.kind == "circle" else points

    def distance(self, first: Array, second: Array) -> Array:
        gap = first - second
        return jnp.abs(gap - jnp.round(gap) if self.kind == "circle" else gap)

    def cell_of(self, points: Array) -> Array:
        """Cell k ends at node k. The first and the last lie beyond the ends of the line."""
        return jnp.searchsorted(self.nodes, points)

    def width_of(self, cell: Array) -> Array:
        return self.gaps[(cell - 1).clip(0, len(self.nodes) - 2)]


def _periodic(nodes: Array, index: Array | np.ndarray) -> Array:
    turns, within = divmod(index, len(nodes) - 1)
    return nodes[within] + turns


@functools.cache
def _smoothing(count: int, fine: bool, periodic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Matrices that take the extended knots to the nodes and to their weights."""
    beyond = _FINER * (fine and not periodic)
    size = round((count - 1 + 2 * beyond) * (_FINER if fine else 1)) + 1
    places, spacing = np.linspace(-beyond, count - 1 + beyond, size, retstep=True)
    offsets = (np.arange(-_MARGIN, count + _MARGIN) - places[:, None]) / _SMOOTHING
    values = np.where(np.abs(offsets) < 12, np.exp(-(offsets**2) / 2), 0)
    values /= values.sum(axis=1, keepdims=True)
    slopes = values * offsets * spacing / _SMOOTHING
    slopes[[0, -1]] /= 2
    return values, slopes


def _parabolas(values: Array, gaps: Array) -> tuple[Array, Array, Array]:
    """Each cell's slope, and the least and the greatest in size of the half-curvatures at its two ends.

    With the least, a parabola is exact for a Gaussian and can't overshoot beside a cliff.
    """
    slopes = jnp.diff(values) / gaps
    bends = jnp.diff(slopes) / (gaps[1:] + gaps[:-1])
    monotonic = jnp.abs(slopes) / gaps  # At the ends of the line, the parabola may not turn.
    left = jnp.concatenate([jnp.sign(bends[..., :1]) * monotonic[..., :1], bends], -1)
    right = jnp.concatenate([bends, jnp.sign(bends[..., -1:]) * monotonic[..., -1:]], -1)
    least = jnp.where((left > 0) == (right > 0), jnp.where(abs(left) < abs(right), left, right), 0)
    sizes = jnp.pad(jnp.abs(bends), [(0, 0)] * (values.ndim - 1) + [(1, 1)])
    return slopes, least, jnp.maximum(sizes[..., 1:], sizes[..., :-1])


class Pieces(NamedTuple):
    """A polynomial for each cell, in Newton's form, in the distance d from the cell's `origin`.

    It is in the coordinate itself, so that a Gaussian's log density is exact however far out.
    """

    origin: Array
    offsets: Array  # Of the nodes through which it passes, on the first axis.
    terms: Array  # The greater value at the cell's ends, and then the divided differences.
    smooth: Array  # Elsewhere it is a parabola, which holds only within its cell.

    @classmethod
    def through(cls, line: Line, values: Array) -> Pieces:
        """The nodes are on the last axis. Past the line's ends the density goes on falling, as a Gaussian."""
        count, periodic, values = len(line.nodes), line.kind == "circle", jnp.maximum(values, LOWEST)
        index = _stencils(count, periodic)
        offsets = line.at(jnp.asarray(index)) - line.nodes[:-1]
        table = jnp.moveaxis(values[..., index % (count - periodic)], -2, 0)
        spans = offsets.reshape(_STENCIL, *[1] * (values.ndim - 1), -1)
        terms = [jnp.maximum(table[0], table[1])]
        for order in range(1, _STENCIL):
            table = (table[1:] - table[:-1]) / (spans[order:] - spans[:-order])
            terms.append(table[0])
        products = jnp.abs(offsets[1] / 2 - offsets)
        last = (
            jnp.abs(terms[order]) * products[:order].prod(axis=0) for order in (-2 + _STENCIL, -1 + _STENCIL)
        )
        smooth = sum(last) < _ROUGH
        slopes, bends, _ = _parabolas(values, line.gaps)
        terms[2:] = [jnp.where(smooth, terms[2], bends), *(jnp.where(smooth, one, 0) for one in terms[3:])]

        # No row falls more slowly than the highest does, or a row that still rises would never end.
        highest = _parabolas(values.reshape(-1, count).max(axis=0), line.gaps)

        def beyond(end: int, outwards: int) -> Array:
            slope = bend = jnp.zeros(values.shape[:-1])
            for own_slopes, own_bends in ((slopes, bends), highest[:2]):
                slope = jnp.minimum(
                    slope, outwards * own_slopes[..., end] + own_bends[..., end] * line.gaps[end]
                )
                bend = jnp.minimum(bend, own_bends[..., end])
            parts = values[..., end], outwards * slope, bend
            return jnp.stack([*parts, *[jnp.zeros_like(slope)] * (_STENCIL - 3)])[..., None]

        return cls(
            jnp.concatenate([line.nodes[:1], line.nodes]),
            jnp.pad(offsets, ((0, 0), (1, 1))),
            jnp.concatenate([beyond(0, -1), jnp.stack(terms), beyond(-1, 1)], -1),
            jnp.pad(smooth, [(0, 0)] * (values.ndim - 1) + [(1, 1)]),
        )

    def of_cells(self, cell: Array) -> Pieces:
        """The axes of `cell` are (…, rows, points), and it may broadcast over the rows."""
        rows, count = self.smooth.shape[:-1], len(self.origin)
        flat = cell + count * np.arange(math.prod(rows)).reshape(*rows, 1)
        return Pieces(
            self.origin.take(cell, mode="clip"),
            jnp.stack([row.take(cell, mode="clip") for row in self.offsets]),
            jnp.stack([row.ravel().take(flat, mode="clip") for row in self.terms]),
            self.smooth.ravel().take(flat, mode="clip"),
        )

    def parabola(self, d: Array) -> Array:
        """The first three terms. They start from the cell's higher end, which a cliff can't round away."""
        (top, slope, bend), width = self.terms[:3], self.offsets[1]
        return top + slope * jnp.where(slope > 0, d - width, d) + bend * d * (d - width)

    def remainder(self, d: Array) -> Array:
        value = self.terms[-1]
        for order in range(_STENCIL - 2, -1, -1):
            value = value * (d - self.offsets[order]) + (self.terms[order] if order > 2 else 0)
        return value

    def at(self, line: Line, points: Array) -> Array:
        points = line.within(points)
        pieces = self.of_cells(line.cell_of(points))
        return pieces.parabola(points - pieces.origin) + pieces.remainder(points - pieces.origin)


@functools.cache
def _stencils(count: int, periodic: bool) -> np.ndarray:
    """For each cell, the indices of its two ends and then of the nearest other nodes."""
    around = np.array([0, 1, *(side for step in range(1, _STENCIL) for side in (-step, step + 1))])
    rows = [cell + around for cell in range(count - 1)]
    return np.transpose([row[periodic | ((row >= 0) & (row < count))][:_STENCIL] for row in rows])


class Resolution(NamedTuple):
    """How the nodes are shared out."""

    growth: float  # A cell is at most this share wider than its neighbour.
    enough: float  # Cells this share of a density's own scale are left as they are.
    depth: float  # The line covers each density until it is this many nats below its peak.
    near: float  # It covers this many of the belief's widths, however low the belief is there.
    moments: int  # It covers the densities' moments up to this order.
    far: float  # It follows a heavy tail for this many widths.


_ZOOM = 6  # A cell shrinks by at most this much in one round, since its own values are all that guide it.
_NARROWEST = 1e-4  # The scale of a cliff, in the density's widths.
_WIDEST_LOGIT = 3.0
_NEW_NODES = np.geomspace(1e-3, 1, 10)  # Where a line is lengthened, as shares of the new length.


def placed(
    lines: Sequence[Line], densities: Array, likelihood: Array | None, hidden: Array, wanted: Resolution
) -> list[tuple[Array, Array]]:
    """For each continuous axis, better knots, and whether its present nodes will do.

    `densities` are logs in the grid's coordinates, stacked, with the belief and the posterior first. The
    log `likelihood`, if given, is resolved even far from them. `hidden` marks nodes beside an unseen peak.
    """
    every, continuous = range(1, densities.ndim), [line for line in lines if line.kind != "discrete"]
    densities = jnp.maximum(densities - densities.max(tuple(every), keepdims=True), LOWEST)

    def profile(values: Array, axis: int) -> Array:
        return values.max(tuple(other for other in every if other != axis), keepdims=True)

    # Far from its peak, a density counts for more: in its mass, and more again in its moments.
    for_mass, for_moments, frames = jnp.zeros(()), jnp.zeros(()), []
    for axis, line in enumerate(continuous, start=1):
        heights, shape = profile(densities, axis), [-1 if other == axis else 1 for other in every]
        centre = line.nodes[heights.argmax(axis, keepdims=True)]
        width = jnp.where(heights > -2, line.weights.reshape(shape), 0).sum(axis, keepdims=True)
        nodes = line.nodes.reshape(shape)
        stretch = jnp.log1p(line.distance(nodes, centre) / width)
        for_mass += stretch
        for_moments += jnp.maximum(
            (1 + wanted.moments) * stretch, wanted.moments * (nodes - centre) * (line.kind == "half")
        )
        frames.append((centre.reshape(-1, 1), width.reshape(-1, 1)))

    found = []
    for axis, (line, (centre, width)) in enumerate(zip(continuous, frames, strict=True), start=1):

        def rows(values: Array, axis: int = axis) -> Array:
            return jnp.moveaxis(values, axis, -1).reshape(len(values), -1, values.shape[axis])

        weights = rows(jnp.broadcast_to(for_mass, densities.shape))
        rates = jnp.minimum(_rates(line, rows(densities), weights, wanted), 1 / (_NARROWEST * width)).max(0)
        if likelihood is not None:
            rivals = _rival_rates(line, rows(densities)[1], rows(likelihood[None])[0], wanted)
            rates = jnp.maximum(rates, jnp.minimum(rivals, 1 / (_NARROWEST * width.min())))
        beside = rows(hidden[None]).any(axis=(0, 1))
        rates = jnp.maximum(rates, (beside[1:] | beside[:-1]) * 2 * _ZOOM / line.gaps)
        heights = profile(densities + for_moments, axis).reshape(len(densities), -1)
        low, high, covered = _ends(line, heights, centre, width, wanted)
        knots, share = _spread(line, rates, low, high, wanted.growth)
        coarseness = (rates * line.gaps).max()
        found.append((knots, covered & (coarseness <= jnp.maximum(wanted.enough, 1.3 * share))))
    return found


def _rates(line: Line, values: Array, weights: Array, wanted: Resolution) -> Array:
    """For each density and cell, the inverse of the distance over which it changes, less where it is low."""
    gaps = line.gaps
    slopes, least, greatest = _parabolas(values, gaps)
    turns = jnp.abs(slopes) < -least * gaps
    vertex = (values[..., 1:] + values[..., :-1]) / 2 - (least * gaps**2 + slopes**2 / least) / 4
    top = jnp.where(turns, vertex, jnp.maximum(values[..., 1:], values[..., :-1]))
    depth = jnp.maximum(-top - jnp.maximum(weights[..., 1:], weights[..., :-1]), 0)
    squares = (2 * greatest + slopes**2 / (1 + jnp.maximum(-top, 0))) / (1 + depth / 6) ** 2
    return jnp.sqrt(jnp.where(depth < wanted.depth, squares, 0).max(axis=1))


def _rival_rates(line: Line, posterior: Array, likelihood: Array, wanted: Resolution) -> Array:
    """Far below the belief's peak, another may be growing: at the likelihood's peak, or where one was."""
    heights, index = posterior.max(axis=0), np.arange(len(line.nodes))
    is_peak = (heights > jnp.roll(heights, 1)) & (heights > jnp.roll(heights, -1))
    is_rival = is_peak.at[np.array([0, -1])].set(line.kind == "circle") & (heights < -12) & (heights > -2000)
    best = jnp.where(is_rival, heights, -jnp.inf).argmax()
    around = is_rival.any() & (abs(index - best) < len(index) // 16) & (heights < heights[best] + 1)
    likelihood = jnp.maximum(likelihood - likelihood.max(), LOWEST)
    has_few_peaks = jnp.diff((likelihood > -2).any(axis=0)).sum() <= 4  # A wave's could not all be resolved.
    counts = jnp.stack(jnp.broadcast_arrays(around, has_few_peaks))[:, None]
    values = jnp.stack([posterior - heights[best], likelihood])
    return _rates(line, values, jnp.where(counts, -6, -jnp.inf), wanted).max(axis=0)


def _ends(line: Line, heights: Array, centre: Array, width: Array, wanted: Resolution) -> tuple[Array, ...]:
    """Where the line should start and end, and whether it reaches far enough as it is."""
    nodes, limit = line.nodes, LIMITS[line.kind]
    if line.kind == "circle":
        return nodes[0], nodes[-1], jnp.asarray(True)
    away = jnp.abs(nodes - centre)
    heights = jnp.where(away < wanted.far * width, heights, -jnp.inf)
    needed = (heights > -wanted.depth).any(axis=0) | (away[0] < wanted.near * width[0])
    ends, outwards = np.array([0, -1]), np.array([-1, 1])
    short = needed[ends] & (outwards * nodes[ends] < 0.9 * limit)
    # The higher a density still is at the end, the further the line goes on.
    tops = jnp.minimum(heights[:, ends], 0)
    lengths = jnp.where(tops > -2, nodes[-1] - nodes[0], away[:, ends]) * (0.3 + 30 * jnp.exp(tops / 4))
    lengths = jnp.where(tops > -wanted.depth, lengths, 0).max(axis=0)
    lengths = jnp.maximum(lengths, 2 * wanted.near * width[0] - away[0, ends])
    inner = line.at(jnp.stack([needed.argmax() - 1, len(nodes) - needed[::-1].argmax()]))
    found = jnp.where(short.any(), nodes[ends] + short * outwards * lengths, inner).clip(-limit, limit)
    return found[0], found[1], ~short.any()


def _spread(line: Line, rates: Array, low: Array, high: Array, least_growth: float) -> tuple[Array, Array]:
    """Knots whose spacing is the same share of the local scale everywhere, and that share."""
    nodes, count = line.nodes, len(line.nodes)
    before, after = (low - nodes[0]).clip(max=0), (high - nodes[-1]).clip(min=0)
    points = [nodes[0] + before * _NEW_NODES[::-1], nodes, nodes[-1] + after * _NEW_NODES]
    edges = jnp.concatenate(points).clip(low, high)
    apart = jnp.minimum(line.distance(edges, nodes[1:, None]), line.distance(edges, nodes[:-1, None]))
    widest = _WIDEST_LOGIT if line.kind == "bounded" else high - low

    # Cells widen faster where the tails would otherwise take nearly all the nodes.
    sides = jnp.abs(jnp.stack([low, high]) - nodes[rates.argmax()])
    growth = jnp.maximum(least_growth, jnp.log1p(sides * rates.max()).sum() / (0.75 * count))

    def counted(log_share: Array) -> Array:
        spacing = jnp.maximum(jnp.exp(log_share) / rates, line.gaps / _ZOOM)
        graded = jnp.minimum((spacing[:, None] + growth * apart).min(axis=0), widest)
        return 2 * jnp.diff(edges) / (graded[1:] + graded[:-1])

    def bisect(step: Array, log_share: Array) -> Array:
        return log_share + jnp.where(counted(log_share).sum() > count - 1, 3, -3) * 0.5**step

    log_share = lax.fori_loop(0, 7, bisect, jnp.zeros(()))
    totals = jnp.concatenate([jnp.zeros(1), counted(log_share).cumsum()])
    return jnp.interp(totals[-1] * np.linspace(0, 1, count), totals, edges), jnp.exp(log_share)
