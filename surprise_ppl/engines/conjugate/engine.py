"""The conjugate engine's beliefs between trials."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from jax import Array

from surprise_ppl.engines.conjugate.encounter import ConjugateEncounter, about, centred
from surprise_ppl.engines.conjugate.pairing import Belief, Pairing
from surprise_ppl.engines.conjugate.pairings import recognise
from surprise_ppl.engines.interface import POSTERIOR, Demands, Learner, Reference, Statistic
from surprise_ppl.model.program import Program
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.arrays import difference, linear_combination, total

# Two beliefs this close differ by about 10⁻¹² of their width.
_NEGLIGIBLE_DIVERGENCE = 1e-24


@dataclass(frozen=True)
class ConjugateEngine:
    pairing: Pairing
    name = "conjugate"
    vectorised = True
    remembers = False
    islands = 0
    costly = frozenset[str]()

    @classmethod
    def of(cls, program: Program) -> ConjugateEngine:
        return cls(recognise(program))

    @property
    def description(self) -> str:
        program = self.pairing.program
        latents, observed = (
            "-".join(s.label for s in sites) for sites in (program.latents, program.observed)
        )
        blocks = f", in {self.pairing.blocks} independent blocks" if self.pairing.blocks > 1 else ""
        return f"{latents} prior with {observed} observations{blocks}"

    @property
    def flat_is_improper(self) -> bool:
        return self.pairing.flat_is_improper

    @property
    def class_axes(self) -> Mapping[str, bool]:
        return self.pairing.class_axes

    @property
    def blocks(self) -> int:
        return self.pairing.blocks

    @property
    def refusals(self) -> Mapping[str, str]:
        return {}

    def numbers_held(self, demands: Demands) -> int:
        return 2 * sum(math.prod(site.shape) for site in self.pairing.program.latents)

    def stronger(self) -> None:
        return None

    def start(self, settings: Trial, demands: Demands, seed: Array) -> ConjugateBeliefs:
        prior = self.pairing.prior(settings)
        if self.pairing.program.conditions:
            prior = ConjugateEncounter(self.pairing, prior, "prior", prior, settings, True).adopt(POSTERIOR)
        return ConjugateBeliefs(self.pairing, prior, demands.reference)

    def same(self, first: Belief, second: Belief) -> Array:
        density = about(first, second.origin)
        divergence = total(density.divergence(second.density, difference(second.density, density)))
        return divergence < _NEGLIGIBLE_DIVERGENCE


@dataclass(frozen=True)
class ConjugateBeliefs:
    pairing: Pairing
    prior: Belief
    reference: Reference

    def forget(self, belief: Belief, retention: Array) -> Belief:
        prior = about(self.prior, belief.origin)
        return centred(linear_combination((retention, belief.density), (1 - retention, prior)), belief.origin)

    def mix(self, belief: Belief, hazard: Array) -> Belief:
        raise NotImplementedError("a rule that mixes says so, and runs on the engine of mixtures")

    def meet(self, belief: Belief, trial: Trial, rule: Learner) -> ConjugateEncounter:
        return ConjugateEncounter(self.pairing, self.prior, self.reference, belief, trial)

    def summary(self, belief: Belief, site: str, statistic: Statistic) -> Array:
        (latent,) = (latent for latent in self.pairing.program.latents if latent.name == site)
        values = self.pairing.summary(belief, latent, statistic)
        return values.reshape(*latent.shape, values.shape[-1])

    def entropy(self, belief: Belief) -> Array:
        return total(self.pairing.entropy(belief.density))
