"""A choice among outcomes or arms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.drivers.categories import count_classes
from surprise_ppl.errors import InputError, listed
from surprise_ppl.responses import base
from surprise_ppl.responses.base import Arrays, Observer, Parameter, Pilot, Response, Score
from surprise_ppl.responses.readouts import (
    BEFORE,
    PREDICTION,
    Readout,
    ReadoutChoice,
    is_probability,
    require_readout,
)


@dataclass(frozen=True, kw_only=True)
class Choice(Response):
    """P(option k) = (1 − lapse)·softmax(inverse_temperature·values)ₖ + lapse/options.

    The values come from the belief before the trial's outcome: each outcome's probability, or each arm's
    expected reward. Options count from 0, or are the outcome's own labels.

    Args:
        readout: The belief's "mean" or "mode"; any output's name; or a function of one trial, whose
            arguments are named after outputs and columns. A summary such as `p_mean` is that of the belief
            before the outcome. One number is the probability of option 1 of two.
        arms: Whether the options are the arms of a bandit, each with its own element of the latent site.
            By default they are if the response feeds, or equals, one of the observer's arguments.
    """

    readout: ReadoutChoice = "mean"
    inverse_temperature: Parameter = None
    lapse: Parameter = None
    arms: bool | None = None

    def __post_init__(self) -> None:
        require_readout(self.readout)
        base.require_within(self, "inverse_temperature", self.inverse_temperature, 0, math.inf)
        base.require_within(self, "lapse", self.lapse, 0, 1)

    def _readout(self, observer: Observer) -> Readout:
        if self.readout in ("mean", "mode") and not (observer.chooses if self.arms is None else self.arms):
            if count_classes(observer.plan) is None:
                raise InputError(
                    "The observer's outcomes are not classes, so there is nothing to choose among. For a "
                    "bandit give arms=True, and otherwise a `readout` that returns each option's value."
                )
            if self.readout == "mean":
                return Readout((PREDICTION,))
        return Readout.of(self.readout, BEFORE, observer)

    def inputs(self, observer: Observer) -> tuple[str, ...]:
        return self._readout(observer).inputs

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"inverse_temperature": self.inverse_temperature, "lapse": self.lapse}

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        return replace(self, **values)

    def settled(self, observer: Observer, pilot: Pilot) -> Self:
        readout, arms = self._readout(observer), observer.chooses if self.arms is None else self.arms
        shape = readout.checked_shape(pilot)
        if len(shape) > 1 or (arms and not shape and not callable(self.readout)):
            raise InputError(
                f"A choice needs one value for each option, but {readout.inputs[0]} has shape {shape}. "
                "Give a `readout` that returns them."
            )
        if not (arms or callable(self.readout)) and pilot.labels not in (None, observer.outcome_labels):
            raise InputError(
                f"The choices are {listed(pilot.labels or ())}, but the outcomes are "
                f"{listed(observer.outcome_labels or ()) or 'numbers'}. Make them match with `recode`."
            )
        options = shape[0] if shape else 2
        base.require_range(
            pilot,
            np.isin(pilot.responses, np.arange(options)),
            f"A choice among {options} options must be a whole number from 0 to {options - 1}",
        )
        unit = 1.0 if not arms or is_probability(readout, observer) else 2 * observer.outcome_sd
        defaults = {
            "inverse_temperature": base.log_normal(5 / unit, 1.25),
            "lapse": base.logit_normal(0.03, 1),
        }
        settled = replace(self, arms=arms)
        return settled.with_parameters({n: defaults[n] for n, v in self.parameters.items() if v is None})

    def scorer(self, observer: Observer, pilot: Pilot) -> _Scorer:
        return _Scorer(self._readout(observer))


@dataclass(frozen=True)
class _Scorer:
    readout: Readout
    discrete: ClassVar[bool] = True

    def prepared(self, responses: np.ndarray, previous: np.ndarray) -> np.ndarray:
        return responses

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        return np.full(pilot.responses.shape, Score.MASS)

    def _probabilities(self, inputs: Arrays, parameters: Arrays) -> Array:
        """With the options on the first axis."""
        values, lapse = self.readout(inputs), parameters["lapse"]
        values = jnp.stack([1 - values, values]) if values.ndim == 2 else jnp.moveaxis(values, -1, 0)
        shares = jax.nn.softmax(parameters["inverse_temperature"] * values, axis=0)
        return jnp.maximum((1 - lapse) * shares + lapse / len(values), jnp.finfo(shares.dtype).tiny)

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array:
        options = enumerate(self._probabilities(inputs, parameters))
        return jnp.log(sum(jnp.where(prepared == option, share, 0) for option, share in options))

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, previous: Array) -> Array:
        return jax.random.categorical(key, jnp.log(self._probabilities(inputs, parameters)), 0).astype(float)
