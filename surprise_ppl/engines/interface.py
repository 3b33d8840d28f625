"""What every engine offers. Rules and measures are written against this alone.

The last axis of every array is the batch axis (see `numerics.arrays`).
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from surprise_ppl.model.trial import Finding, Trial

type Reference = Literal["flat", "prior"]
type Statistic = Literal["mean", "sd", "mode", "probabilities"]
type Belief = Any  # a pytree of arrays that only its engine can read


class Blend(NamedTuple):
    """The density ∝ beliefᵃ · priorᵇ · likelihoodᶜ · referenceᵈ, where a + b + d = 1."""

    belief: Array | float = 0
    prior: Array | float = 0
    likelihood: Array | float = 0
    reference: Array | float = 0

    @property
    def surplus(self) -> Array | float:
        """The power of the likelihood that is not part of a scaled likelihood."""
        return 0 if self.likelihood is self.reference else self.likelihood - self.reference


BY_BLOCK = "<by block>"  # among an engine's refusals: changing only the blocks that a trial reads

BELIEF = Blend(belief=1)
PRIOR = Blend(prior=1)
POSTERIOR = Blend(belief=1, likelihood=1)
SCALED_LIKELIHOOD = Blend(likelihood=1, reference=1)


def on_path(gamma: Array, rest: Array) -> Blend:
    """q_γ ∝ belief^(1−γ) · (scaled likelihood)^γ. `rest` is 1−γ, which subtraction would lose near γ = 1."""
    return Blend(belief=rest, likelihood=gamma, reference=gamma)


class Mixing(NamedTuple):
    components: int | None  # the most to keep, for an engine that holds them apart; None keeps all


class Demands(NamedTuple):
    """What a run will ask of its engine. One that places nodes must know where they are needed."""

    reference: Reference
    scaled_likelihood: bool
    must_scale: bool  # a trial without a scaled likelihood is a fault
    bound: bool  # KL(scaled likelihood ‖ belief)
    prior_evidence: bool
    moments: bool
    prediction: bool
    predictive: bool  # the densities of outcomes other than the observed one
    mixes: bool
    gradients: bool
    data: tuple[str, ...]  # the arguments that change from trial to trial
    capacity: int  # more than the number of trials, for an engine that remembers them


class Encounter(Protocol):
    """A belief facing one trial. It concerns only the blocks of the latent that the trial reads."""

    @property
    def improper(self) -> Array:
        """Where the scaled likelihood does not exist. What is computed from it there is finite and void."""

    @property
    def before(self) -> Belief:
        """The belief that faces the trial."""

    def effective_sample_size(self, blend: Blend) -> Array:
        """Of the worst served of the densities that this trial uses. Only engines that sample are asked."""

    def log_evidence(self) -> Array:
        """log P(x; belief)."""

    def log_prior_evidence(self) -> Array:
        """log P(x; prior)."""

    def log_settled_evidence(self) -> Array:
        """log P(x) under the belief as it was before this trial's `mix`."""

    def log_predictive(self, blend: Blend, trial: Trial) -> Array:
        """log P(x) of another trial, under the belief or under the blend once it is adopted."""

    def shift(self, blend: Blend) -> Array:
        """KL(the blend once it is adopted ‖ belief)."""

    def divergence(self, first: Blend, second: Blend) -> Array:
        """KL(first ‖ second). With ψ(γ) the log normaliser of q_γ, KL(q_γ ‖ belief) is γψ′(γ) − ψ(γ)."""

    def curvature(self, point: Blend) -> Array:
        """ψ″(γ) at a point of the path."""

    def prediction(self, blend: Blend) -> Array:
        """The mean of this trial's observation under the blend."""

    def prediction_error(self) -> Array:
        """The observation less the belief's prediction, the short way round if they are angles."""

    def prediction_change(self, blend: Blend) -> Array:
        """The blend's prediction less the belief's, which subtracting them would lose at large counts."""

    def adopt(self, blend: Blend) -> Belief:
        """The blend as the next belief."""

    def findings(self, blend: Blend) -> list[Finding]:
        """Faults that only this engine can see."""


class Learner(Protocol):
    """A rule, as a pytree."""

    def learn(self, encounter: Encounter) -> tuple[Blend, Array | None]: ...


class Beliefs(Protocol):
    """An engine at work on one model with its prior fixed."""

    @property
    def prior(self) -> Belief: ...

    def forget(self, belief: Belief, retention: Array) -> Belief:
        """belief^retention · prior^(1−retention), in every block."""

    def mix(self, belief: Belief, hazard: Array) -> Belief:
        """(1 − hazard)·belief + hazard·prior, with all blocks reset together."""

    def meet(self, belief: Belief, trial: Trial, rule: Learner) -> Encounter:
        """The engine may try the rule out, to learn where the next belief will lie."""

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

    @property
    def vectorised(self) -> bool:
        """Whether lanes advance together. If not, it is given one lane, and its beliefs have no lane axis."""

    @property
    def remembers(self) -> bool:
        """Whether its beliefs need room for every trial."""

    @property
    def costly(self) -> frozenset[str]:
        """The outputs that take far longer than a trial, which it gives only on request."""

    @property
    def blocks(self) -> int:
        """How many parts of the latent it can update apart."""

    @property
    def islands(self) -> int:
        """How many independent estimates it makes of each value, on the last axis; 0 if it is exact."""

    @property
    def refusals(self) -> Mapping[str, str]:
        """The outputs that it can't give for this model, with the reasons."""

    def numbers_held(self, demands: Demands) -> int:
        """About how large one lane's belief is. Only vectorised engines are asked."""

    def stronger(self) -> Engine | None:
        """What to try if a fault says that more resources might help."""

    def start(self, settings: Trial, demands: Demands, seed: Array) -> Beliefs:
        """`settings` holds the arguments that reach the prior."""

    def same(self, first: Belief, second: Belief) -> Array:
        """Where two beliefs are equal to within rounding. Only vectorised engines are asked."""
