"""Learning rules. π is the belief, π₀ the prior, L the trial's likelihood and p̂ the scaled likelihood.

Each parameter is a number, a list to sweep, or a DataArray aligned by dimension name.
"""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import Blend, Forgetting
from surprise_ppl.errors import InputError
from surprise_ppl.learner import Parameter, Parameterised, between
from surprise_ppl.measures import Beliefs

__all__ = ["Bayes", "ChangePoint", "Delta", "Leaky", "ReducedBayes", "Rule", "SMiLe", "VariationalSMiLe"]

_MOST_COMPONENTS = 10_000
_LARGEST_EXPONENT = 600.0  # It keeps exp and its slope finite.


class Rule(Parameterised):
    """A way to learn. A subclass is a frozen dataclass that defines `learn`, written for one sequence.

    Fields of type `sp.Parameter` can be swept and fitted, and other fields are fixed options. Further
    arguments of `learn` and `forget` come from the data or from `params`, by name. If `init` returns a state,
    an argument named `state` receives it, and `learn` returns the next one as a third value.
    """

    def init(self) -> Any:
        """Return the rule's own state before the first trial, if it keeps one."""
        return None

    def forget(self, *args: Any, **kwargs: Any) -> Forgetting:
        """Return what happens to the belief before each trial, whether or not it is observed."""
        return Forgetting()

    def learn(self, trial: Beliefs, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the next belief as a `Blend`, and the adaptation rate γ or None."""
        raise InputError(f"The rule {type(self).__name__} must define `learn`.")


@dataclass(frozen=True)
class Bayes(Rule):
    """π ← π·L. Nothing is ever forgotten."""

    def learn(self, trial: Beliefs) -> tuple[Blend, None]:
        return Blend(belief=1, likelihood=1), None


@dataclass(frozen=True)
class Leaky(Rule):
    """π ← π^ω·π₀^(1−ω) before each trial, with ω the `retention`, and then Bayes' rule."""

    retention: Parameter = between(0, 1)

    def forget(self) -> Forgetting:
        return super().forget()._replace(retention=self.retention)

    def learn(self, trial: Beliefs) -> tuple[Blend, None]:
        return Blend(belief=1, likelihood=1), None


@dataclass(frozen=True)
class Delta(Rule):
    """π ← π^(1−γ)·p̂^γ, with γ the fixed `rate`. Once π is as wide as the noise, it is the delta rule."""

    rate: Parameter = between(0, 1)

    def learn(self, trial: Beliefs) -> tuple[Blend, Array]:
        return Blend(belief=1 - self.rate, likelihood=self.rate, reference=self.rate), self.rate


@dataclass(frozen=True)
class SMiLe(Rule):
    """Surprise-minimisation learning (Faraji, Preuschoff & Gerstner): π ← q_γ ∝ π^(1−γ)·p̂^γ.

    γ solves KL(q_γ ‖ π) = KL(p̂ ‖ π)·mS/(1+mS), where S = KL(π ‖ p̂) in nats. The greater `m`, the more
    readily the belief changes.
    """

    m: Parameter = between(0, math.inf)

    def learn(self, trial: Beliefs) -> tuple[Blend, Any]:
        # An infinite m is kept out of the product, whose value at S = 0 and whose slope would be NaN.
        finite = jnp.isfinite(self.m)
        odds = jnp.where(finite, jnp.where(finite, self.m, 0) * trial.confidence_corrected, jnp.inf)
        blend = trial.bounded_step(odds)
        return blend, blend.likelihood


@dataclass(frozen=True)
class VariationalSMiLe(Rule):
    """Variational SMiLe (Liakoni, Modirshanechi, Gerstner & Brea 2021): π ← π^(1−γ)·π₀^γ·L.

    γ = m·BF/(1 + m·BF), where BF = P(x; π₀)/P(x; π). With m = h/(1−h), γ is the probability of a change
    under a hazard h.
    """

    m: Parameter = between(0, math.inf)

    def learn(self, trial: Beliefs) -> tuple[Blend, Array]:
        some = self.m > 0
        log_odds = jnp.log(jnp.where(some, self.m, 1)) + trial.log_bayes_factor
        # At m = 0, γ is written as m·BF, which has the same value and also has a slope.
        at_zero = jnp.where(some, 0, self.m) * jnp.exp(jnp.minimum(trial.log_bayes_factor, _LARGEST_EXPONENT))
        gamma = jnp.where(some, jax.nn.sigmoid(log_odds), at_zero)
        rest = jnp.where(some, jax.nn.sigmoid(-log_odds), 1 - gamma)
        return Blend(belief=rest, prior=gamma, likelihood=1), gamma


@dataclass(frozen=True)
class _Renewing(Rule):
    hazard: Parameter = between(0, 1)

    def learn(self, trial: Beliefs) -> tuple[Blend, Array]:
        log_ratio = jnp.minimum(trial.log_evidence("prior") - trial.log_evidence(), _LARGEST_EXPONENT)
        return Blend(belief=1, likelihood=1), jnp.minimum(self.hazard * jnp.exp(log_ratio), 1)


@dataclass(frozen=True)
class ChangePoint(_Renewing):
    """π ← (1−h)·π + h·π₀ before each trial, with h the `hazard`, and then Bayes' rule.

    γ is the probability that this trial began a new regime. The conjugate engine holds π as a mixture over
    the time of the last change, and merges the two neighbours that lose least when it has more than
    `components`. `None` keeps all, which is exact and takes time in the square of the number of trials. The
    grid and particles are always exact.
    """

    components: int | None = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_components(self.components, "ChangePoint")

    def forget(self) -> Forgetting:
        return super().forget()._replace(hazard=self.hazard, components=self.components)


@dataclass(frozen=True)
class ReducedBayes(_Renewing):
    """The reduced Bayesian model of Nassar et al. (2012): `ChangePoint(hazard, components=1)`.

    After each trial, "changed" and "unchanged" become one density with their mean and variance.
    """

    def forget(self) -> Forgetting:
        return super().forget()._replace(hazard=self.hazard, components=1)


def require_components(count: Any, owner: str) -> None:
    whole = isinstance(count, Integral) and not isinstance(count, bool)
    if not (count is None or (whole and 1 <= count <= _MOST_COMPONENTS)):
        raise InputError(
            f"{owner}'s components must be one whole number from 1 to {_MOST_COMPONENTS:,}, "
            f"or None for the exact filter, not {count!r}."
        )
