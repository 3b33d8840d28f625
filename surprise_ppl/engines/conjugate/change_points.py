"""The conjugate engine under a hazard. Its belief is a mixture over the time of the last change."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.conjugate.exact import ConjugateConditioning, ConjugateEngine, ConjugateFilter
from surprise_ppl.engines.conjugate.mixture import (
    MOST_LINES,
    Mixture,
    along,
    at_the_peak,
    mixture_divergence,
    overlap_loss,
    with_one_merged,
)
from surprise_ppl.engines.interface import (
    BELIEF,
    LEAK,
    LEARN,
    LOCAL,
    POSTERIOR,
    SCALED_LIKELIHOOD,
    Blend,
    Cost,
    Forgetting,
    Learn,
    Needs,
    Reference,
    Statistic,
    uses_scaled_likelihood,
)
from surprise_ppl.errors import InputError
from surprise_ppl.model.functions import Query
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import anywhere, held, total
from surprise_ppl.numerics.special import bounded_exp

MOST_COMPONENTS = 2**17
_DIVERGENCES = {
    ("posterior", "belief"),
    ("belief", "posterior"),
    ("belief", "scaled_likelihood"),
    ("next", "belief"),
}


@dataclass(frozen=True)
class MixtureEngine(ConjugateEngine):
    components: int | None = None

    @property
    def description(self) -> str:
        size = "every change time" if self.components is None else f"at most {self.components} component(s)"
        return f"{super().description}; a mixture of {size}"

    def cost(self, needs: Needs) -> Cost:
        single, slow = super().cost(needs), any(map(_takes_quadrature, needs.queries))
        held = single.held * (self.components or needs.capacity)
        return single._replace(held=held, slow=slow, remembers=self.components is None, forgets=False)

    def is_worthwhile(self, query: Query, reference: Reference) -> bool:
        return not _takes_quadrature(query)

    def refusal(self, query: Query) -> str | None:
        pairing, lines = self.pairing, self.pairing.lines or math.inf
        if refused := super().refusal(query):
            return refused
        if query.name == LOCAL and query.about[2] == "mode":
            return "in a mixture, a local has no simple mode. Use its mean"
        # A single component that is left after a trial has closed forms.
        closed = self.components == 1 and query.about[:1] == ("after",)
        if query.name == LEAK or (
            query.name == LEARN and Blend(*query.about)._replace(likelihood=0) != BELIEF
        ):
            return "a hazard makes the belief a mixture, whose powers have no closed form"
        if query.name == "bounded_step" or (query.name == "divergence" and query.about not in _DIVERGENCES):
            return 'that divergence has no closed form for a mixture. Use engine="grid" or "particles"'
        if query.name == "summary" and query.about[2] == "mode" and len(pairing.program.latents) > 1:
            return None if closed else "in a mixture, one site among several has no simple mode. Use its mean"
        if closed or not _takes_quadrature(query) or (query.about[0] == "next" and self.components is None):
            return None
        in_view = 1 if uses_scaled_likelihood(query) and pairing.reads_one_block else pairing.blocks
        if lines * in_view > MOST_LINES:
            return (
                "for a mixture that takes quadrature, which is offered for one or two independent means, "
                'rates or probabilities. engine="grid" or "particles" gives it, for the exact filter'
            )
        return None

    def start(self, settings: Trial, needs: Needs, seed: Array) -> Any:
        if (count := self.components or needs.capacity) > MOST_COMPONENTS:
            raise InputError(
                f"The exact filter keeps a component for every trial, so it takes up to "
                f"{MOST_COMPONENTS - 1:,} trials. Give ChangePoint a number of components, such as 40."
            )
        single = super().start(settings, needs, seed)
        return MixtureFilter(single, count, self.components is not None, needs.gradients)


def _takes_quadrature(query: Query) -> bool:
    return query.name == "entropy" or (query.name == "divergence" and "posterior" not in query.about)


class _Renewed(NamedTuple):
    """A mixture just before a trial."""

    mixture: Mixture
    settled: Array


@dataclass(frozen=True)
class MixtureFilter:
    single: ConjugateFilter
    count: int
    merges: bool
    gradients: bool

    @property
    def prior(self) -> Mixture:
        components = jax.tree.map(lambda leaf: jnp.stack([leaf]).repeat(self.count, 0), self.single.prior)
        sequences = jax.tree.leaves(components)[0].shape[-1]
        return Mixture(components, jnp.zeros((self.count, sequences)).at[0].set(1))

    def predict(self, belief: Mixture, forgetting: Forgetting, trial: Trial) -> _Renewed:
        if self.single.pairing.program.states:
            belief = belief._replace(components=belief.each(lambda one: self.single.stepped(one, trial)))
        hazard = jnp.broadcast_to(forgetting.hazard, belief.weights.shape[1:])
        fresh, kept = (
            Mixture(self.single.prior, hazard),
            belief._replace(weights=(1 - hazard) * belief.weights),
        )
        mixture = jax.tree.map(lambda new, old: jnp.concatenate([new[None], old]), fresh, kept)
        return _Renewed(mixture, belief.weights)

    def condition_on(self, belief: _Renewed, trial: Trial, learn: Learn) -> MixtureConditioning:
        return MixtureConditioning(self.single, *belief, trial, self.merges)

    def summary(self, belief: Mixture, site: str, statistic: Statistic) -> Array:
        if len(belief.weights) == 1:
            return self.single.summary(belief.part(0).components, site, statistic)
        if statistic == "mode":
            return self.single.summary(at_the_peak(self.single.pairing, belief, self.gradients), site, "mode")
        return _pooled(
            belief, statistic, lambda own: belief.each(lambda one: self.single.summary(one, site, own))
        )

    def entropy(self, belief: Mixture) -> Array:
        return belief.average(belief.each(self.single.entropy)) + overlap_loss(belief)


def _pooled(mixture: Mixture, statistic: Statistic, of_components: Callable[[Statistic], Array]) -> Array:
    """The mixture's mean or sd."""
    means = of_components("mean")
    mean = mixture.average(means)
    if statistic == "mean":
        return mean
    sds = of_components("sd")
    return jnp.sqrt(mixture.average(sds**2 + jnp.where(jnp.isinf(sds), 0, means - mean) ** 2))


