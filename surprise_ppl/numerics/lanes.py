"""Arrays whose last axis holds *lanes*: independent sequences that advance together.

Parameter axes lead, so a value per lane broadcasts against a vector per lane, and the innermost
loop of every compiled kernel runs over lanes, where the processor's vector units apply.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def held[Tree](values: Tree) -> Tree:
    """Computed once and stored. XLA would otherwise repeat a lane's work for each class that uses it."""
    return lax.optimization_barrier(values)


def total(values: Array) -> Array:
    """The sum over the first axis."""
    if len(values) == 1:
        return values[0]
    # Fused into the sum, the work that makes `values` loses its vectorisation and runs ten times slower.
    return lax.optimization_barrier(values).sum(axis=0)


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
