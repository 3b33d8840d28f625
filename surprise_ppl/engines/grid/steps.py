"""One state's step on the grid: log ∫ K(y | x)·p(x) dx at each new node y.

The kernel K may be far narrower than the spacing of the old nodes x, and far out in the tails so is the whole
integrand. Each integral therefore finds its own peak, and is summed there with log p interpolated. That keeps
the tails to a relative accuracy, which a surprising outcome needs. Nodes are on the last axis of every array.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.engines.grid.lines import LOWEST, Line, Pieces
from surprise_ppl.numerics.arrays import held, panel_rule
from surprise_ppl.numerics.special import HALF_LOG_TWO_PI

type Kernel = Callable[[Array], Array]  # It takes last values, as (points, rows, nodes), to log K.

_TINY = 1e-30
_NARROWEST = 1e-10  # The narrowest peak that is sought, in cells.
_NO_PEAK = -100.0  # Where a kernel's log stays below this, the new value can't be reached.
_NEAR = 2  # This many cells to either side of the peak's own have a finer rule.


def log_total(terms: Array) -> Array:
    """log Σ exp over the first axis."""
    terms = held(terms)
    top = lax.stop_gradient(terms.max(axis=0))
    return top + jnp.log(held(jnp.exp(terms - top)).sum(axis=0))


def in_front(values: Array) -> Array:
    """Take (rows, points) to (points, rows, 1), to meet the new nodes."""
    return jnp.moveaxis(values, -1, 0)[..., None]


def gaussian_step(
    old: Line, values: Array, new: Array, slope: Array, shift: Array, scale: Array, resolved: float
) -> Array:
    """For y ~ Normal(slope·x + shift, scale). The scale may be 0.

    Where the integrand's sd is `resolved` cells or more, the old nodes sum it.
    Elsewhere the integral of log p's local parabola
    has a closed form, and Gauss–Hermite nodes correct it for the higher terms.
    """
    count, values, target = len(old.nodes), jnp.maximum(values, LOWEST), new - shift
    spread = jnp.maximum(scale, _TINY)
    sources = in_front(old.nodes.reshape(*[1] * (values.ndim - 1), -1))
    residuals = (target - slope * sources) * (math.sqrt(0.5) / spread)
    terms = held(in_front(values + jnp.log(old.weights)) - residuals**2)
    summed = log_total(terms) - jnp.log(spread) - HALF_LOG_TWO_PI

    index = np.arange(count, dtype=float).reshape(sources.shape)
    best = held(jnp.where(terms == terms.max(axis=0), index, 0)).max(axis=0).astype(int)
    before, after = ((best + side).clip(0, count - 1) for side in (-1, 1))
    rise = jnp.take_along_axis(values, after, -1) - jnp.take_along_axis(values, before, -1)
    pull = scale**2 * rise / (old.nodes[after] - old.nodes[before]) + slope * (
        target - slope * old.nodes[best]
    )
    cell = best + (pull > 0)
    piece = Pieces.through(old, values).of_cells(cell)

    length, convexity = piece.offsets[1], jnp.maximum(piece.terms[2], 0)
    gradient, bend = piece.terms[1] - piece.terms[2] * length, 2 * (convexity - piece.terms[2])
    residual, precision = target - slope * piece.origin, slope**2 + scale**2 * bend + _TINY
    peak, width = (scale**2 * gradient + slope * residual) / precision, scale / jnp.sqrt(precision)
    slack = piece.smooth * length
    low, high = jnp.where(cell == 0, -jnp.inf, -slack), jnp.where(cell == count, jnp.inf, length + slack)
    centre = jnp.where(peak < low, low, jnp.where(peak > high, high, peak))
    missed = scale * (bend * residual - slope * gradient) / precision + slope * (peak - centre) / spread
    points, weights = (part.reshape(-1, *[1] * values.ndim) for part in np.polynomial.hermite_e.hermegauss(5))
    offsets = jnp.minimum(width, resolved * length) * points
    higher = piece.remainder(centre + offsets) + convexity * offsets * (2 * centre + offsets)
    correction = jnp.log(sum(weights / weights.sum() * jnp.exp(higher.clip(-3, 3))))
    local = piece.parabola(centre) - missed**2 / 2 - jnp.log(precision) / 2 + correction

    is_beyond = (length == 0) & (jnp.abs(centre) > 2 * width)
    return jnp.where((width < resolved * old.width_of(cell)) | is_beyond, local, summed)


def general_step(old: Line, values: Array, new: Array, kernel: Kernel, frozen: Kernel, order: int) -> Array:
    """For any kernel with at most one narrow peak. `frozen` is the same kernel with no gradient.

    Each cell has three Gauss–Legendre nodes. The cells around the peak have instead three panels of this
    `order` to either side of it, which widen away from it. A kink at the peak then costs no accuracy.
    """
    pieces, cells, rows = Pieces.through(old, values), len(old.nodes) - 1, [1] * values.ndim
    points, weights = (
        part.reshape(-1, cells).T.reshape(-1, *rows) for part in panel_rule(old.nodes[:, None], 3)
    )
    of_kernel = kernel(points)
    terms = held(pieces.at(old, points) + of_kernel)

    def integrand(at: Array) -> Array:
        at = held(at)
        return held(pieces.at(old, at) + kernel(at))

    # The peak is the kernel's own, unless the slope of p has moved the mass to a narrow peak elsewhere.
    spike, spike_width = _kernel_peak(
        old, frozen, new + 0 * of_kernel[0], points.ravel()[of_kernel.argmax(0)]
    )
    vertex, vertex_width = _vertex(points.ravel(), lax.stop_gradient(terms))
    heights = integrand(jnp.stack(jnp.broadcast_arrays(spike, vertex)))
    moved = (heights[1] > heights[0] + 1) & (vertex_width < 0.7 * old.width_of(old.cell_of(vertex)))
    centre, width = old.within(jnp.where(moved, vertex, spike)), jnp.where(moved, vertex_width, spike_width)

    cell = old.cell_of(centre)
    ends = old.at(jnp.stack([cell - 1 - _NEAR, cell + _NEAR]))
    sides = np.array([-1.0, 1.0]).reshape(2, *rows)
    is_open = (old.kind != "circle") & jnp.stack([cell <= 1, cell >= cells])
    reach = jnp.maximum(sides * (ends - centre), is_open * old.width_of(cell))
    distances, lengths = _widening(width, reach, order)
    near = integrand((centre + sides * distances).reshape(-1, *centre.shape))
    near += jnp.log(lengths).reshape(near.shape)

    apart = np.repeat(np.arange(1, cells + 1), 3).reshape(points.shape) - cell
    apart = (apart + cells // 2) % cells - cells // 2 if old.kind == "circle" else apart
    far = jnp.where(jnp.abs(apart) > _NEAR, terms + jnp.log(weights), 2 * LOWEST)
    return jnp.logaddexp(log_total(far), log_total(near))


def _kernel_peak(old: Line, kernel: Kernel, same: Array, best: Array) -> tuple[Array, Array]:
    """The last value from which each new one is likeliest, and that peak's width, by halving the stride."""
    starts = lax.stop_gradient(jnp.stack([same, best]))
    heights = kernel(starts)
    start = jnp.where(heights[0] >= heights[1], starts[0], starts[1])
    stride = old.width_of(old.cell_of(old.within(start)))

    def halve(found: tuple[Array, ...]) -> tuple[Array, ...]:
        centre, height, width, share = found
        length = stride * share
        left, right = kernel(jnp.stack([centre - length, centre + length]))
        top = jnp.maximum(height, jnp.maximum(left, right))
        centre += jnp.where(top > height, jnp.where(right > left, length, -length), 0)
        is_steep = (jnp.minimum(left, right) < top - 1) & (top > _NO_PEAK)
        return centre, top, jnp.where(is_steep, length / 2, width), share / 2

    def goes_on(found: tuple[Array, ...]) -> Array:
        *_, width, share = found
        return (share > _NARROWEST) & (stride * share > 0.05 * width).any()

    first: tuple[Array, ...] = start, heights.max(axis=0), stride, jnp.ones(())
    centre, _, width, _ = lax.while_loop(goes_on, halve, first)
    return centre, width


