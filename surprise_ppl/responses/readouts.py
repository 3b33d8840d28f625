"""Which of an observer's outputs a response expresses."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.engines.model.sites import Site
from surprise_ppl.engines.model.trial import PREVIOUS
from surprise_ppl.errors import InputError, listed
from surprise_ppl.responses.base import Arrays, Observer

type Timing = Literal["before", "after"]
type ReadoutChoice = str | Callable[..., Any]
BEFORE, LAST = "_before", "_last"
STATISTICS = ("mean", "mode")


class Readout(NamedTuple):
    inputs: tuple[str, ...]
    compute: Callable[..., Any] | None = None  # of one trial's inputs, in order

    @classmethod
    def of(cls, choice: ReadoutChoice, moment: str, observer: Observer) -> Readout:
        """`moment` is the suffix of the belief that "mean" and "mode" summarise."""
        if callable(choice):
            return cls(tuple(inspect.signature(choice).parameters), choice)
        if choice not in STATISTICS:
            return cls((choice,))
        site = main_site(observer)
        name = f"{site.name}_{choice}{moment}"
        if PREVIOUS in observer.plan.demands.data and site.batch_shape and moment:
            return cls((name, PREVIOUS), _row)
        return cls((name,))

    def __call__(self, inputs: Arrays) -> Array:
        values = [inputs[name] for name in self.inputs]
        if self.compute is None:
            return values[0]
        return jnp.asarray(jax.vmap(jax.vmap(self.compute))(*values), float)

    def shape(self, inputs: Arrays) -> tuple[int, ...]:
        """Of one trial's value."""
        return jax.eval_shape(lambda values: self(values), dict(inputs)).shape[2:]


def _row(table: Array, previous: Array) -> Array:
    return table[previous.astype(int)]


def require_readout(choice: object) -> None:
    if not (isinstance(choice, str) or callable(choice)):
        raise InputError(
            f'`readout` must be "mean", "mode", an output, or a function of outputs, not {choice!r}.'
        )


def main_site(observer: Observer) -> Site:
    sites = observer.plan.program.latents
    named = [site for site in sites if len(sites) == 1 or site.name == "mean"]
    if not named:
        raise InputError(
            f"The observer learns about {listed(site.name for site in sites)}. Say which one is reported, "
            f'as in readout="{sites[0].name}_mean_before".'
        )
    return named[0]


def is_probability(readout: Readout, observer: Observer) -> bool:
    program = observer.plan.program
    if readout.compute not in (None, _row):
        return False
    if readout.inputs[0] == "prediction":
        return program.observed[0].kind in (dist.BernoulliProbs, dist.BernoulliLogits)
    stem = readout.inputs[0].removesuffix(BEFORE).removesuffix(LAST)
    sites = [site for site in program.latents if site.kind in (dist.Beta, dist.Dirichlet)]
    return any(stem == f"{site.name}_{statistic}" for site in sites for statistic in STATISTICS)
