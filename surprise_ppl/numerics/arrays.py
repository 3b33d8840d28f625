"""Sums, selections and quadrature for arrays whose last axis is the batch axis of independent sequences.

Parameter axes come first. One value per sequence therefore broadcasts against one vector each, and the
innermost loop of compiled code runs over the batch, where the processor's vector units apply.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FEW = 8  # Up to this many terms are quicker written out than in a loop.


def held[Tree](values: Tree) -> Tree:
    """Make XLA compute the values once and store them, instead of repeating the work for each use."""
    return lax.optimization_barrier(values)


def total(values: Array) -> Array:
    """The sum over the first axis."""
    # Fused into the sum, long work that makes `values` loses its vectorisation and runs ten times slower.
    return values[0] if len(values) == 1 else cheap_total(held(values))


def cheap_total(values: Array) -> Array:
    """`total` for values that take only a step or two of arithmetic, which are not worth storing."""
    if len(values) == 1:
        return values[0]
    return held(functools.reduce(jnp.add, list(values))) if len(values) <= _FEW else held(values).sum(axis=0)


def sum_of_products(first: Array, second: Array) -> Array:
    """Over the first axis. A few terms are written out, which XLA vectorises over the batch axis."""
    if len(first) > _FEW:
        return jnp.einsum("i...,i...->...", first, second)
    terms = [one * other for one, other in zip(first, second, strict=True)]
    return sum(terms[1:], terms[0])


def greatest(values: Array) -> Array:
    """The maximum over the first axis."""
    return held(functools.reduce(jnp.maximum, list(values))) if len(values) <= _FEW else values.max(axis=0)


def least(values: Array) -> Array:
    """The position on the first axis of the first smallest value."""
    if len(values) > _FEW:
        return held(values).argmin(axis=0)
    position, smallest = jnp.zeros(values.shape[1:], int), values[0]
    for at in range(1, len(values)):
        position, smallest = jnp.where(values[at] < smallest, at, position), jnp.minimum(values[at], smallest)
    return held(position)


def flatten(values: Array) -> Array:
    """Reshape (*shape, batch) to (size, batch)."""
    return values.reshape(-1, values.shape[-1])


def anywhere(flags: Array) -> Array:
    """For each sequence, whether any of its flags is set."""
    return flatten(flags).any(axis=0)


def one_hot(index: Array, size: int) -> Array:
    """Flags on a new first axis, set at the index."""
    return jnp.arange(size).reshape(size, *[1] * index.ndim) == index


def select[Tree](condition: Array, chosen: Tree, otherwise: Any) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def linear_combination[Tree](*terms: tuple[Array | float, Tree]) -> Tree:
    """Σ weight·tree. Terms whose weight is the Python number 0 cost nothing."""
    used = [(weight, tree) for weight, tree in terms if not (isinstance(weight, int | float) and weight == 0)]
    weights, trees = zip(*used or terms[:1], strict=True)

    def combine(*leaves: Array) -> Array:
        first, *others = (weight * leaf for weight, leaf in zip(weights, leaves, strict=True))
        return sum(others, first)

    return jax.tree.map(combine, *trees)


def difference[Tree](first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.subtract, first, second)


def fanned(centre: Array, width: Array, reaches: np.ndarray) -> Array:
    """Panel edges at these many widths to either side of the centre, on a new first axis."""
    steps = np.concatenate([-reaches[::-1], [0], reaches])
    return centre + width * steps.reshape(-1, *[1] * centre.ndim)


def panel_rule(edges: Array, order: int) -> tuple[Array, Array]:
    """Gauss–Legendre nodes and weights, on the first axis, between unsorted edges. They have no gradient."""
    edges = jnp.sort(lax.stop_gradient(edges), axis=0)
    middle, half = (edges[1:] + edges[:-1]) / 2, (edges[1:] - edges[:-1]) / 2
    points, weights = (v.reshape(-1, *[1] * edges.ndim) for v in np.polynomial.legendre.leggauss(order))
    flat = (-1, *edges.shape[1:])
    return (middle + half * points).reshape(flat), (half * weights).reshape(flat)
