"""A response model of your own, as a function that returns a NumPyro distribution."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import validation_enabled
from numpyro.distributions import Distribution

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.responses import base
from surprise_ppl.responses.base import Arrays, Observer, Parameter, Pilot, Response

PREVIOUS_RESPONSE = "previous_response"


@dataclass(frozen=True, init=False)
class Custom(Response):
    """`function` returns the distribution of one trial's response.

    Its arguments are filled by name: from the `parameters` given here, from the observer's outputs, or from
    the data's columns. `previous_response` is the latest earlier response, and NaN where there is none.

        Custom(lambda prediction, mean_sd_before, gain: dist.Normal(prediction, gain * mean_sd_before),
               gain=dist.LogNormal(0.0, 1.0))
    """

    function: Callable[..., Distribution]
    values: Mapping[str, Parameter]

    def __init__(self, function: Callable[..., Distribution], **parameters: Parameter) -> None:
        if not callable(function):
            raise InputError(f"Custom needs a function that returns a distribution, not {function!r}.")
        arguments = inspect.signature(function).parameters
        for name in parameters.keys() - arguments.keys():
            raise InputError(f"The response's function has no argument {name!r}. {suggest(name, arguments)}")
        vars(self).update(function=function, values=parameters)

    def inputs(self, observer: Observer) -> tuple[str, ...]:
        arguments = inspect.signature(self.function).parameters
        unset = [name for name, argument in arguments.items() if argument.default is argument.empty]
        return tuple(name for name in unset if name not in (*self.values, PREVIOUS_RESPONSE))

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self.values)

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        return type(self)(self.function, **{**self.values, **values})

    def settled(self, observer: Observer, pilot: Pilot) -> Self:
        scorer = self.scorer(observer, pilot)
        allowed = scorer.on_each_trial(
            lambda distribution, response: distribution.support(response),
            pilot.inputs,
            self._typical(pilot),
            pilot.previous,
            pilot.responses,
        )
        base.require_range(pilot, np.asarray(allowed), "A response must be in its distribution's support")
        return self

    def _typical(self, pilot: Pilot) -> dict[str, np.ndarray]:
        def typical(value: Parameter) -> Any:
            return np.median(
                value.sample(jax.random.key(0), (255,)) if isinstance(value, Distribution) else value
            )

        return {name: np.full((len(pilot.responses), 1), typical(v)) for name, v in self.values.items()}

    def scorer(self, observer: Observer, pilot: Pilot) -> _Scorer:
        scorer = _Scorer(self.function, discrete=False)
        first = {name: values[0, 0] for name, values in {**pilot.inputs, **self._typical(pilot)}.items()}
        distribution = scorer.distribution(first, jnp.asarray(jnp.nan))
        if not isinstance(distribution, Distribution) or distribution.shape():
            found = f"one of shape {distribution.shape()}" if isinstance(distribution, Distribution) else None
            raise InputError(
                "The response's function must return a NumPyro distribution of one number, not "
                f"{found or repr(distribution)}."
            )
        return replace(scorer, discrete=distribution.support.is_discrete)


@dataclass(frozen=True)
class _Scorer:
    function: Callable[..., Distribution]
    discrete: bool

    def distribution(self, arguments: Arrays, previous: Array) -> Distribution:
        if PREVIOUS_RESPONSE in inspect.signature(self.function).parameters:
            arguments = {**arguments, PREVIOUS_RESPONSE: previous}
        with validation_enabled(False):
            return self.function(**arguments)

    def on_each_trial(
        self, use: Callable[..., Array], inputs: Arrays, parameters: Arrays, previous: Any, given: Any
    ) -> Array:
        def one(inputs: Arrays, parameters: Arrays, previous: Array, given: Array) -> Array:
            own = {name: value[0] for name, value in parameters.items()}
            return use(self.distribution({**inputs, **own}, previous), given)

        return jax.vmap(jax.vmap(one, (0, None, 0, 0)))(inputs, parameters, previous, given)

    def prepared(self, responses: np.ndarray, previous: np.ndarray) -> Any:
        return previous, responses.astype(int) if self.discrete else responses

    def is_mass(self, responses: np.ndarray, previous: np.ndarray) -> np.ndarray:
        return np.full(responses.shape, self.discrete)

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array:
        return self.on_each_trial(lambda fn, response: fn.log_prob(response), inputs, parameters, *prepared)

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, previous: Array) -> Array:
        keys = jax.random.split(key, previous.shape)
        return self.on_each_trial(lambda fn, key: fn.sample(key), inputs, parameters, previous, keys).astype(
            float
        )
