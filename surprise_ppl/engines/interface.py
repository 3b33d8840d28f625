"""What every engine offers. Rules and measures reach an engine only through this.

An `Engine` knows a model, a `Filter` also knows its prior, and a `Conditioning` also knows one trial.
Every array has the batch axis last, with an entry for each sequence.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from surprise_ppl.model.functions import Query
from surprise_ppl.model.program import Program
from surprise_ppl.model.trial import Finding, Trial

type Reference = Literal["flat", "prior"]
type Statistic = Literal["mean", "sd", "mode", "probabilities"]
type Belief = Any  # A pytree of arrays that only its engine can read.


class Blend(NamedTuple):
    """The powers of a density ∝ beliefᵃ · priorᵇ · likelihoodᶜ · referenceᵈ.

    None is negative, and a + b + d = 1. Bayes' rule is `Blend(belief=1, likelihood=1)`.
    """

    belief: Array | float = 0
    prior: Array | float = 0
    likelihood: Array | float = 0
    reference: Array | float = 0

    @property
    def surplus(self) -> Array | float:
        # This is the power of the likelihood that is not part of a scaled likelihood.
        return 0 if self.likelihood is self.reference else self.likelihood - self.reference


class Forgetting(NamedTuple):
    """What happens to the belief π before each trial, with π₀ the prior.

    First π ← π^retention · π₀^(1−retention), and then π ← (1−hazard)·π + hazard·π₀. The conjugate engine
    keeps at most `components` of that mixture, or all of them if it is None.
    """

    retention: Array | float = 1
    hazard: Array | float = 0
    components: int | None = 5


BELIEF = Blend(belief=1)
PRIOR = Blend(prior=1)
POSTERIOR = Blend(belief=1, likelihood=1)
SCALED_LIKELIHOOD = Blend(likelihood=1, reference=1)
DENSITIES = {"belief": BELIEF, "prior": PRIOR, "posterior": POSTERIOR, "scaled_likelihood": SCALED_LIKELIHOOD}


def is_constant(value: Any, number: float) -> bool:
    """Whether a power is this number in the rule's code, so that an engine can count on it."""
    return isinstance(value, int | float) and value == number


def on_path(gamma: Array, rest: Array) -> Blend:
    """q_γ ∝ belief^(1−γ) · (scaled likelihood)^γ. `rest` is 1−γ, which subtraction would lose near γ = 1."""
    return Blend(belief=rest, likelihood=gamma, reference=gamma)


# Besides what rules and measures ask, three queries say how a rule moves the belief. LEARN is about a Blend,
# with None for each power that varies, and MIX is about the number of components.
LEARN, LEAK, MIX = "learn", "leak", "mix"
LOCAL = "local"  # The query for a summary of a local. Like "summary", it ends in the site and the statistic.


def uses_scaled_likelihood(query: Query) -> bool:
    if query.name == LEARN:
        return not is_constant(Blend(*query.about).reference, 0)
    return query.name == "bounded_step" or (query.name == "divergence" and "scaled_likelihood" in query.about)


def block_refusal(site: str | None, query: Query) -> str | None:
    """Why an engine that holds this site's blocks as one can't answer, if the answer concerns one block."""
    tempers = query.name == LEARN and not is_constant(Blend(*query.about).belief, 1)
    if site and (
        tempers or uses_scaled_likelihood(query) or (query.name == "divergence" and "prior" in query.about)
    ):
        return (
            f"each trial reads one block of site {site!r}, and only the conjugate engine can treat blocks "
            "apart, where they are the only latent. Use Bayes, Leaky or ChangePoint, or give each block a "
            "sequence of its own"
        )
    return None


def step_local_refusal(program: Program, query: Query, of_rule: frozenset[Query]) -> str | None:
    """A leak or a hazard comes after the step, and leaves what the step read without a posterior."""
    forgets = any(one.name in (LEAK, MIX) for one in of_rule)
    if query.name == LOCAL and forgets and query.about[1] in (site.name for site in program.step_sites):
        return f"site {query.about[1]!r} feeds a step, so it has no posterior once the rule has forgotten"
    return None


