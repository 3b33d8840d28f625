"""A response model of your own, as a function that returns a NumPyro distribution."""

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
from surprise_ppl.responses.base import RESPONSE, Arrays, Observer, Parameter, Pilot, Response, Score
from surprise_ppl.responses.readouts import fed_arguments, require_labels_as_codes

PREVIOUS_RESPONSE = "previous_response"
_OFFSETS = 10.0 ** np.arange(-13, -1)  # at which a density is probed, in units of the responses' range
_SPIKE_DROP = 3.0  # nats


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

    def inputs(self, observer: Observer) -> tuple[str, ...]:
        fed = fed_arguments(self.function, observer)
        return tuple(name for name in fed if name not in (*self.values, PREVIOUS_RESPONSE))

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self.values)

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        return type(self)(self.function, **{**self.values, **values})

    def settled(self, observer: Observer, pilot: Pilot) -> Self:
        scorer = self.scorer(observer, pilot)
        typical = {name: values[0, 0] for name, values in self._typical(pilot).items()}
        require_labels_as_codes(
            lambda inputs: scorer.distribution({**inputs, **typical}, jnp.ones(())).log_prob(
                jnp.ones((), int)
            ),
            pilot,
        )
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
        self, use: Callable[..., Any], inputs: Arrays, parameters: Arrays, previous: Any, given: Any
    ) -> Any:
        def one(inputs: Arrays, parameters: Arrays, previous: Array, given: Array) -> Any:
            own = {name: value[0] for name, value in parameters.items()}
            return use(self.distribution({**inputs, **own}, previous), given)

        return jax.vmap(jax.vmap(one, (0, None, 0, 0)))(inputs, parameters, previous, given)

    def prepared(self, responses: np.ndarray, previous: np.ndarray) -> Any:
        return previous, responses.astype(int) if self.discrete else responses

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        """NumPyro doesn't say where a distribution has a point mass, so `log_prob` is probed around each."""
        if self.discrete:
            return np.full(pilot.responses.shape, Score.MASS)
        values, counts = np.unique(pilot.given, return_counts=True)
        responses, unit = np.nan_to_num(pilot.responses, nan=values[0]), np.ptp(values) or 1.0
        precision = max(np.diff(values).min(initial=unit) / 2 * (len(values) > 2), 1e-4 * unit)

        def shifted(offset: Array) -> Any:
            own = {**inputs, RESPONSE: responses + offset} if RESPONSE in inputs else inputs
            return self.on_each_trial(_scored, own, parameters, pilot.previous, responses + offset)

        offsets = np.append(unit * _OFFSETS, precision)
        logs, declared = jax.device_get(jax.lax.map(shifted, np.concatenate([[0], -offsets, offsets])))
        with np.errstate(invalid="ignore"):
            below, above = np.split(logs[1:] - logs[0], 2)
            masses = (declared[0] == Score.MASS) | (_steps(below[:-1]) & _steps(above[:-1]))
            # A scale's end takes the whole tail: its likelihood steps on the inside, and is flat beyond.
            for end, inside, beyond in ((values[0], above, below), (values[-1], below, above)):
                masses |= (responses == end) & _steps(inside[:-1]) & (beyond == 0).all(axis=0)
            narrow = np.fmax(below[-1], above[-1]) < -_SPIKE_DROP
            # A density may rise without limit at the end of its support. Only ties make that a spike.
            narrow &= np.isfinite(below[-1] + above[-1]) | np.isin(responses, values[counts > 1])
        spikes = (declared[0] == Score.SPIKE) | np.where(masses, logs[0] > 1e-9, narrow)
        return np.select([spikes, masses], [Score.SPIKE, Score.MASS], Score.DENSITY)

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array:
        return self.on_each_trial(_scored, inputs, parameters, *prepared)[0]

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, previous: Array) -> Array:
        keys = jax.random.split(key, previous.shape)
        return self.on_each_trial(lambda fn, key: fn.sample(key), inputs, parameters, previous, keys).astype(
            float
        )


def _scored(distribution: Distribution, response: Array) -> tuple[Array, Any]:
    """The log-likelihood, and its `Score` as far as the distribution's type tells."""
    if isinstance(distribution, dist.MixtureGeneral):
        parts = distribution.component_distributions
        points = np.array([isinstance(part, dist.Delta) or part.support.is_discrete for part in parts])
        logs = distribution.component_log_probs(response)
        # NumPyro would add the other components' densities to a point's probability.
        is_mass = (points & (logs > -jnp.inf)).any()
        logs = jnp.where((points == is_mass) & ~jnp.isneginf(logs), logs, -jnp.inf)
        return jax.nn.logsumexp(logs), is_mass.astype(int)
    kind: Any = int(Score.DENSITY)
    if isinstance(distribution, dist.LeftCensoredDistribution | dist.RightCensoredDistribution):
        kind = distribution.censored.astype(int)
    elif isinstance(distribution, dist.MaskedDistribution):
        kind = jnp.where(distribution._mask, kind, int(Score.SPIKE))
    return distribution.log_prob(response), kind


def _steps(changes: np.ndarray) -> np.ndarray:
    """Whether a function steps, from its changes over distances that grow tenfold along the first axis.

    A smooth function's change grows with the distance. A step appears whole, and then stays about the same.
    """
    sizes = np.where(np.isnan(changes), np.inf, np.abs(changes))
    first = (sizes[:-1] > 0).argmax(axis=0)[None]
    size, following = (np.take_along_axis(sizes, first + shift, axis=0)[0] for shift in (0, 1))
    return (size > 1e-9) & (following <= 2 * size)
