"""Continuous responses with Student-t noise: reports on a slider or a dial, and regressions on surprise."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, log_ndtr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.measures import MeasureFunction, name_of
from surprise_ppl.numerics.circle import wrapped
from surprise_ppl.responses import base
from surprise_ppl.responses.base import Arrays, Kind, ObserverInfo, Parameter, Past, Pilot, Readout, Response

_COMMON_REPEATS = 0.1  # `repeat` is fitted by default if this share of reports are repeats.
_ROUNDING = 1e-9  # Reports are equal if they differ by this share of their range.
_SLOPE = "slope_"
_MOST_LEVELS = 32
_MOST_ATTEMPTS = 60
_FRACTION_TERMS = 14  # These give an accuracy of 1e-7 up to 100 degrees of freedom.


@dataclass(frozen=True)
class Estimate(Response):
    """The readout of the belief plus Student-t noise, or with probability `repeat` the last report again.

    Args:
        timing: Whether the report is made "before" or "after" its trial's outcome. One made before
            gives the belief as the last outcome left it; readout="prediction" also allows for the hazard or
            the forgetting in between.
        readout: The belief's "mean" or "mode"; any output's name; or a function of one trial, whose
            arguments are named after outputs and columns. A summary such as `p_mean` follows `timing`.
            A learner's "mean" is its `prediction`, or after the outcome its `prediction_after`.
        noise: The scale of the noise, in the reports' unit.
        degrees: The noise's degrees of freedom. `math.inf` makes it Gaussian.
        repeat: By default it is fitted if a tenth of all reports repeat the last one, and is otherwise 0.
        repeat_slope: Added to the logit of `repeat` for each unit of the error that a repeat would make: the
            distance from the last report to the readout.
        autocorrelation: Makes the noise AR(1), with `noise` as the scale of each step.
        period: A full turn, if reports are angles: 360 for degrees. The noise is then cut off at half a turn.
        bounds: The ends of the scale, where all that would lie beyond them is reported. For a probability
            they default to (0, 1).
    """

    timing: base.Timing = "before"
    _: KW_ONLY
    readout: base.ReadoutChoice = "mean"
    noise: Parameter = None
    degrees: Parameter = None
    repeat: Parameter = None
    repeat_slope: Parameter = None
    autocorrelation: Parameter = None
    period: float | None = None
    bounds: tuple[float, float] | None = None
    optional = ("repeat",)

    def __post_init__(self) -> None:
        ARGUMENT.one_of(("before", "after"), timing=self.timing)
        base.require_readout(self.readout)
        _require_noise(self)
        self._require_within(0, 1, "repeat")
        if self.repeat_slope is not None and isinstance(self.repeat, Real) and self.repeat in (0, 1):
            raise InputError("`repeat_slope` needs a `repeat` between 0 and 1. Give it a prior, or omit it.")
        if self.period is not None:
            ARGUMENT.positive(period=self.period)
        if self.bounds is not None:
            ends = np.asarray(self.bounds)
            ordered = ends.shape == (2,) and ends.dtype.kind in "iuf" and ends[0] < ends[1]
            ARGUMENT.require(ordered, "bounds", self.bounds, "a lower and an upper end")
            if self.period:
                raise InputError("A circle has no ends. Give `period` or `bounds`, not both.")

    @property
    def parameters(self) -> dict[str, Parameter]:
        never_repeats = isinstance(self.repeat, Real) and not self.repeat
        repeats = {"repeat": self.repeat, **base.those_given(self, "repeat_slope")}
        return _noise_parameters(self) | ({} if never_repeats else repeats)

    def _readout(self, observer: ObserverInfo) -> Readout:
        suffix = "" if self.timing == "after" else base.LAST if observer.drifts else base.BEFORE
        return Readout.of(self.readout, suffix, observer)

    def inputs(self, observer: ObserverInfo) -> tuple[str, ...]:
        return self._readout(observer).inputs

    def resolve(self, observer: ObserverInfo, pilot: Pilot) -> tuple[Self, base.Scorer]:
        pilot.require_numbers("Estimate")
        readout = self._readout(observer)
        if shape := readout.shape(pilot):
            raise InputError(
                f"An estimate is one number, but its readout has shape {shape}. Pick one with a function, as "
                f"in readout=lambda {readout.inputs[0]}: {readout.inputs[0]}[0]."
            )
        readout_period = (
            None if readout.function else observer.periods.get(base.split_lag(readout.inputs[0])[0])
        )
        period = self.period or readout_period
        ends = self.bounds or ((0, 1) if readout.is_probability(observer) else None)
        bounds = (float(ends[0]), float(ends[1])) if ends else None
        _require_on_scale(pilot, period, bounds)
        model = replace(self, period=period, bounds=bounds, degrees=_default_degrees(self.degrees))
        if self.noise is None:
            pilot.require_responses("noise")
            spread = period / 4 if period else float(pilot.given.std()) or 1.0
            model = replace(model, noise=base.log_normal(spread / 5, 1.5))
        if self.repeat is None:
            common = _repeats(pilot.responses, pilot.previous).sum() > _COMMON_REPEATS * pilot.given.size
            fitted = common or self.repeat_slope is not None
            model = replace(model, repeat=base.logit_normal(0.2, 1.5) if fitted else 0)
        unit = period / readout_period if period and readout_period else 1.0
        return model, _EstimateScorer(readout, unit, period, bounds, "repeat" in model.parameters)


def _require_on_scale(pilot: Pilot, period: float | None, bounds: tuple[float, float] | None) -> None:
    reports = pilot.responses
    if bounds:
        low, high = bounds
        pilot.require_range(
            ((reports >= low) & (reports <= high)) | (_ends(reports, bounds) != 0),
            f"An estimate must be from {low:g} to {high:g}. Rescale the responses, or give other `bounds`",
        )
    if period:
        pilot.require_range(
            np.abs(reports) <= period * 1.001,
            f"An angle must be within a turn, {period:g}, of 0. Give its unit as `period`",
        )
        if pilot.given.size >= 50 and np.abs(pilot.given).max() <= 2.01 * np.pi < period / 20:
            raise InputError(f"The responses look like radians, but the period is {period:g}.")


def _repeats(responses: np.ndarray, previous: np.ndarray) -> np.ndarray:
    given = responses[~np.isnan(responses)]
    return np.abs(responses - previous) <= _ROUNDING * (np.ptp(given) if given.size else 0)


def _ends(responses: np.ndarray, bounds: tuple[float, float] | None) -> np.ndarray:
    """Return −1 for a response at the lower end, 1 for one at the upper end, and 0 for any other."""
    low, high = (np.isclose(responses, end, _ROUNDING, _ROUNDING) for end in bounds or (np.nan, np.nan))
    return high.astype(float) - low


class _Reports(NamedTuple):
    values: Any
    earlier: Any  # the trial of the latest earlier response that was not a repeat
    gap: Any  # the trials since then, or 0 if there is none
    previous: Any = None
    repeated: Any = None
    at_an_end: tuple[Any, ...] = ()  # These are indices, since tail probabilities cost too much for all.
    side: Any = None

    @classmethod
    def of(cls, values: np.ndarray, fresh: np.ndarray, *others: Any) -> _Reports:
        trials = np.arange(fresh.shape[1])
        latest = np.maximum.accumulate(np.where(fresh, trials, -1), axis=1)
        earlier = np.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        return cls(values, np.maximum(earlier, 0), np.where(earlier < 0, 0, trials - earlier), *others)


class _NoisyScorer(base.Scorer):
    """A response is a centre plus noise, which may be AR(1).

    If the noise was last seen as e, g trials ago, it now has the location ρᵍ·e and the scale
    noise·√((1 − ρ²ᵍ)/(1 − ρ²)). At a sequence's first response, ρᵍ is 0.
    """

    repeats = False

    def _errors(self, inputs: Arrays, parameters: Arrays, values: Array) -> Array:
        """Return the noise in responses, given them on the scale on which it is added."""
        raise NotImplementedError

    def _transformed(self, responses: Any) -> Any:
        return responses

    def _noise(self, parameters: Arrays, past: Past) -> tuple[Any, Array]:
        """Return the location and the scale."""
        if (rho := parameters.get("autocorrelation")) is None:
            return 0, parameters["noise"]
        carried = jnp.where(past.gap > 0, rho ** jnp.maximum(past.gap, 1).astype(float), 0)
        return carried * past.error, parameters["noise"] * jnp.sqrt((1 - carried**2) / (1 - rho**2))

    def past(self, inputs: Arrays, parameters: Arrays, prepared: _Reports, previous: Any) -> Past:
        errors = self._errors(inputs, parameters, prepared.values)
        return Past(previous, jnp.take_along_axis(errors, prepared.earlier, axis=1), prepared.gap)

    def after(self, past: Past, inputs: Arrays, parameters: Arrays, responses: Array) -> Past:
        fresh = ~jnp.isnan(responses) & ~((responses == past.response) & self.repeats)
        errors = self._errors(inputs, parameters, self._transformed(responses))
        return Past(
            super().after(past, inputs, parameters, responses).response,
            jnp.where(fresh, errors, past.error),
            jnp.where(fresh, 1, past.gap + (past.gap > 0)),
        )


@dataclass(frozen=True)
class _EstimateScorer(_NoisyScorer):
    readout: Readout
    unit: float  # the reports' units in one unit of the readout
    period: float | None
    bounds: tuple[float, float] | None
    repeats: bool = False

    def prepare(self, responses: np.ndarray, previous: np.ndarray, scored: np.ndarray) -> _Reports:
        repeated, ends = _repeats(responses, previous), _ends(responses, self.bounds)
        fresh = scored & ~(repeated & self.repeats)
        return _Reports.of(responses, fresh, previous, repeated, np.nonzero(ends), ends[ends != 0])

    def _shortest(self, error: Array) -> Array:
        return wrapped(error, self.period, -self.period / 2) if self.period else error

    def _errors(self, inputs: Arrays, parameters: Arrays, values: Array) -> Array:
        return self._shortest(values - self.unit * self.readout(inputs))

    def _log_chances(self, inputs: Arrays, parameters: Arrays, previous: Array) -> tuple[Array, Array]:
        """Return the log probabilities of a repeat and of a fresh report."""
        log_repeat, log_fresh = jnp.log(parameters["repeat"]), jnp.log1p(-parameters["repeat"])
        if "repeat_slope" not in parameters:
            return jax.lax.optimization_barrier((log_repeat, log_fresh))
        distance = jnp.abs(self._errors(inputs, parameters, jnp.nan_to_num(previous)))
        logit = log_repeat - log_fresh + parameters["repeat_slope"] * distance
        return jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit)

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        repeated = _repeats(pilot.responses, pilot.previous) & self.repeats
        return np.where(repeated | (_ends(pilot.responses, self.bounds) != 0), Kind.MASS, Kind.DENSITY)

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: _Reports) -> Array:
        degrees, ends = parameters.get("degrees"), prepared.at_an_end
        shift, scale = self._noise(parameters, self.past(inputs, parameters, prepared, None))
        error = self._errors(inputs, parameters, prepared.values - shift)

        def at_ends(values: Array) -> Array:
            return values[ends] if values.shape[1] > 1 else values[ends[0], 0]

        log_total, log_peak = jnp.log(scale), t_log_density(jnp.zeros((len(scale), 1)), degrees)
        if self.period:
            log_total += jnp.log1p(-2 * jnp.exp(t_log_tail(self.period / 2 / scale, degrees, log_peak)))
        density = t_log_density(error / scale, degrees) - jax.lax.optimization_barrier(log_total)
        if len(ends[0]):
            z = prepared.side * error[ends] / at_ends(scale)
            tails = t_log_tail(z, None if degrees is None else at_ends(degrees), at_ends(log_peak))
            density = density.at[ends].set(tails, unique_indices=True)
        if not self.repeats:
            return density
        log_repeat, log_fresh = self._log_chances(inputs, parameters, prepared.previous)
        density += jnp.where(jnp.isnan(prepared.previous), 0, log_fresh)
        mixed = jnp.where(prepared.repeated, log_repeat, density)
        if len(ends[0]):  # A fresh report can also land on the end that the last one reached.
            either = jnp.logaddexp(at_ends(log_repeat), density[ends])
            either = jnp.where(prepared.repeated[ends], either, density[ends])
            mixed = mixed.at[ends].set(either, unique_indices=True)
        return mixed

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, past: Past) -> Array:
        noise_key, repeat_key = jax.random.split(key)
        (shift, scale), degrees = self._noise(parameters, past), parameters.get("degrees")
        centre = self.unit * self.readout(inputs) + shift
        if self.period:
            error = _t_draw_within(noise_key, degrees, centre.shape, self.period / 2 / scale)
            reports = (centre + scale * error) % self.period
        else:
            reports = jnp.clip(centre + scale * _t_draw(noise_key, degrees, centre.shape), *self.bounds or ())
        if not self.repeats:
            return reports
        chance = jnp.exp(self._log_chances(inputs, parameters, past.response)[0])
        repeats = jax.random.bernoulli(repeat_key, chance, centre.shape)
        return jnp.where(repeats & ~jnp.isnan(past.response), past.response, reports)


@dataclass(frozen=True)
class Linear(Response):
    """response = intercept + Σ slope·predictor + Student-t noise.

    Args:
        predictors: Names of the observer's outputs, your own measures, and any columns to adjust for. A
            column of labels has a slope for each level after the first, which is its difference from it.
        log: Whether it is the response's logarithm that is linear, as suits reaction times.
        centre: Whether each predictor is taken from its mean over the subject's responses, so that the
            intercept is the typical response. Otherwise it is entangled with the slopes, and NUTS is slow.
        slopes: By predictor, per nat or per unit of the column. They are reported as `slope_<predictor>`.
            For three labels or more they are `slope_<predictor>_<level>`: give one prior for them all, or a
            mapping by level.
        autocorrelation: Makes the noise AR(1), with `noise` as the scale of each step.
        degrees: The noise's degrees of freedom. `math.inf` makes it Gaussian.
    """

    predictors: str | MeasureFunction | Sequence[str | MeasureFunction] = "shannon"
    _: KW_ONLY
    log: bool = False
    centre: bool = True
    intercept: Parameter = None
    slopes: Mapping[str, Parameter] | None = None
    noise: Parameter = None
    degrees: Parameter = None
    autocorrelation: Parameter = None
    _indicators: Mapping[str, tuple[str, Any]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not all(isinstance(one, str) or callable(one) for one in self._predictors):
            raise InputError(f"`predictors` must name outputs or columns, not be {self.predictors!r}.")
        if not isinstance(self.slopes, Mapping | None):
            raise InputError(f"`slopes` must map predictors to values or priors, not be {self.slopes!r}.")
        for name in (self.slopes or {}).keys() - self._slopes.keys():
            raise InputError(
                f"`slopes` has {name!r}, which is not a predictor. {suggest(name, self._slopes)}"
            )
        _require_noise(self)

    @property
    def _predictors(self) -> Sequence[Any]:
        several = isinstance(self.predictors, Sequence) and not isinstance(self.predictors, str)
        return self.predictors if several else [self.predictors]  # type: ignore[return-value]

    @property
    def _slopes(self) -> dict[str, Parameter]:
        return {name: (self.slopes or {}).get(name) for name in map(name_of, self._predictors)}

    def measures(self, parameters: Collection[str] = ()) -> list[MeasureFunction]:
        return [*filter(None, map(base.measure_behind, self._predictors))]

    @property
    def parameters(self) -> dict[str, Parameter]:
        slopes = {_SLOPE + name: slope for name, slope in self._slopes.items()}
        return {"intercept": self.intercept, **slopes, **_noise_parameters(self)}

    @property
    def indicators(self) -> Mapping[str, tuple[str, Any]]:
        return self._indicators

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        others = self.parameters | dict(values)
        slopes = {name: others.pop(_SLOPE + name) for name in self._slopes}
        return replace(self, slopes=slopes, **others)

    def with_levels(self, levels_of: Callable[[str], base.Levels | None]) -> Self:
        slopes, indicators = dict[str, Parameter](), dict(self._indicators)
        functions = {name_of(one): one for one in self._predictors if base.measure_behind(one)}
        if len(set(map(name_of, self.measures()))) < len(set(self.measures())):
            raise InputError("Two predictors are functions of the same name. Rename one.")
        for name, given in self._slopes.items():
            if name in (*self._indicators, *functions) or (levels := levels_of(name)) is None:
                slopes[name] = given
                continue
            for level, slope in _slopes_by_level(name, levels.present, given).items():
                # A slash would split the name into groups when the fit is saved.
                term = name if len(levels.declared) == 2 else f"{name}_{level}".replace("/", "_")
                if term != name and term in (*slopes, *self._slopes):
                    raise InputError(f"Two predictors would both be called {term!r}. Rename one.")
                slopes[term], indicators[term] = slope, (name, level)
        predictors = tuple(functions.get(name, name) for name in slopes)
        return replace(self, predictors=predictors, slopes=slopes, _indicators=indicators)

    def inputs(self, observer: ObserverInfo) -> tuple[str, ...]:
        return tuple(self._slopes)

    def resolve(self, observer: ObserverInfo, pilot: Pilot) -> tuple[Self, base.Scorer]:
        pilot.require_numbers("Linear")
        for name, values in pilot.inputs.items():
            if shape := values.shape[2:]:
                raise InputError(f"A predictor is one number for each trial, but {name} has shape {shape}.")
        if self.log:
            pilot.require_range(pilot.responses > 0, "With log=True, a response must be above 0")
        model = replace(self, degrees=_default_degrees(self.degrees))
        if unset := [name for name, value in model.parameters.items() if value is None]:
            pilot.require_responses(unset[0])
            priors = self._default_priors(pilot)
            model = model.with_parameters({name: priors[name] for name in unset})
        return model, _LinearScorer(tuple(self._slopes), bool(self.log))

    def _default_priors(self, pilot: Pilot) -> dict[str, dist.Distribution]:
        given = np.log(pilot.given) if self.log else pilot.given
        spread = float(given.std()) or 1.0
        priors, intercept_sd = {"noise": base.log_normal(spread, 1.0)}, 2.0
        for name in self._slopes:
            values = pilot.inputs[name][~np.isnan(pilot.responses)]
            width = float(values.std()) or 1.0
            priors[_SLOPE + name] = dist.Normal(0.0, spread / width)
            intercept_sd = intercept_sd if self.centre else math.hypot(intercept_sd, values.mean() / width)
        return priors | {"intercept": dist.Normal(float(given.mean()), intercept_sd * spread)}


def _slopes_by_level(name: str, levels: list[Any], given: Parameter) -> dict[Any, Parameter]:
    """Return the given slope, or None, for each level after the first."""
    if not 2 <= len(levels) <= _MOST_LEVELS:
        raise InputError(
            f"A predictor of labels needs from 2 to {_MOST_LEVELS} levels among the trials with a response, "
            f"but {name!r} has {len(levels)}: {listed(levels)}. If it should hold numbers, mend the cells "
            "that don't."
        )
    first, *others = levels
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
class _LinearScorer(_NoisyScorer):
    predictors: tuple[str, ...]
    log: bool

    def _transformed(self, responses: Any) -> Any:
        return responses.__array_namespace__().log(responses) if self.log else responses

    def prepare(self, responses: np.ndarray, previous: np.ndarray, scored: np.ndarray) -> _Reports:
        return _Reports.of(self._transformed(responses), scored)

    def _mean(self, inputs: Arrays, parameters: Arrays) -> Array:
        return parameters["intercept"] + sum(parameters[_SLOPE + n] * inputs[n] for n in self.predictors)

    def _errors(self, inputs: Arrays, parameters: Arrays, values: Array) -> Array:
        return values - self._mean(inputs, parameters)

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: _Reports) -> Array:
        """This is the density of the response itself, so that fits with and without `log` can be compared."""
        shift, scale = self._noise(parameters, self.past(inputs, parameters, prepared, None))
        z = self._errors(inputs, parameters, prepared.values - shift) / scale
        density = t_log_density(z, parameters.get("degrees")) - jnp.log(scale)
        return density - prepared.values if self.log else density

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, past: Past) -> Array:
        shift, scale = self._noise(parameters, past)
        error = _t_draw(key, parameters.get("degrees"), past.response.shape)
        values = self._mean(inputs, parameters) + shift + scale * error
        return jnp.exp(values) if self.log else values


# The noise has a Student-t distribution of unit scale. If `degrees` is None, it is Gaussian.


def _noise_parameters(model: Estimate | Linear) -> dict[str, Parameter]:
    gaussian = isinstance(model.degrees, float) and np.isposinf(model.degrees)
    usual = {"noise": model.noise} | ({} if gaussian else {"degrees": model.degrees})
    return usual | base.those_given(model, "autocorrelation")


def _require_noise(model: Estimate | Linear) -> None:
    model._require_within(0, math.inf, "noise", "degrees")
    model._require_within(-1, 1, "autocorrelation")
    rho = model.autocorrelation
    if not isinstance(rho, dist.Distribution | None) and np.any(np.abs(rho) == 1):
        raise InputError("`autocorrelation` must lie strictly between -1 and 1.")


def _default_degrees(given: Parameter) -> Parameter:
    return base.log_normal(4.0, 0.75) if given is None else given


def t_log_density(z: Array, degrees: Array | None) -> Array:
    if degrees is None:
        return -0.5 * (z**2 + math.log(2 * math.pi))
    minus_log_beta = gammaln((degrees + 1) / 2) - gammaln(degrees / 2) - 0.5 * math.log(math.pi)
    # Without the barrier, XLA would compute each sequence's constant again on every trial.
    constant = jax.lax.optimization_barrier(minus_log_beta - 0.5 * jnp.log(degrees))
    return constant - (degrees + 1) / 2 * jnp.log(1 + z**2 / degrees)


def t_log_tail(z: Array, degrees: Array | None, log_peak: Array) -> Array:
    """Return log P(noise > z), given the log density at 0. JAX's incomplete beta has no gradient in ν."""
    if degrees is None:
        return log_ndtr(-z)
    half, ratio = degrees / 2, z**2 / degrees
    far = ratio * (half + 1) > 1.5
    a, b = jnp.where(far, half, 0.5), jnp.where(far, 0.5, half)
    fraction = _beta_fraction(a, b, jnp.where(far, 1, ratio) / (1 + ratio))
    log_height = log_peak - (half + 0.5) * jnp.log1p(ratio)
    log_beyond = log_height + jnp.log(jnp.where(far, jnp.abs(z), 1) * fraction / degrees)
    between = jnp.where(far, jnp.sign(z) * (0.5 - jnp.exp(log_beyond)), z * jnp.exp(log_height) * fraction)
    small = far & (z > 0)
    return jnp.where(small, log_beyond, jnp.log(0.5 - jnp.where(small, 0, between)))


