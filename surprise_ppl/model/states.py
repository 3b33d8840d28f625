"""Latents that move from trial to trial, or that last one trial. Both are ordinary NumPyro sites."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from surprise_ppl.errors import InputError
from surprise_ppl.model.distributions import elementwise

type Role = Literal["fixed", "last", "state", "local"]

LAST = "_last"  # It ends the name of the site that holds a state's value before the step.
_ROLE = "surprise_ppl_role"


def state(name: str, initial: dist.Distribution, step: Callable[[Array], dist.Distribution]) -> Array:
    """A latent that moves. It takes a `step` before every trial, the first and the missing ones too.

    In plain NumPyro this is the first trial: the site `<name>_last` is drawn from `initial`, and the site
    `<name>` from its step.

    Args:
        initial: Its distribution before the first trial. It is the prior that rules leak or reset to.
        step: Takes its last value, and returns the distribution of the present one. It may also read this
            trial's arguments and earlier sites.
    """
    _require_distribution(initial, f"The initial distribution of state {name!r}")
    if isinstance(step, dist.Distribution) or not callable(step):
        raise InputError(
            f"The step of state {name!r} must be a function of its last value, as in "
            "`lambda last: dist.Normal(last, 0.1)`."
        )
    last = numpyro.sample(name + LAST, initial, infer={_ROLE: "last"})
    _require_distribution(moved := step(last), f"What the step of state {name!r} returns")
    present = numpyro.sample(name, moved, infer={_ROLE: "state"})
    return jnp.asarray(present)


def local(name: str, distribution: dist.Distribution) -> Array:
    """A latent of this trial alone. It is integrated out of the likelihood, and is no part of the belief.

    Its outputs, such as `<name>_mean`, summarise its posterior on each trial.
    """
    _require_distribution(distribution, f"The distribution of local {name!r}")
    return jnp.asarray(numpyro.sample(name, distribution, infer={_ROLE: "local"}))


def _require_distribution(given: Any, what: str) -> None:
    if not isinstance(given, dist.Distribution):
        raise InputError(f"{what} must be a NumPyro distribution, not a {type(given).__name__}.")


def role_of(message: Mapping[str, Any]) -> Role:
    return message["infer"].get(_ROLE, "fixed")


def require_same_space(name: str, initial: dist.Distribution, step: dist.Distribution) -> None:
    """A step must keep its state's shape and support. A `Delta`, which is no spread, fits any support."""
    if step.shape() != initial.shape():
        raise InputError(
            f"The step of state {name!r} gives the shape {step.shape()} from the first trial on, but its "
            f"initial distribution has the shape {initial.shape()}. Make them the same."
        )
    inner = step
    while type(inner) in (dist.ExpandedDistribution, dist.Independent):
        inner = inner.base_dist
    own, other = elementwise(initial.support), elementwise(step.support)
    if not (isinstance(inner, dist.Delta) or _same_support(own, other)):
        raise InputError(
            f"The step of state {name!r} has the support {_shown(other)} from the first trial on, but its "
            f"initial distribution has {_shown(own)}. Make them the same."
        )


def _bounds(support: constraints.Constraint) -> tuple[Any, Any] | None:
    """None if the support is not a range of numbers, as a simplex is not."""
    if isinstance(support, type(constraints.boolean)):
        return 0, 1
    found = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    is_range = isinstance(support, type(constraints.real)) or vars(support).keys() & {
        "lower_bound",
        "upper_bound",
    }
    return found if is_range else None


def _same_support(initial: constraints.Constraint, step: constraints.Constraint) -> bool:
    """A step's bound that is computed, as in `Uniform(last - 1, last + 1)`, is taken on trust."""
    own, other = _bounds(initial), _bounds(step)
    if own is None or other is None:
        return type(initial) is type(step)

    def agree(first: Any, second: Any) -> bool:
        if isinstance(second, jax.core.Tracer):
            return True
        if isinstance(first, jax.core.Tracer):
            return bool(np.isfinite(second).all())
        return bool(np.allclose(first, second, rtol=1e-6, atol=0))

    return initial.is_discrete == step.is_discrete and all(map(agree, own, other, strict=True))


def _shown(support: constraints.Constraint) -> str:
    if (bounds := _bounds(support)) is None:
        return type(support).__name__.lstrip("_").lower()
    low, high = ("a bound" if isinstance(one, jax.core.Tracer) else f"{np.max(one):g}" for one in bounds)
    return f"{'whole' if support.is_discrete else 'real'} numbers from {low} to {high}"
