"""What every engine offers. Rules and measures are written against this alone.

All arrays have lanes on their last axis (see `numerics.lanes`).
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from surprise_ppl.engines.model.trial import Finding, Trial

type Reference = Literal["flat", "prior"]
type Statistic = Literal["mean", "sd", "mode"]
type Belief = Any  # a pytree of arrays that only its engine can read


class Blend(NamedTuple):
    """The density ∝ beliefᵃ · priorᵇ · likelihoodᶜ · referenceᵈ, where a + b + d = 1."""

    belief: Array | float = 0
    prior: Array | float = 0
    likelihood: Array | float = 0
    reference: Array | float = 0


BELIEF = Blend(belief=1)
POSTERIOR = Blend(belief=1, likelihood=1)
SCALED_LIKELIHOOD = Blend(likelihood=1, reference=1)


def on_path(gamma: Array, rest: Array) -> Blend:
    """q_γ ∝ belief^(1−γ) · (scaled likelihood)^γ. `rest` is 1−γ, which subtraction would lose near γ = 1."""
    return Blend(belief=rest, likelihood=gamma, reference=gamma)


class Encounter(Protocol):
    """A belief facing one trial. It concerns only the blocks of the latent that the trial reads."""

    @property
    def improper(self) -> Array:
        """Where the scaled likelihood does not exist. What is computed from it there is finite and void."""

    def log_evidence(self) -> Array:
        """log P(x; belief)."""

    def log_prior_evidence(self) -> Array:
        """log P(x; prior)."""

    def divergence(self, first: Blend, second: Blend) -> Array:
        """KL(first ‖ second). With ψ(γ) the log normaliser of q_γ, KL(q_γ ‖ belief) is γψ′(γ) − ψ(γ)."""

    def curvature(self, point: Blend) -> Array:
        """ψ″(γ) at a point of the path."""

    def prediction(self, blend: Blend) -> Array:
        """The mean of this trial's observation under the blend."""

    def outcome(self) -> Array:
        """The observation, in the prediction's shape."""

    def adopt(self, blend: Blend) -> Belief:
        """The blend as the next belief."""

    def findings(self) -> list[Finding]:
        """Faults that only this engine can see."""


class Beliefs(Protocol):
    """An engine at work on one model with its prior fixed."""

    @property
    def prior(self) -> Belief: ...

    def forget(self, belief: Belief, retention: Array) -> Belief:
        """belief^retention · prior^(1−retention), in every block."""

    def meet(self, belief: Belief, trial: Trial) -> Encounter: ...

    def summary(self, belief: Belief, site: str, statistic: Statistic) -> Array: ...

    def entropy(self, belief: Belief) -> Array: ...


class Engine(Protocol):
    """A way to hold one model's beliefs. It is hashable, and holds no arrays."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def flat_is_improper(self) -> bool:
        """Whether no trial at all has a scaled likelihood under the flat reference."""

    @property
    def class_axes(self) -> Mapping[str, bool]:
        """For each site, whether the last axis of its summary or prediction is the outcome's class."""

    def start(self, settings: Trial, reference: Reference) -> Beliefs:
        """`settings` holds the arguments that reach the prior."""

    def same(self, first: Belief, second: Belief) -> Array:
        """Where two beliefs are equal to within rounding."""