def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """Evaluate the incomplete beta function's continued fraction (DLMF 8.17.22), last term first."""

    def step(rest: Array, n: Array) -> tuple[Array, None]:
        even = (n + 1) * (b - n - 1) * x / ((a + 2 * n + 1) * (a + 2 * n + 2))
        odd = -(a + n) * (a + b + n) * x / ((a + 2 * n) * (a + 2 * n + 1))
        return 1 + odd / (1 + even / rest), None

    return 1 / jax.lax.scan(step, jnp.ones_like(x), jnp.arange(_FRACTION_TERMS, dtype=x.dtype)[::-1])[0]


def _t_draw(key: Array, degrees: Array | None, shape: tuple[int, ...]) -> Array:
    """Draw by Bailey's polar method, which unlike a ratio of gamma variates needs no rejection."""
    if degrees is None:
        return jax.random.normal(key, shape)
    radial, angular = jax.random.uniform(key, (2, *shape))
    return jnp.sqrt(degrees * jnp.expm1(-2 / degrees * jnp.log1p(-radial))) * jnp.cos(2 * jnp.pi * angular)


def _t_draw_within(key: Array, degrees: Array | None, shape: tuple[int, ...], limit: Array) -> Array:
    """Draw within ±limit by rejection. The proposal is the noise itself, or uniform if limit ≤ 1."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, values, pending = state
        noise_key, uniform_key = jax.random.split(jax.random.fold_in(key, count))
        position, chance = jax.random.uniform(uniform_key, (2, *shape))
        noise, uniform = _t_draw(noise_key, degrees, shape), limit * (2 * position - 1)
        accepted = jnp.log(chance) < t_log_density(uniform, degrees) - t_log_density(0 * limit, degrees)
        inside = (limit > 1) & (jnp.abs(noise) <= limit)
        values = jnp.where(pending, jnp.where(inside, noise, uniform), values)
        return count + 1, values, pending & ~jnp.where(limit > 1, inside, accepted)

    start = jnp.asarray(0), jnp.zeros(shape), jnp.ones(shape, bool)
    return jax.lax.while_loop(lambda state: state[2].any() & (state[0] < _MOST_ATTEMPTS), attempt, start)[1]