def _evidence(weights: Array, log_evidences: Array) -> tuple[Array, Array]:
    """The log evidence of the whole, and the weights after the trial."""
    peak = jax.lax.stop_gradient(held(jnp.where(weights > 0, log_evidences, -jnp.inf)).max(axis=0))
    parts = held(weights * bounded_exp(log_evidences - peak))
    whole = total(parts)
    return peak + jnp.log(whole), held(parts * (1 / whole))


class _Product(NamedTuple):
    """A mixture times a power of the likelihood, with its components' log normalisers and its own."""

    mixture: Mixture
    of_components: Array
    whole: Array


class MixtureConditioning:
    """A mixture with one trial's likelihood. Each component is multiplied by it, or by a power of it.

    The first component is the prior. `settled` weighs the others as they were before it was added.
    """

    def __init__(
        self, single: ConjugateFilter, before: Mixture, settled: Array, trial: Trial, merges: bool
    ) -> None:
        self._single, self.before, self._settled, self.trial, self._merges = (
            single,
            before,
            settled,
            trial,
            merges,
        )
        self._next: Mixture | None = None
        self.improper = self._each(lambda one: one.improper)[0]
        self._posterior = self._times_likelihood(POSTERIOR, ConjugateConditioning.log_evidence)

    def _each[Result](self, compute: Callable[[ConjugateConditioning], Result]) -> Result:
        return self.before.each(lambda belief: compute(self._single.condition_on(belief, self.trial)))

    def _times_likelihood(
        self, blend: Blend, log_normaliser: Callable[[ConjugateConditioning], Array]
    ) -> _Product:
        logs, components = self._each(lambda one: (log_normaliser(one), one.next_belief(blend)))
        logs = held(jnp.where(self.trial.observed, logs, 0))
        whole, weights = _evidence(self.before.weights, logs)
        return _Product(Mixture(components, weights), logs, whole)

    def _product(self, blend: Blend) -> _Product:
        if blend is POSTERIOR:
            return self._posterior
        return self._times_likelihood(blend, lambda one: one.log_normaliser(blend))

    def log_evidence(self, under: str = "belief") -> Array:
        _, of_components, whole = self._posterior
        if under == "last":
            return _evidence(self._settled, of_components[1:])[0]
        return of_components[0] if under == "prior" else whole

    def log_predictive(self, blend: Blend, trial: Trial) -> Array:
        mixture = self.before if blend is BELIEF else self.next_belief(blend)
        logs = mixture.each(lambda one: self._single.condition_on(one, trial).log_evidence())
        return _evidence(mixture.weights, logs)[0]

    def divergence(self, first: Blend, second: Blend) -> Array:
        within = self._each(lambda one: one.divergence(first, second))
        if second is SCALED_LIKELIHOOD:
            read = Mixture(self._each(ConjugateConditioning.blocks_read), self.before.weights)
            return jnp.maximum(self.before.average(within) - overlap_loss(read), 0)
        # The product is the belief times a ratio that all components share, so their overlap cancels.
        mixture, of_components, whole = self._product(second if first is BELIEF else first)
        if first is BELIEF:
            return jnp.maximum(self.before.average(within - (of_components - whole)), 0)
        return jnp.maximum(mixture.average(within + (of_components - whole)), 0)

    def shift(self, blend: Blend) -> Array:
        return (
            mixture_divergence(self.next_belief(blend), self.before)
            if self._merges
            else self.divergence(blend, BELIEF)
        )

    def curvature(self, point: Blend) -> Array:
        raise NotImplementedError("The engine refuses a bounded step, since its path holds no mixtures.")

    def prediction(self, blend: Blend) -> Array:
        mixture = self.before if blend is BELIEF else self._product(blend).mixture
        return mixture.average(self._each(lambda one: one.prediction(blend)))

    def prediction_error(self) -> Array:
        return self.before.average(self._each(ConjugateConditioning.prediction_error))

    def prediction_change(self, blend: Blend) -> Array:
        errors, changes = self._each(lambda one: (one.prediction_error(), one.prediction_change(blend)))
        moved = self._product(blend).mixture
        gains = along(moved.weights - self.before.weights, errors)
        finite = jnp.where(jnp.isinf(errors), 0, errors)
        return moved.average(changes) - total(gains * (finite - self.before.average(finite)))

    def next_belief(self, blend: Blend) -> Mixture:
        """Without merging, there is room for every trial, so the oldest component has no weight."""
        if self._next is None:  # A rule has one blend on each trial.
            moved = self._product(blend).mixture
            self._next = with_one_merged(moved) if self._merges else moved.part(slice(None, -1))
        return self._next

    def local_summary(self, site: str, statistic: Statistic) -> Array:
        def of_components(own: Statistic) -> Array:
            return self._each(lambda one: one.local_summary(site, own))  # type: ignore[attr-defined]

        return _pooled(self._posterior.mixture, statistic, of_components)

    def findings(self, blend: Blend) -> list[Finding]:
        faults: list[Fault] = []

        def flags(one: ConjugateConditioning) -> list[Array]:
            found = one.findings(blend)
            faults.extend(fault for fault, _ in found)
            return [flag for _, flag in found]

        each = self._each(flags)
        return [(fault, anywhere(flag)) for fault, flag in zip(faults, each, strict=True)]
