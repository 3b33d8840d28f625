"""The field's standard learners. Each is written as a user's own is, and stands wherever a model does.

`learning_rate` is the change in the prediction, as a share of the prediction error. An output of `update` is
NaN on a missing trial.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError
from surprise_ppl.learner import Learner, Parameter, between

__all__ = ["HGF", "PearceHall", "RescorlaWagner", "VolatileKalman", "WinStayLoseShift"]

type _Result = tuple[Any, ...]

_MOST_ARMS = 100_000
_LARGEST_EXPONENT = 250.0  # Past it, the square of the HGF's step could overflow.


def _for_each_arm(value: Any, arms: int, least: int = 1) -> Array:
    ARGUMENT.whole(least, _MOST_ARMS, arms=arms)
    return jnp.full(arms, value)


def _chosen(arm: Any, arms: int) -> Any:
    if arm is None and arms > 1:
        raise InputError(f"With {arms} arms, the data need a column `arm` that says which was chosen.")
    return 0 if arm is None else arm


@dataclass(frozen=True)
class RescorlaWagner(Learner):
    """The delta rule for the chosen arm: V ← V + rate·(x − V).

    Args:
        negative_rate: The rate when the outcome is below the value. By default it is `rate`.
        decay: The share of the way back to `initial` that each other arm goes, on every observed trial.
    """

    rate: Parameter = between(0, 1)
    negative_rate: Parameter = between(0, 1, default=None)
    decay: Parameter = between(0, 1, default=0.0)
    arms: int = 1
    initial: Parameter = 0.5

    def init(self) -> Array:
        return _for_each_arm(self.initial, self.arms)

    def predict(self, values: Array, arm: Any = None) -> _Result:
        return values, {"prediction": values[_chosen(arm, self.arms)], "values": values}

    def update(self, values: Array, x: Array, arm: Any = 0) -> _Result:
        error = x - values[arm]
        rate = (
            self.rate if self.negative_rate is None else jnp.where(error < 0, self.negative_rate, self.rate)
        )
        steps = jnp.where(jnp.arange(self.arms) == arm, rate * error, self.decay * (self.initial - values))
        return values + steps, {"prediction_error": error, "learning_rate": rate}


@dataclass(frozen=True)
class PearceHall(Learner):
    """The delta rule with Pearce and Hall's associability α, which follows the size of recent errors.

    For the chosen arm, V ← V + rate·α·(x − V), and then α ← α + associability_rate·(abs(x − V) − α), both
    from the old V. Since α is in the outcome's unit, outcomes should span about 1.
    """

    rate: Parameter = between(0, 1)
    associability_rate: Parameter = between(0, 1)
    arms: int = 1
    initial: Parameter = 0.5
    initial_associability: Parameter = between(0, math.inf, default=1.0)

    def init(self) -> tuple[Array, Array]:
        return _for_each_arm(self.initial, self.arms), jnp.full(self.arms, self.initial_associability)

    def predict(self, state: tuple[Array, Array], arm: Any = None) -> _Result:
        (values, alphas), arm = state, _chosen(arm, self.arms)
        return state, {"prediction": values[arm], "values": values, "associability": alphas[arm]}

    def update(self, state: tuple[Array, Array], x: Array, arm: Any = 0) -> _Result:
        (values, alphas), chosen = state, jnp.arange(self.arms) == arm
        error, rate = x - values[arm], self.rate * alphas[arm]
        values += jnp.where(chosen, rate * error, 0)
        alphas += jnp.where(chosen, self.associability_rate * (jnp.abs(error) - alphas), 0)
        return (values, alphas), {"prediction_error": error, "learning_rate": rate}


@dataclass(frozen=True)
class WinStayLoseShift(Learner):
    """`values` are the chances of choosing each arm next. An outcome above `threshold` is a win.

    The last arm has the chance `stay` after a win, and 1 − `shift` after a loss. The others share the rest.
    """

    stay: Parameter = between(0, 1, default=1.0)
    shift: Parameter = between(0, 1, default=1.0)
    arms: int = 2
    threshold: float = 0.0

    def init(self) -> Array:
        return _for_each_arm(1.0, self.arms, least=2) / self.arms

    def predict(self, values: Array, arm: Any) -> _Result:
        return values, {"values": values, "chosen_probability": values[arm]}

    def update(self, values: Array, x: Array, arm: Any) -> _Result:
        again = jnp.where(win := x > self.threshold, self.stay, 1 - self.shift)
        return jnp.where(jnp.arange(self.arms) == arm, again, (1 - again) / (self.arms - 1)), {"win": win}


class _Level(NamedTuple):
    """A Gaussian belief about a value that takes a random step before each trial."""

    mean: Any
    variance: Any
    last_variance: Any  # This is the variance before the step.

    @classmethod
    def at(cls, mean: Any, variance: Any) -> _Level:
        return cls(mean, variance, variance)

    def stepped(self, variance: Any) -> _Level:
        return _Level(self.mean, self.variance + variance, self.variance)

    def moved(self, change: Array, variance: Array) -> tuple[_Level, Array]:
        """The belief after an update, and KL(after ‖ before)."""
        ratio = variance / self.variance
        divergence = (ratio - 1 - jnp.log(ratio) + change**2 / self.variance) / 2
        return _Level.at(self.mean + change, variance), divergence


def _gaussian_outputs(level: _Level, x: Array, noise: Parameter) -> dict[str, Array]:
    """The outputs for x ~ N(value, noise²). The learning rate is the Kalman gain."""
    error, variance = x - level.mean, level.variance + noise**2
    shannon = (jnp.log(2 * jnp.pi * variance) + error**2 / variance) / 2
    return {"shannon": shannon, "prediction_error": error, "learning_rate": level.variance / variance}


def _miss(level: _Level, x: Array) -> Array:
    """The probability that was given to the binary outcome that did not happen."""
    return jax.nn.sigmoid((1 - 2 * x) * level.mean)


def _binary_outputs(level: _Level, x: Array, gain: Array) -> dict[str, Array]:
    """The outputs for P(x = 1) = sigmoid(mean), where the mean then moves by gain·error.

    They are written with the log odds of what happened, so that they stay exact when p rounds to 0 or 1.
    """
    sign = 2 * x - 1
    odds, miss = sign * level.mean, _miss(level, x)
    rate = -jnp.expm1(-gain * miss) * jax.nn.sigmoid(odds + gain * miss)
    return {"shannon": jax.nn.softplus(-odds), "prediction_error": sign * miss, "learning_rate": rate}


def _not_binary(x: Array, cure: str) -> dict[str, Array]:
    return {f"A binary learner's outcome must be 0 or 1. For a continuous one, {cure}": (x != 0) & (x != 1)}


@dataclass(frozen=True)
class HGF(Learner):
    """The hierarchical Gaussian filter (Mathys et al. 2011, 2014), with a tendency z and its volatility v.

    It approximates the belief under v ← N(v, exp(omega3)), z ← N(z, exp(kappa·v + omega2)), and then
    x ~ Bernoulli(sigmoid(z)), or x ~ N(z, noise²) if `noise` is given.

    Args:
        enhanced: The published update (False) can make the volatility's precision negative, which is an
            error. The enhanced one moves the mean first, and then adds only a positive precision.
    """

    omega2: Parameter
    omega3: Parameter
    kappa: Parameter = between(0, math.inf, default=1.0)
    noise: Parameter = between(0, math.inf, default=None)
    enhanced: bool = True

    def init(
        self,
        prior_mean: Any = 0.0,
        prior_sd: Any = 1.0,
        prior_volatility_mean: Any = 1.0,
        prior_volatility_sd: Any = 1.0,
    ) -> tuple[_Level, _Level, Array]:
        """The state is both levels, and the variance of the tendency's next step."""
        z, v = _Level.at(prior_mean, prior_sd**2), _Level.at(prior_volatility_mean, prior_volatility_sd**2)
        return z, v, self._step_variance(v.mean)

    def _step_variance(self, volatility: Array) -> Array:
        return jnp.exp(jnp.minimum(self.kappa * volatility + self.omega2, _LARGEST_EXPONENT))

    def predict(self, state: tuple[_Level, _Level, Array]) -> _Result:
        z, v, step = state
        z, v = z.stepped(step), v.stepped(jnp.exp(self.omega3))
        prediction = jax.nn.sigmoid(z.mean) if self.noise is None else z.mean
        return (z, v, step), {"prediction": prediction, **_summaries(z, v, "_before")}

    def update(self, state: tuple[_Level, _Level, Array], x: Array) -> _Result:
        z, v, step = state
        if self.noise is None:
            miss = _miss(z, x)
            gain = variance = z.variance / (1 + z.variance * miss * (1 - miss))
            outputs, faults = _binary_outputs(z, x, gain), _not_binary(x, "give HGF a `noise`")
        else:
            outputs, faults = _gaussian_outputs(z, x, self.noise), {}
            gain, variance = outputs["learning_rate"], outputs["learning_rate"] * self.noise**2
        change = gain * outputs["prediction_error"]

        def slope_and_curvature(step: Array) -> tuple[Array, Array]:
            """½κwδ and ½κ²w(w + (2w − 1)δ), with w the step's share of z's variance, and δ its error."""
            precision = 1 / (z.last_variance + step)
            weight, error = step * precision, (variance + change**2) * precision - 1
            half = self.kappa * weight / 2
            return half * error, half * self.kappa * (weight + (2 * weight - 1) * error)

        slope, curvature = slope_and_curvature(step)
        if self.enhanced:
            step = self._step_variance(v.mean + (shift := v.variance * slope))
            narrowing = 1 + v.variance * jnp.maximum(slope_and_curvature(step)[1], 0)
        else:
            narrowing = 1 + v.variance * curvature
            step = self._step_variance(v.mean + (shift := v.variance / narrowing * slope))
            broke, cure = "The published HGF broke down", "Lower omega2 or omega3, or use enhanced=True"
            faults[f"{broke}: the volatility's precision became negative. {cure}"] = narrowing <= 0
            faults[f"{broke}: the volatility grew without bound. {cure}"] = step > math.exp(
                _LARGEST_EXPONENT - 1
            )
        (z, about_z), (v, about_v) = z.moved(change, variance), v.moved(shift, v.variance / narrowing)
        return (z, v, step), {**outputs, "bayesian": about_z + about_v, **_summaries(z, v)}, faults