class Needs(NamedTuple):
    """All that a run will ask of its engine, as found by tracing the rule and the measures."""

    queries: frozenset[Query]
    reference: Reference
    must_scale: bool  # A trial without a scaled likelihood is a fault.
    gradients: bool
    data: tuple[str, ...]  # The model's arguments that change from trial to trial.
    capacity: int  # It exceeds the number of trials, for an engine that remembers them.

    def asks(self, *names: str) -> bool:
        return any(query.name in names for query in self.queries)

    @property
    def scaled_likelihood(self) -> bool:
        return any(map(uses_scaled_likelihood, self.queries))

    @property
    def bound(self) -> bool:
        """Whether KL(scaled likelihood ‖ belief) is needed."""
        return (
            self.asks("bounded_step") or Query("divergence", ("scaled_likelihood", "belief")) in self.queries
        )

    @property
    def prior(self) -> bool:
        """Whether integrals over the prior are needed."""
        names = ("log_evidence", "divergence")
        return self.mixes or any(query.name in names and "prior" in query.about for query in self.queries)

    @property
    def mixes(self) -> bool:
        return self.asks(MIX)


class Cost(NamedTuple):
    """What a driver needs to know to divide the work."""

    batched: bool = True  # Otherwise it is given one sequence at a time, and states have no batch axis.
    slow: bool = False  # Each trial takes a quadrature.
    remembers: bool = False  # A state needs room for every trial.
    held: int = 1  # About how many numbers are in one sequence's state.
    read: int = 1  # About how many of them a trial reads or reports.
    blocks: int = 1  # The state has this many parts, of which a trial may refresh only one.
    forgets: bool = False  # The recent past may be all that sets the state.
    hoists: bool = False  # Much of a trial's work may be the same on every trial, and is then done once.
    recomputes: bool = False  # A trial's work is too large to keep for a gradient, and is done again.


class Conditioning(Protocol):
    """The belief before a trial, with that trial's likelihood. Rules and measures query it.

    It concerns only the blocks of the latent that the trial reads.
    """

    trial: Trial
    before: Belief
    improper: Array  # Where the scaled likelihood does not exist, what needs it is a finite placeholder.

    def log_evidence(self, under: str = "belief") -> Array:
        """log P(x) under the "belief", the "prior", or the "last" belief, before this trial's hazard."""

    def log_predictive(self, blend: Blend, trial: Trial) -> Array:
        """log P(x) of another trial, under the belief or under the next belief that the blend gives."""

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

    def next_belief(self, blend: Blend) -> Belief:
        """The blend as a belief. On a missing trial it is the belief before."""

    def shift(self, blend: Blend) -> Array:
        """KL(next belief ‖ belief)."""

    def findings(self, blend: Blend) -> list[Finding]:
        """Faults that only this engine can see."""


class LocalConditioning(Conditioning, Protocol):
    """What an engine adds if it takes models with locals."""

    def local_summary(self, site: str, statistic: Statistic) -> Array:
        """Of the local's posterior by Bayes' rule, whatever the rule then does."""


type Learn = Callable[[Filter, Conditioning], Blend]  # A rule on one trial, as a pytree.


class Filter(Protocol):
    """An engine at work on one model, with its prior fixed."""

    @property
    def prior(self) -> Belief: ...

    def predict(self, belief: Belief, forgetting: Forgetting, trial: Trial) -> Belief:
        """The belief just before a trial: the states step, and then every block forgets."""

    def condition_on(self, belief: Belief, trial: Trial, learn: Learn) -> Conditioning:
        """The engine may try the rule out, to find where the next belief will lie."""

    def summary(self, belief: Belief, site: str, statistic: Statistic) -> Array: ...

    def entropy(self, belief: Belief) -> Array: ...


class Engine:
    """A way to hold one model's beliefs. A subclass is hashable, and holds no arrays."""

    name: str
    islands = 0  # How many independent estimates it makes of each value, on the last axis, if it samples.

    @property
    def description(self) -> str:
        raise NotImplementedError

    @property
    def class_axes(self) -> Mapping[str, bool]:
        """For each site, whether the last axis of its summary or prediction is the outcome's class."""
        raise NotImplementedError

    def start(self, settings: Trial, needs: Needs, seed: Array) -> Filter:
        """`settings` holds the arguments that reach the prior."""
        raise NotImplementedError

    def cost(self, needs: Needs) -> Cost:
        raise NotImplementedError

    def refusal(self, query: Query) -> str | None:
        """Why it can't answer this query for this model, if it can't."""
        return None

    def is_worthwhile(self, query: Query, reference: Reference) -> bool:
        """Whether a default output may ask this. It should be quick, and defined on some trials."""
        return True

    def stronger(self) -> Engine | None:
        """What to try if a fault says that more resources might help."""
        return None

    def final(self) -> Engine:
        """The engine for a driver that can't start again with a stronger one."""
        return self
