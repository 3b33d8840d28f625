"""One trial's contribution to a summary."""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp
from jax import Array

from surprise_ppl.errors import InputError
from surprise_ppl.numerics.lanes import flatten, total

COUNTED = "trials"
MSE = "mse"


def truth_name(output: str) -> str:
    return f"<truth of {output}>"


def count_name(output: str) -> str:
    return f"<count of {output}>"


def contributions(
    outputs: Mapping[str, Array],
    averaged: Iterable[str],
    truths: Iterable[str],
    data: Mapping[str, Array],
    observed: Array,
) -> dict[str, Array]:
    """Each value with 0 where it does not count, and whether it counts."""
    values = {name: outputs[name] for name in averaged}
    for name, value in values.items():
        if value.ndim > 1:
            raise InputError(
                f"{name} has several values in each trial, so it has no single mean. Use sp.observe."
            )
    for name in truths:
        estimate, truth = outputs[name], data[truth_name(name)]
        if estimate.shape != truth.shape:
            raise InputError(
                f"One trial's {name} has shape {estimate.shape[:-1]}, but its truth has {truth.shape[:-1]}."
            )
        values[MSE] = total(flatten((estimate - truth) ** 2))
    counts = {name: observed & ~jnp.isnan(value) for name, value in values.items()}
    sums = {name: jnp.where(counts[name], value, 0) for name, value in values.items()}
    return sums | {count_name(name): flags.astype(float) for name, flags in counts.items()}