def _summaries(tendency: _Level, volatility: _Level, suffix: str = "") -> dict[str, Array]:
    return {
        f"{name}_{statistic}{suffix}": value
        for name, level in (("tendency", tendency), ("volatility", volatility))
        for statistic, value in (("mean", level.mean), ("sd", jnp.sqrt(level.variance)))
    }


@dataclass(frozen=True)
class VolatileKalman(Learner):
    """The volatile Kalman filter (Piray & Daw 2020): a Kalman filter that learns its step's variance v.

    With the belief N(m, w), k = (w + v)/(w + v + noise²), m′ = m + k(x − m) and w′ = (1 − k)(w + v). Then
    v′ = v + rate·((m′ − m)² + w′ + w − 2(1 − k)w − v), starting from `volatility`.

    Args:
        binary: For outcomes of 0 and 1, m′ = m + √(w + v)·(x − sigmoid(m)). The paper's ω is noise².
    """

    rate: Parameter = between(0, 1)
    volatility: Parameter = between(0, math.inf)
    noise: Parameter = between(0, math.inf)
    binary: bool = False

    def init(self, prior_mean: Any = 0.0, prior_sd: Any = None) -> tuple[_Level, Array]:
        return _Level.at(prior_mean, (self.noise if prior_sd is None else prior_sd) ** 2), self.volatility

    def predict(self, state: tuple[_Level, Array]) -> _Result:
        level, volatility = state
        prediction = jax.nn.sigmoid(level.mean) if self.binary else level.mean
        return (level.stepped(volatility), volatility), {
            "prediction": prediction,
            "volatility_before": volatility,
        }

    def update(self, state: tuple[_Level, Array], x: Array) -> _Result:
        level, volatility = state
        kept = self.noise**2 / (level.variance + self.noise**2)  # This is 1 − k.
        if self.binary:
            gain = jnp.sqrt(level.variance)
            outputs, faults = _binary_outputs(level, x, gain), _not_binary(x, "leave out binary=True")
        else:
            outputs, faults = _gaussian_outputs(level, x, self.noise), {}
            gain = outputs["learning_rate"]
        change = gain * outputs["prediction_error"]
        new, bayesian = level.moved(change, kept * level.variance)
        squared_step = change**2 + new.variance + (1 - 2 * kept) * level.last_variance
        volatility += self.rate * (squared_step - volatility)
        return (new, volatility), {**outputs, "bayesian": bayesian, "volatility": volatility}, faults
