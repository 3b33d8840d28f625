"""A report on a slider or a dial."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError
from surprise_ppl.numerics.circle import wrapped
from surprise_ppl.responses import base, noise
from surprise_ppl.responses.base import Arrays, Observer, Parameter, Pilot, Response, Score
from surprise_ppl.responses.readouts import (
    BEFORE,
    LAST,
    Readout,
    ReadoutChoice,
    Timing,
    is_probability,
    require_readout,
)

_COMMON_REPEATS = 0.1  # of all reports
_ROUNDING = 1e-9  # of the reports' range


@dataclass(frozen=True)
class Estimate(Response):
    """The readout of the belief plus Student-t noise, or with probability `repeat` the last report again.

    Args:
        timing: Whether the report is made "before" or "after" its trial's outcome. One made before
            gives the belief as the last outcome left it; readout="prediction" also allows for the hazard or
            the forgetting in between.
        readout: The belief's "mean" or "mode"; any output's name; or a function of one trial, whose
            arguments are named after outputs and columns. A summary such as `p_mean` follows `timing`.
        noise: The scale of the noise, in the reports' unit.
        degrees: The noise's degrees of freedom. `math.inf` makes it Gaussian.
        repeat: By default it is fitted if a tenth of all reports repeat the last one, and is otherwise 0.
        period: A full turn, if reports are angles: 360 for degrees. The noise is then cut off at half a turn.
        bounds: The ends of the scale, where all that would lie beyond them is reported. For a probability
            they default to (0, 1).
    """

    timing: Timing = "before"
    _: KW_ONLY
    readout: ReadoutChoice = "mean"
    noise: Parameter = None
    degrees: Parameter = None
    repeat: Parameter = None
    period: float | None = None
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        ARGUMENT.one_of(("before", "after"), timing=self.timing)
        require_readout(self.readout)
        for name, high in (("noise", math.inf), ("degrees", math.inf), ("repeat", 1)):
            base.require_within(self, name, getattr(self, name), 0, high)
        if self.period is not None and not (isinstance(self.period, Real) and 0 < self.period < math.inf):
            raise InputError(f"`period` must be a positive number, such as 360, not {self.period!r}.")
        if self.bounds is not None:
            ends = np.asarray(self.bounds)
            if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not ends[0] < ends[1]:
                raise InputError(f"`bounds` must be a lower and an upper end, not {self.bounds!r}.")
            if self.period:
                raise InputError("A circle has no ends. Give `period` or `bounds`, not both.")

    def _readout(self, observer: Observer) -> Readout:
        moment = "" if self.timing == "after" else LAST if observer.drifts else BEFORE
        return Readout.of(self.readout, moment, observer)

    def inputs(self, observer: Observer) -> tuple[str, ...]:
        return self._readout(observer).inputs

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {
            "noise": self.noise,
            **({} if noise.is_gaussian(self.degrees) else {"degrees": self.degrees}),
            **({} if isinstance(self.repeat, Real) and not self.repeat else {"repeat": self.repeat}),
        }

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        return replace(self, **values)

    def settled(self, observer: Observer, pilot: Pilot) -> Self:
        pilot.require_numbers(self)
        readout = self._readout(observer)
        if shape := readout.checked_shape(pilot):
            raise InputError(
                f"An estimate is one number, but its readout has shape {shape}. Pick one with a function, as "
                f"in readout=lambda {readout.inputs[0]}: {readout.inputs[0]}[0]."
            )
        period = self.period or _own_period(readout, observer)
        bounds = self.bounds or ((0.0, 1.0) if is_probability(readout, observer) else None)
        settled = replace(self, period=period, bounds=bounds, degrees=noise.default_degrees(self.degrees))
        settled._require_range(pilot)
        if self.noise is None:
            pilot.require_responses("noise")
            spread = period / 4 if period else float(pilot.given.std()) or 1.0
            settled = replace(settled, noise=base.log_normal(spread / 5, 1.5))
        if self.repeat is None:
            repeats = _same(pilot.responses, pilot.previous).sum()
            common = repeats > _COMMON_REPEATS * pilot.given.size
            settled = replace(settled, repeat=base.logit_normal(0.2, 1.5) if common else 0)
        return settled

    def _require_range(self, pilot: Pilot) -> None:
        if self.bounds:
            inside = (pilot.responses >= self.bounds[0]) & (pilot.responses <= self.bounds[1])
            base.require_range(
                pilot,
                inside | (_ends(pilot.responses, self.bounds) != 0),
                f"An estimate must be from {self.bounds[0]:g} to {self.bounds[1]:g}. Rescale the responses, "
                "or give other `bounds`",
            )
        if self.period:
            base.require_range(
                pilot,
                np.abs(pilot.responses) <= self.period * 1.001,
                f"An angle must be within a turn, {self.period:g}, of 0. Give its unit as `period`",
            )
            if pilot.given.size >= 50 and np.abs(pilot.given).max() <= 2.01 * np.pi < self.period / 20:
                raise InputError(f"The responses look like radians, but the period is {self.period:g}.")

    def scorer(self, observer: Observer, pilot: Pilot) -> _Scorer:
        readout = self._readout(observer)
        own = _own_period(readout, observer)
        bounds = (float(self.bounds[0]), float(self.bounds[1])) if self.bounds else None
        unit = self.period / own if own and self.period else 1.0
        return _Scorer(readout, unit, self.period, bounds, "repeat" in self.parameters)


def _own_period(readout: Readout, observer: Observer) -> float | None:
    return None if readout.compute else observer.periods.get(readout.inputs[0])


def _same(responses: np.ndarray, previous: np.ndarray) -> np.ndarray:
    given = responses[~np.isnan(responses)]
    return np.abs(responses - previous) <= _ROUNDING * (np.ptp(given) if given.size else 0)


def _ends(responses: np.ndarray, bounds: tuple[float, float] | None) -> np.ndarray:
    """−1 at the lower end, 1 at the upper, and 0 elsewhere."""
    low, high = (np.isclose(responses, end, _ROUNDING, _ROUNDING) for end in bounds or (np.nan, np.nan))
    return high.astype(float) - low


class _Reports(NamedTuple):
    values: Any
    first: Any
    repeated: Any
    at_an_end: tuple[Any, ...]  # indices, since tails cost too much to find on every trial
    side: Any


@dataclass(frozen=True)
class _Scorer:
    readout: Readout
    unit: float  # of the reports, per unit of the readout
    period: float | None
    bounds: tuple[float, float] | None
    repeats: bool
    discrete: ClassVar[bool] = False

    def prepared(self, responses: np.ndarray, previous: np.ndarray) -> _Reports:
        repeated, ends = _same(responses, previous), _ends(responses, self.bounds)
        return _Reports(responses, np.isnan(previous), repeated, np.nonzero(ends), ends[ends != 0])

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        repeated = _same(pilot.responses, pilot.previous) & self.repeats
        return np.where(repeated | (_ends(pilot.responses, self.bounds) != 0), Score.MASS, Score.DENSITY)

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: _Reports) -> Array:
        scale, degrees = parameters["noise"], parameters.get("degrees")
        error = prepared.values - self.unit * self.readout(inputs)
        log_whole, log_peak = jnp.log(scale), noise.log_density(jnp.zeros_like(scale), degrees)
        if self.period:
            error = wrapped(error, self.period, -self.period / 2)
            log_whole += jnp.log1p(-2 * jnp.exp(noise.log_tail(self.period / 2 / scale, degrees, log_peak)))
        density = noise.log_density(error / scale, degrees) - jax.lax.optimization_barrier(log_whole)
        if len(prepared.side):
            rows = prepared.at_an_end[0]
            z = prepared.side * error[prepared.at_an_end] / scale[rows, 0]
            tails = noise.log_tail(z, None if degrees is None else degrees[rows, 0], log_peak[rows, 0])
            density = density.at[prepared.at_an_end].set(tails, unique_indices=True)
        if not self.repeats:
            return density
        repeat = parameters["repeat"]
        again, anew = jax.lax.optimization_barrier((jnp.log(repeat), jnp.log1p(-repeat)))
        density += jnp.where(prepared.first, 0, anew)
        mixed = jnp.where(prepared.repeated, again, density)
        if len(prepared.side):  # an end can be reached again without being repeated
            ends = prepared.at_an_end
            either = jnp.where(
                prepared.repeated[ends], jnp.logaddexp(again[rows, 0], density[ends]), density[ends]
            )
            mixed = mixed.at[ends].set(either, unique_indices=True)
        return mixed

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, previous: Array) -> Array:
        for_noise, for_repeats = jax.random.split(key)
        centre = self.unit * self.readout(inputs)
        scale, degrees = parameters["noise"], parameters.get("degrees")
        if self.period:
            error = noise.draw_within(for_noise, degrees, centre.shape, self.period / 2 / scale)
            reports = (centre + scale * error) % self.period
        else:
            reports = jnp.clip(
                centre + scale * noise.draw(for_noise, degrees, centre.shape), *self.bounds or ()
            )
        if not self.repeats:
            return reports
        repeats = jax.random.bernoulli(for_repeats, parameters["repeat"], centre.shape)
        return jnp.where(repeats & ~jnp.isnan(previous), previous, reports)
