"""A response model of your own, written as a function that returns a NumPyro distribution."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import validation_enabled
from numpyro.distributions import Distribution

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.responses import base
from surprise_ppl.responses.base import Arrays, Kind, ObserverInfo, Parameter, Pilot, Response

_PREVIOUS_RESPONSE = "previous_response"
_OFFSETS = 10.0 ** np.arange(-13, -1)  # A density is probed at these distances, in units of the range.
_SPIKE_DROP = 3.0  # A spike falls by this many nats within the responses' precision.


@dataclass(frozen=True, init=False)
class Custom(Response):
    """`function` returns the distribution of one trial's response.

    Its arguments are filled by name: from the `parameters` given here, from the observer's outputs, or from
    the data's columns. A default holds only if none of those has the name. `previous_response` is the latest
    earlier response, and NaN where there is none.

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

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self.values)

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        return type(self)(self.function, **{**self.values, **values})

    def inputs(self, observer: ObserverInfo) -> tuple[str, ...]:
        names = base.arguments_to_fill(self.function, observer)
        return tuple(name for name in names if name not in (*self.values, _PREVIOUS_RESPONSE))

    def resolve(self, observer: ObserverInfo, pilot: Pilot) -> tuple[Self, base.Scorer]:
        medians = {name: np.full((len(pilot.responses), 1), _median(v)) for name, v in self.values.items()}
        first = {name: values[0, 0] for name, values in {**pilot.inputs, **medians}.items()}
        example = _distribution(self.function, first, jnp.asarray(jnp.nan))
        if not isinstance(example, Distribution) or example.shape():
            found = f"one of shape {example.shape()}" if isinstance(example, Distribution) else repr(example)
            raise InputError(
                f"The response's function must return a NumPyro distribution of one number, not {found}."
            )
        scorer = _CustomScorer(self.function, example.support.is_discrete, observer.variable)
        try:
            jax.eval_shape(example.sample, jax.random.key(0))
        except NotImplementedError:
            scorer = replace(scorer, can_draw=False)
        allowed = scorer.on_each_trial(
            lambda fn, response: fn.support(response), pilot.inputs, medians, pilot.previous, pilot.responses
        )
        pilot.require_range(np.asarray(allowed), "A response must be in its distribution's support")
        return self, scorer


def _median(value: Parameter) -> Any:
    return np.median(value.sample(jax.random.key(0), (255,)) if isinstance(value, Distribution) else value)


def _distribution(function: Callable[..., Distribution], arguments: Arrays, previous: Array) -> Distribution:
    if _PREVIOUS_RESPONSE in inspect.signature(function).parameters:
        arguments = {**arguments, _PREVIOUS_RESPONSE: previous}
    with validation_enabled(False):
        return function(**arguments)


@dataclass(frozen=True)
class _CustomScorer(base.Scorer):
    function: Callable[..., Distribution]
    discrete: bool
    variable: str = base.RESPONSE
    can_draw: bool = True

    def on_each_trial(
        self, use: Callable[..., Any], inputs: Arrays, parameters: Arrays, previous: Any, given: Any
    ) -> Any:
        """Call `use` with each trial's distribution and its element of `given`."""

        def one(inputs: Arrays, parameters: Arrays, previous: Array, given: Array) -> Any:
            return use(_distribution(self.function, {**inputs, **parameters}, previous), given)

        axes = {name: 0 if value.shape[1] > 1 else None for name, value in parameters.items()}
        values = {name: value[:, 0] if axes[name] is None else value for name, value in parameters.items()}
        return jax.vmap(jax.vmap(one, (0, axes, 0, 0)))(inputs, values, previous, given)

    def prepare(self, responses: np.ndarray, previous: np.ndarray, scored: np.ndarray) -> Any:
        return previous, responses.astype(int) if self.discrete else responses

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array:
        return self.on_each_trial(_log_prob, inputs, parameters, *prepared)[0]

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, past: base.Past) -> Array:
        keys = jax.random.split(key, past.response.shape)
        drawn = self.on_each_trial(lambda fn, k: fn.sample(k), inputs, parameters, past.response, keys)
        return drawn.astype(float)

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        """NumPyro doesn't say where point masses are, so `log_prob` is probed around each response."""
        if self.discrete:
            return super().kinds(pilot, inputs, parameters)
        values, counts = np.unique(pilot.given, return_counts=True)
        responses, unit = np.nan_to_num(pilot.responses, nan=values[0]), np.ptp(values) or 1.0
        precision = max(np.diff(values).min(initial=unit) / 2 * (len(values) > 2), 1e-4 * unit)

        def shifted(offset: Array) -> Any:
            moved = {**inputs, self.variable: responses + offset} if self.variable in inputs else inputs
            return self.on_each_trial(_log_prob, moved, parameters, pilot.previous, responses + offset)

        offsets = np.append(unit * _OFFSETS, precision)
        logs, declared = jax.device_get(jax.lax.map(shifted, np.concatenate([[0], -offsets, offsets])))
        with np.errstate(invalid="ignore"):
            below, above = np.split(logs[1:] - logs[0], 2)
            masses = (declared[0] == Kind.MASS) | (_jumps(below[:-1]) & _jumps(above[:-1]))
            # The end of a scale takes the whole tail, so its likelihood jumps inside and is flat beyond.
            for end, inside, beyond in ((values[0], above, below), (values[-1], below, above)):
                masses |= (responses == end) & _jumps(inside[:-1]) & (beyond == 0).all(axis=0)
            narrow = np.fmax(below[-1], above[-1]) < -_SPIKE_DROP
            # A density may rise without limit at the end of its support. Only ties make that a spike.
            narrow &= np.isfinite(below[-1] + above[-1]) | np.isin(responses, values[counts > 1])
        spikes = (declared[0] == Kind.SPIKE) | np.where(masses, logs[0] > 1e-9, narrow)
        return np.select([spikes, masses], [Kind.SPIKE, Kind.MASS], Kind.DENSITY)


def _log_prob(distribution: Distribution, response: Array) -> tuple[Array, Any]:
    """Return the log-likelihood, and its `Kind` as far as the distribution's type tells it."""
    if isinstance(distribution, dist.MixtureGeneral):
        parts = distribution.component_distributions
        points = np.array([isinstance(part, dist.Delta) or part.support.is_discrete for part in parts])
        logs = distribution.component_log_probs(response)
        # NumPyro would add the other components' densities to a point's probability.
        is_mass = (points & (logs > -jnp.inf)).any()
        logs = jnp.where((points == is_mass) & ~jnp.isneginf(logs), logs, -jnp.inf)
        return jax.nn.logsumexp(logs), is_mass.astype(int)
    kind: Any = int(Kind.DENSITY)
    if isinstance(distribution, dist.LeftCensoredDistribution | dist.RightCensoredDistribution):
        kind = distribution.censored.astype(int)
    elif isinstance(distribution, dist.MaskedDistribution):
        kind = jnp.where(distribution._mask, kind, int(Kind.SPIKE))
    return distribution.log_prob(response), kind


def _jumps(changes: np.ndarray) -> np.ndarray:
    """Test for a discontinuity, given a function's changes over distances that grow tenfold along axis 0.

    A smooth function's change grows with the distance. A jump appears at once, and then stays the same.
    """
    sizes = np.where(np.isnan(changes), np.inf, np.abs(changes))
    first = (sizes[:-1] > 0).argmax(axis=0)[None]
    size, following = (np.take_along_axis(sizes, first + shift, axis=0)[0] for shift in (0, 1))
    return (size > 1e-9) & (following <= 2 * size)