def _vertex(points: Array, heights: Array) -> tuple[Array, Array]:
    """The top and the width of the parabola through the highest point and its neighbours."""
    index = heights.argmax(axis=0).clip(1, len(points) - 2) + np.arange(-1, 2).reshape(
        3, *[1] * (heights.ndim - 1)
    )
    (left, middle, right), three = points[index], jnp.take_along_axis(heights, index, 0)
    slopes = (three[1] - three[0]) / (middle - left), (three[2] - three[1]) / (right - middle)
    bend = jnp.maximum(2 * (slopes[0] - slopes[1]) / (right - left), _TINY)
    top = ((left + middle) / 2 + slopes[0] / bend).clip(left, right)
    return top, jnp.maximum(lax.rsqrt(bend), _NARROWEST * (right - left))


def _widening(width: Array, reach: Array, order: int) -> tuple[Array, Array]:
    """A rule from 0 to `reach` for a peak at 0: one panel across it, and two in the log of the distance."""
    first, second = jnp.minimum(3 * width, reach / 3), jnp.minimum(12 * width, 2 * reach / 3)
    inner, inner_weights = panel_rule(jnp.stack([0 * first, first]), order)
    logs, log_weights = panel_rule(jnp.log(jnp.stack([first, second, reach])), order)
    outer = jnp.exp(logs)
    return jnp.concatenate([inner, outer]), jnp.concatenate([inner_weights, outer * log_weights])
