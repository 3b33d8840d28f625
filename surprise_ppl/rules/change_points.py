"""Bayesian learning in a world that may change at any trial."""

from dataclasses import dataclass
from numbers import Integral

import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import POSTERIOR, Belief, Beliefs, Blend, Encounter, Mixing
from surprise_ppl.errors import InputError
from surprise_ppl.numerics.special import bounded_exp
from surprise_ppl.rules.base import Parameter, Rule, between

_MOST_COMPONENTS = 10_000


@dataclass(frozen=True)
class _Renewing(Rule):
    hazard: Parameter = between(0, 1)
    has_gamma = needs_prior_evidence = True
    forgets = False

    def prepare(self, beliefs: Beliefs, belief: Belief) -> Belief:
        return beliefs.mix(belief, self.hazard)

    def learn(self, encounter: Encounter) -> tuple[Blend, Array]:
        gamma = self.hazard * bounded_exp(encounter.log_prior_evidence() - encounter.log_evidence())
        return POSTERIOR, jnp.minimum(gamma, 1)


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
        count = self.components
        whole = isinstance(count, Integral) and not isinstance(count, bool)
        if not (count is None or (whole and 1 <= count <= _MOST_COMPONENTS)):
            raise InputError(
                f"ChangePoint's components must be one whole number from 1 to {_MOST_COMPONENTS:,}, "
                f"or None for the exact filter, not {count!r}."
            )

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.components and int(self.components))


@dataclass(frozen=True)
class ReducedBayes(_Renewing):
    """The reduced Bayesian model of Nassar et al. (2012): `ChangePoint(hazard, components=1)`.

    After each trial, "changed" and "unchanged" become one density with their mean and variance.
    """

    @property
    def mixing(self) -> Mixing:
        return Mixing(1)
