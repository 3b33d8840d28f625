"""Solving SMiLe's γ from its bound on the KL divergence. One solver serves every engine."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.interface import BELIEF, SCALED_LIKELIHOOD, Blend, on_path
from surprise_ppl.numerics.arrays import held

_MOST_STEPS = 60


class Path(Protocol):
    """The densities q_γ ∝ belief^(1−γ) · (scaled likelihood)^γ, as in a `Conditioning`."""

    def divergence(self, first: Blend, second: Blend) -> Array: ...

    def curvature(self, point: Blend) -> Array: ...


class _Search(NamedTuple):
    odds: Array
    low: Array
    high: Array
    active: Array
    steps: Array


def _at(odds: Array) -> Blend:
    rest = 1 / (1 + odds)
    return on_path(odds * rest, rest)


def bounded_step(path: Path, drive: Array) -> Blend:
    """The point q_γ at which KL(q_γ ‖ π) = B_max·drive/(1 + drive). SMiLe's drive is mS.

    The unknown is the odds γ/(1−γ), which keeps both γ and 1−γ accurate. The odds of √(KL/B_max) are
    nearly proportional to it, so Newton's method needs one to three steps. Gradients come from the
    implicit function theorem.
    """
    surprise = path.divergence(BELIEF, SCALED_LIKELIHOOD)
    most = path.divergence(SCALED_LIKELIHOOD, BELIEF)
    resolution = jnp.finfo(surprise.dtype)
    # At S = 0 the path has no length, and γ has a kink: its value and gradient are both taken as 0.
    smallest = float(resolution.tiny) ** 0.5
    stays = (surprise < smallest) | (most < smallest) | (drive < smallest)
    jumps = ~stays & ((drive >= 1 / resolution.eps) | jnp.isinf(surprise) | jnp.isinf(most))
    solved = ~(stays | jumps)
    surprise, most, drive = (jnp.where(solved, value, 1) for value in (surprise, most, drive))

    share = drive / (1 + drive)
    root = jnp.sqrt(share)
    target_odds = root * (1 + root) * (1 + drive)  # root/(1−root)

    def excess(odds: Array) -> Array:
        return jnp.where(solved, path.divergence(_at(odds), BELIEF) - share * most, odds - 1)

    def improve(search: _Search) -> _Search:
        odds, point = search.odds, _at(search.odds)
        divergence = path.divergence(point, BELIEF)
        reached = jnp.sqrt(divergence / most)
        below = reached < root
        low, high = jnp.where(below, odds, search.low), jnp.where(below, search.high, odds)

        # Newton's step on the odds from below, and on their inverse from above, so they stay positive.
        rise = point.likelihood**2 * point.belief * path.curvature(point)
        slope = rise / (2 * divergence * (1 - reached))  # of the reached odds, on log-log axes
        shortfall = target_odds * (1 - reached) / reached
        step = (jnp.maximum(shortfall, 1 / shortfall) - 1) / slope
        newton = jnp.where(below, odds * (1 + step), odds / (1 + step))
        inside = (newton >= low) & (newton <= high) & jnp.isfinite(newton) & (step >= 0)
        fallback = jnp.where(low == 0, high / 256, jnp.minimum(jnp.sqrt(low * high), low * 256))

        exact = jnp.abs(reached - root) <= 16 * resolution.eps * root
        moved = jnp.where(search.active & ~exact, jnp.where(inside, newton, fallback), odds)
        # The error left after a step is about that step squared.
        done = exact | (inside & (step < float(resolution.eps) ** (1 / 3))) | jnp.isnan(reached)
        return _Search(moved, low, high, search.active & ~done, search.steps + 1)

    def solve(_: object, start: Array) -> Array:
        search = _Search(start, jnp.zeros_like(start), jnp.full_like(start, jnp.inf), solved, jnp.asarray(0))
        return lax.while_loop(lambda s: s.active.any() & (s.steps < _MOST_STEPS), improve, search).odds

    # This start is exact for a Gaussian whose mean moves, and right to second order for any family.
    start = lax.stop_gradient(jnp.where(solved, target_odds * most / surprise, 1))
    odds = lax.custom_root(excess, start, solve, lambda slope, change: change / slope(jnp.ones_like(change)))
    point = _at(odds)
    return on_path(
        *held((jnp.where(solved, point.likelihood, jumps), jnp.where(solved, point.belief, stays)))
    )
