"""A mixture facing one trial. Every component takes a step of Bayes' rule, which is all that it can do."""

from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.conjugate.encounter import ConjugateEncounter
from surprise_ppl.engines.conjugate.mixtures import quadrature
from surprise_ppl.engines.conjugate.mixtures.mixture import Mixture, along, with_one_merged
from surprise_ppl.engines.conjugate.pairing import Belief
from surprise_ppl.engines.interface import BELIEF, POSTERIOR, SCALED_LIKELIHOOD, Blend
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import anywhere, held, total
from surprise_ppl.numerics.special import bounded_exp


def _evidence(weights: Array, log_evidences: Array) -> tuple[Array, Array]:
    """The log evidence of the whole, and the weights after the trial."""
    peak = jax.lax.stop_gradient(held(jnp.where(weights > 0, log_evidences, -jnp.inf)).max(axis=0))
    parts = held(weights * bounded_exp(log_evidences - peak))
    whole = total(parts)
    return peak + jnp.log(whole), held(parts * (1 / whole))


class MixtureEncounter:
    """The first component is the prior. `settled` weighs the others as they were before it was added."""

    def __init__(
        self,
        meet: Callable[[Belief, Trial], ConjugateEncounter],
        before: Mixture,
        settled: Array,
        trial: Trial,
        merges: bool,
    ) -> None:
        self._meet, self.before, self._settled, self._trial, self._merges = (
            meet,
            before,
            settled,
            trial,
            merges,
        )
        log_evidences, posteriors, improper = self._each(
            lambda one: (one.log_evidence(), one.adopt(POSTERIOR), one.improper)
        )
        self.improper = improper[0]
        self._log_evidences = held(jnp.where(trial.observed, log_evidences, 0))
        self._log_evidence, weights = _evidence(before.weights, self._log_evidences)
        self._posterior = Mixture(posteriors, weights)

    def _each[Result](self, compute: Callable[[ConjugateEncounter], Result]) -> Result:
        return self.before.each(lambda belief: compute(self._meet(belief, self._trial)))

    def log_evidence(self) -> Array:
        return self._log_evidence

    def log_prior_evidence(self) -> Array:
        return self._log_evidences[0]

    def log_settled_evidence(self) -> Array:
        return _evidence(self._settled, self._log_evidences[1:])[0]

    def log_predictive(self, blend: Blend, trial: Trial) -> Array:
        mixture = self.before if blend is BELIEF else self.adopt(blend)
        return _evidence(mixture.weights, mixture.each(lambda one: self._meet(one, trial).log_evidence()))[0]

    def divergence(self, first: Blend, second: Blend) -> Array:
        within = self._each(lambda one: one.divergence(first, second))
        if second is SCALED_LIKELIHOOD:
            read = Mixture(self._each(ConjugateEncounter.blocks_read), self.before.weights)
            return jnp.maximum(self.before.average(within) - quadrature.overlap_loss(read), 0)
        # The posterior is the belief times a ratio that all components share, so their overlap cancels.
        log_gains = self._log_evidences - self._log_evidence
        if first is POSTERIOR:
            return jnp.maximum(self._posterior.average(within + log_gains), 0)
        return jnp.maximum(self.before.average(within - log_gains), 0)

    def shift(self, blend: Blend) -> Array:
        if self._merges:
            return quadrature.divergence(self.adopt(blend), self.before)
        return self.divergence(POSTERIOR, BELIEF)

    def curvature(self, point: Blend) -> Array:
        raise NotImplementedError("a mixture has no path to the scaled likelihood")

    def prediction(self, blend: Blend) -> Array:
        mixture = self.before if blend is BELIEF else self._posterior
        return mixture.average(self._each(lambda one: one.prediction(blend)))

    def prediction_error(self) -> Array:
        return self.before.average(self._each(ConjugateEncounter.prediction_error))

    def prediction_change(self, blend: Blend) -> Array:
        errors, changes = self._each(lambda one: (one.prediction_error(), one.prediction_change(POSTERIOR)))
        gains = along(self._posterior.weights - self.before.weights, errors)
        finite = jnp.where(jnp.isinf(errors), 0, errors)
        return self._posterior.average(changes) - total(gains * (finite - self.before.average(finite)))

    @cached_property
    def _after(self) -> Mixture:
        """Without merging, there is room for every trial, so the oldest component has no weight."""
        return with_one_merged(self._posterior) if self._merges else self._posterior.part(slice(None, -1))

    def adopt(self, blend: Blend) -> Mixture:
        return self._after

    def effective_sample_size(self, blend: Blend) -> Array:
        return jnp.asarray(jnp.inf)

    def findings(self, blend: Blend) -> list[Finding]:
        faults: list[Fault] = []

        def flags(one: ConjugateEncounter) -> list[Array]:
            found = one.findings(POSTERIOR)
            faults.extend(fault for fault, _ in found)
            return [flag for _, flag in found]

        each = self._each(flags)
        return [(fault, anywhere(flag)) for fault, flag in zip(faults, each, strict=True)]
