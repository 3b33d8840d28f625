"""The conjugate engine under a rule whose beliefs are mixtures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.conjugate.engine import ConjugateBeliefs, ConjugateEngine
from surprise_ppl.engines.conjugate.mixtures import quadrature
from surprise_ppl.engines.conjugate.mixtures.encounter import MixtureEncounter
from surprise_ppl.engines.conjugate.mixtures.mixture import Mixture
from surprise_ppl.engines.conjugate.mixtures.modes import at_the_peak
from surprise_ppl.engines.interface import Demands, Learner, Statistic
from surprise_ppl.errors import InputError
from surprise_ppl.model.trial import Trial

MOST_COMPONENTS = 2**17


@dataclass(frozen=True)
class MixtureEngine(ConjugateEngine):
    components: int | None = None
    costly = frozenset({"confidence_corrected", "entropy", "entropy_before", "belief_shift"})

    @property
    def remembers(self) -> bool:  # type: ignore[override]
        return self.components is None

    @property
    def description(self) -> str:
        size = "every change time" if self.components is None else f"at most {self.components} component(s)"
        return f"{super().description}; a mixture of {size}"

    def numbers_held(self, demands: Demands) -> int:
        return super().numbers_held(demands) * (self.components or demands.capacity)

    @property
    def refusals(self) -> Mapping[str, str]:
        pairing, single = self.pairing, self.components == 1
        lines, latents = pairing.lines or math.inf, pairing.program.latents
        found: dict[str, str] = {}
        if lines * pairing.blocks > quadrature.MOST_LINES:
            names = ["entropy_before", *["entropy"] * (not single), *["belief_shift"] * (not self.remembers)]
            if not pairing.reads_one_block or lines > quadrature.MOST_LINES:
                names.append("confidence_corrected")
            found |= dict.fromkeys(
                names,
                "for a mixture that takes quadrature, which is offered for one or two independent means, "
                'rates or probabilities. engine="grid" or "particles" gives it, for the exact filter',
            )
        if len(latents) > 1:
            names = [
                f"{s.name}_mode{suffix}" for s in latents for suffix in ("_before", *[""] * (not single))
            ]
            found |= dict.fromkeys(
                names, "in a mixture, one site among several has no simple mode. Use its mean"
            )
        return found

    def start(self, settings: Trial, demands: Demands, seed: Array) -> Any:
        if (count := self.components or demands.capacity) > MOST_COMPONENTS:
            raise InputError(
                f"The exact filter keeps a component for every trial, so it takes up to "
                f"{MOST_COMPONENTS - 1:,} trials. Give ChangePoint a number of components, such as 40."
            )
        return MixtureBeliefs(
            super().start(settings, demands, seed), count, not self.remembers, demands.gradients
        )


class _Renewed(NamedTuple):
    """A mixture just before a trial."""

    mixture: Mixture
    settled: Array


@dataclass(frozen=True)
class MixtureBeliefs:
    single: ConjugateBeliefs
    count: int
    merges: bool
    gradients: bool

    @property
    def prior(self) -> Mixture:
        components = jax.tree.map(lambda leaf: jnp.stack([leaf]).repeat(self.count, 0), self.single.prior)
        lanes = jax.tree.leaves(components)[0].shape[-1]
        return Mixture(components, jnp.zeros((self.count, lanes)).at[0].set(1))

    def mix(self, belief: Mixture, hazard: Array) -> _Renewed:
        fresh, kept = (
            Mixture(self.single.prior, hazard),
            belief._replace(weights=(1 - hazard) * belief.weights),
        )
        mixture = jax.tree.map(lambda new, old: jnp.concatenate([new[None], old]), fresh, kept)
        return _Renewed(mixture, belief.weights)

    def meet(self, belief: _Renewed, trial: Trial, rule: Learner) -> MixtureEncounter:
        return MixtureEncounter(lambda one, at: self.single.meet(one, at, rule), *belief, trial, self.merges)

    def summary(self, belief: Mixture, site: str, statistic: Statistic) -> Array:
        if len(belief.weights) == 1:
            return self.single.summary(belief.part(0).components, site, statistic)
        if statistic == "mode":
            return self.single.summary(at_the_peak(self.single.pairing, belief, self.gradients), site, "mode")
        means = belief.each(lambda one: self.single.summary(one, site, "mean"))
        mean = belief.average(means)
        if statistic == "mean":
            return mean
        sds = belief.each(lambda one: self.single.summary(one, site, "sd"))
        return jnp.sqrt(belief.average(sds**2 + jnp.where(jnp.isinf(sds), 0, means - mean) ** 2))

    def entropy(self, belief: Mixture) -> Array:
        return belief.average(belief.each(self.single.entropy)) + quadrature.overlap_loss(belief)
