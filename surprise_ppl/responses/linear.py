"""A reaction time or a signal's amplitude, as a regression on surprise."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.responses import base, noise
from surprise_ppl.responses.base import Arrays, Levels, Observer, Parameter, Pilot, Response, Score

_SLOPE = "slope_"
_MOST_LEVELS = 32


@dataclass(frozen=True)
class Linear(Response):
    """response = intercept + Σ slope·predictor + Student-t noise.

    Args:
        predictors: Names of the observer's outputs, and of any columns to adjust for. A column of labels
            has a slope for each level after the first, which is its difference from the first.
        log: Whether it is the response's logarithm that is linear, as suits reaction times.
        centre: Whether each predictor is taken from its mean over the subject's responses, so that the
            intercept is the typical response. Otherwise it is entangled with the slopes, and NUTS is slow.
        slopes: By predictor, per nat or per unit of the column. They are reported as `slope_<predictor>`.
            For three labels or more they are `slope_<predictor>_<level>`: give one prior for them all, or a
            mapping by level.
        degrees: The noise's degrees of freedom. `math.inf` makes it Gaussian.
    """

    predictors: str | Sequence[str] = "shannon"
    _: KW_ONLY
    log: bool = False
    centre: bool = True
    intercept: Parameter = None
    slopes: Mapping[str, Parameter] | None = None
    noise: Parameter = None
    degrees: Parameter = None
    _indicators: Mapping[str, tuple[str, Any]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.predictors, Sequence) or not all(isinstance(n, str) for n in self.predictors):
            raise InputError(f"`predictors` must name outputs or columns, not be {self.predictors!r}.")
        if not isinstance(self.slopes, Mapping | None):
            raise InputError(f"`slopes` must map predictors to values or priors, not be {self.slopes!r}.")
        for name in (self.slopes or {}).keys() - set(self._names):
            raise InputError(f"`slopes` has {name!r}, which is not a predictor. {suggest(name, self._names)}")
        for name in ("noise", "degrees"):
            base.require_within(self, name, getattr(self, name), 0, math.inf)

    @property
    def _names(self) -> tuple[str, ...]:
        return (
            (self.predictors,) if isinstance(self.predictors, str) else tuple(dict.fromkeys(self.predictors))
        )

    @property
    def centres_inputs(self) -> bool:
        return bool(self.centre)

    @property
    def indicators(self) -> Mapping[str, tuple[str, Any]]:
        return self._indicators

    def with_levels(self, levels_of: Callable[[str], Levels | None]) -> Self:
        slopes, indicators = dict[str, Parameter](), dict(self._indicators)
        for name in self._names:
            given = (self.slopes or {}).get(name)
            levels = None if name in self._indicators else levels_of(name)
            if levels is None:
                slopes[name] = given
                continue
            for level, slope in _slopes_by_level(name, levels, given).items():
                # A slash would part the name into groups when the fit is saved.
                term = name if len(levels.declared) == 2 else f"{name}_{level}".replace("/", "_")
                if term != name and term in (*slopes, *self._names):
                    raise InputError(f"Two predictors would both be called {term!r}. Rename one.")
                slopes[term], indicators[term] = slope, (name, level)
        return replace(self, predictors=tuple(slopes), slopes=slopes, _indicators=indicators)

    def inputs(self, observer: Observer) -> tuple[str, ...]:
        return self._names

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {
            "intercept": self.intercept,
            **{_SLOPE + name: (self.slopes or {}).get(name) for name in self._names},
            "noise": self.noise,
            **({} if noise.is_gaussian(self.degrees) else {"degrees": self.degrees}),
        }

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        others = self.parameters | dict(values)
        slopes = {name: others.pop(_SLOPE + name) for name in self._names}
        return replace(self, slopes=slopes, **others)

    def settled(self, observer: Observer, pilot: Pilot) -> Self:
        pilot.require_numbers(self)
        for name in self._names:
            if shape := pilot.inputs[name].shape[2:]:
                raise InputError(f"A predictor is one number for each trial, but {name} has shape {shape}.")
            if labels := pilot.input_labels.get(name):
                raise InputError(f"{name} holds the labels {listed(labels)}. Make it a column of the data.")
        if self.log:
            base.require_range(pilot, pilot.responses > 0, "With log=True, a response must be above 0")
        settled = replace(self, degrees=noise.default_degrees(self.degrees))
        if not (unset := [name for name, value in settled.parameters.items() if value is None]):
            return settled
        pilot.require_responses(unset[0])
        given = np.log(pilot.given) if self.log else pilot.given
        spread = float(given.std()) or 1.0
        defaults, reach = {"noise": base.log_normal(spread, 1.0)}, 2.0
        for name in self._names:
            values = pilot.inputs[name][~np.isnan(pilot.responses)]
            width = float(values.std()) or 1.0
            defaults[_SLOPE + name] = dist.Normal(0.0, spread / width)
            reach = reach if self.centre else math.hypot(reach, values.mean() / width)
        defaults["intercept"] = dist.Normal(float(given.mean()), reach * spread)
        return settled.with_parameters({name: defaults[name] for name in unset})

    def scorer(self, observer: Observer, pilot: Pilot) -> _Scorer:
        return _Scorer(self._names, bool(self.log))


def _slopes_by_level(name: str, levels: Levels, given: Parameter) -> dict[Any, Parameter]:
    """For each level after the first."""
    if not 2 <= len(levels.present) <= _MOST_LEVELS:
        raise InputError(
            f"A predictor of labels needs from 2 to {_MOST_LEVELS} levels among the trials with a response, "
            f"but {name!r} has {len(levels.present)}: {listed(levels.present)}. If it should hold numbers, "
            "mend the cells that don't."
        )
    first, *others = levels.present
    if isinstance(given, Mapping):
        for level in given.keys() - set(others):
            raise InputError(
                f"`slopes` has the level {level!r} of {name!r}, which has no slope. Slopes are differences "
                f"from {first!r}. {suggest(level, others)}"
            )
        return {level: given.get(level) for level in others}
    if len(others) > 1 and not isinstance(given, dist.Distribution | None) and np.any(given):
        raise InputError(
            f"{name!r} holds labels, so it has a slope for each of {listed(others)}. Give them as in "
            f"slopes={{{name!r}: {{{others[0]!r}: ...}}}}."
        )
    return dict.fromkeys(others, given)


@dataclass(frozen=True)
class _Scorer:
    predictors: tuple[str, ...]
    log: bool
    discrete: ClassVar[bool] = False

    def prepared(self, responses: np.ndarray, previous: np.ndarray) -> np.ndarray:
        return np.log(responses) if self.log else responses

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        return np.full(pilot.responses.shape, Score.DENSITY)

    def _mean(self, inputs: Arrays, parameters: Arrays) -> Array:
        return parameters["intercept"] + sum(parameters[_SLOPE + n] * inputs[n] for n in self.predictors)

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array:
        """Of the response itself, so that fits with and without `log` can be compared."""
        z = (prepared - self._mean(inputs, parameters)) / parameters["noise"]
        density = noise.log_density(z, parameters.get("degrees")) - jnp.log(parameters["noise"])
        return density - prepared if self.log else density

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, previous: Array) -> Array:
        error = noise.draw(key, parameters.get("degrees"), previous.shape)
        values = self._mean(inputs, parameters) + parameters["noise"] * error
        return jnp.exp(values) if self.log else values
