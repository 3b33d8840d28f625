"""Arrays whose last axis holds *lanes*: independent sequences that advance together.

Parameter axes lead, so a value per lane broadcasts against a vector per lane, and the innermost
loop of every compiled kernel runs over lanes, where the processor's vector units apply.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_FEW = 8  # terms, which are quicker written out than in a loop


def held[Tree](values: Tree) -> Tree:
    """Computed once and stored. XLA would otherwise repeat a lane's work for each class that uses it."""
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


def least(values: Array) -> Array:
    """The position on the first axis of the first smallest value."""
    if len(values) > _FEW:
        return held(values).argmin(axis=0)
    position, smallest = jnp.zeros(values.shape[1:], int), values[0]
    for at in range(1, len(values)):
        position, smallest = jnp.where(values[at] < smallest, at, position), jnp.minimum(values[at], smallest)
    return held(position)


def flatten(values: Array) -> Array:
    """(*shape, lanes) as (size, lanes)."""
    return values.reshape(-1, values.shape[-1])


def anywhere(flags: Array) -> Array:
    """For each lane, whether any of its flags is set."""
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
