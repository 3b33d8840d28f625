"""One trial's contribution to a summary."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from surprise_ppl.drivers.plan import Plan
from surprise_ppl.errors import InputError
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.arrays import flatten, total
from surprise_ppl.numerics.circle import wrapped

COUNTED = "trials"
MSE = "mse"


def truth_name(output: str) -> str:
    return f"<truth of {output}>"


def count_name(output: str) -> str:
    return f"<count of {output}>"


def contributions(
    plan: Plan, outputs: Mapping[str, Array], data: Mapping[str, Array], trial: Trial
) -> dict[str, Array]:
    """Each value with 0 where it does not count, and whether it counts."""
    values = {name: outputs[name] for name in plan.averaged}
    for name, value in values.items():
        if name in plan.periods:
            raise InputError(f"{name} is an angle, which has no plain mean over trials. Use sp.observe.")
        if value.ndim > 1:
            raise InputError(
                f"{name} has several values in each trial, so it has no single mean. Use sp.observe."
            )
    for name in plan.truths or ():
        estimate, truth = outputs[name], data[truth_name(name)]
        if estimate.shape != truth.shape:
            raise InputError(
                f"One trial's {name} has shape {estimate.shape[:-1]}, but its truth has {truth.shape[:-1]}."
            )
        error = estimate - truth
        if name in plan.periods:
            period = trial.model.value(plan.periods[name])
            error = wrapped(error, period, -period / 2)
        values[MSE] = total(flatten(error**2))
    counts = {name: trial.observed & ~jnp.isnan(value) for name, value in values.items()}
    sums = {name: jnp.where(counts[name], value, 0) for name, value in values.items()}
    return sums | {count_name(name): flags.astype(float) for name, flags in counts.items()}
