"""The conjugate engine, whose belief is one density in closed form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.engines.conjugate import dirichlet, gamma, gaussian
from surprise_ppl.engines.conjugate.family import (
    Belief,
    Likelihood,
    NotConjugateError,
    Pairing,
    by_element,
    in_site_shape,
)
from surprise_ppl.engines.interface import (
    BELIEF,
    POSTERIOR,
    Blend,
    Cost,
    Engine,
    Forgetting,
    Learn,
    Needs,
    Reference,
    Statistic,
    is_constant,
    uses_scaled_likelihood,
)
from surprise_ppl.model.functions import Query
from surprise_ppl.model.program import Program
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import (
    anywhere,
    difference,
    held,
    linear_combination,
    one_hot,
    select,
    total,
)


def recognise(program: Program) -> Pairing:
    latents = program.latents
    if any(site.kind in (dist.Normal, dist.MultivariateNormal) for site in latents):
        return gaussian.Locations(program)
    if len(latents) > 1:
        raise NotConjugateError(f"it has several latent sites, {latents[0].name!r} and {latents[1].name!r}")
    if latents[0].kind in dirichlet.PRIORS:
        return dirichlet.Probabilities(program)
    if latents[0].kind in gamma.PRIORS:
        return gamma.Rates(program)
    raise NotConjugateError(f"site {latents[0].name!r} has a {latents[0].label} prior")


# Two beliefs this close differ by about 10⁻¹² of their width.
_NEGLIGIBLE_DIVERGENCE = 1e-24


@dataclass(frozen=True)
class ConjugateEngine(Engine):
    pairing: Pairing
    name = "conjugate"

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
    def class_axes(self) -> Mapping[str, bool]:
        return self.pairing.class_axes

    def cost(self, needs: Needs) -> Cost:
        held, blocks = (
            2 * sum(math.prod(site.shape) for site in self.pairing.program.latents),
            self.pairing.blocks,
        )
        return Cost(
            held=held, read=held // (1 if needs.asks("summary") else blocks), blocks=blocks, forgets=True
        )

    def is_worthwhile(self, query: Query, reference: Reference) -> bool:
        return not (uses_scaled_likelihood(query) and reference == "flat" and self.pairing.flat_is_improper)

    def start(self, settings: Trial, needs: Needs, seed: Array) -> ConjugateFilter:
        prior = self.pairing.prior(settings)
        if self.pairing.program.conditions:
            prior = ConjugateConditioning(self.pairing, prior, "prior", prior, settings, True).next_belief(
                POSTERIOR
            )
        return ConjugateFilter(self.pairing, prior, needs.reference)

    def same(self, first: Belief, second: Belief) -> Array:
        """Where two beliefs are equal to within rounding."""
        density = about(first, second.origin)
        divergence = total(density.divergence(second.density, difference(second.density, density)))
        return divergence < _NEGLIGIBLE_DIVERGENCE


@dataclass(frozen=True)
class ConjugateFilter:
    pairing: Pairing
    prior: Belief
    reference: Reference

    def stepped(self, belief: Belief, trial: Trial) -> Belief:
        """The belief after the steps of any states."""
        return belief

    def predict(self, belief: Belief, forgetting: Forgetting, trial: Trial) -> Belief:
        belief = self.stepped(belief, trial)
        if is_constant(retention := forgetting.retention, 1):
            return belief
        prior = about(self.prior, belief.origin)
        return centred(linear_combination((retention, belief.density), (1 - retention, prior)), belief.origin)

    def condition_on(self, belief: Belief, trial: Trial, learn: Learn | None = None) -> ConjugateConditioning:
        return ConjugateConditioning(self.pairing, self.prior, self.reference, belief, trial)

    def summary(self, belief: Belief, site: str, statistic: Statistic) -> Array:
        (latent,) = (latent for latent in self.pairing.program.latents if latent.name == site)
        values = self.pairing.summary(belief, latent, statistic)
        return values.reshape(*latent.shape, values.shape[-1])

    def entropy(self, belief: Belief) -> Array:
        return total(self.pairing.entropy(belief.density))


_FEW_BLOCKS = 32
OVERFLOW = Fault("The belief can't be held in floating point after this trial. Rescale the data or the prior")
ILL_CONDITIONED = Fault(
    "The belief is over 100,000 times narrower in one direction than in another, or that far from the data, "
    "which floating point can't hold accurately. Use a less vague prior, or centre and scale the covariates"
)


def least_retained() -> float:
    """The share of a number that must survive a cancellation. It is 10⁻¹⁰, which leaves six digits."""
    return float(jnp.finfo(jnp.result_type(float)).eps) ** 0.625


def is_ill_conditioned(density: Any) -> Array:
    return anywhere(~(jax.lax.stop_gradient(density).retained() > least_retained()))


def about(belief: Belief, origin: Array | None) -> Any:
    """The belief's density, in coordinates about another origin."""
    if origin is None or belief.origin is None:
        return belief.density
    return belief.density.recentred(origin - belief.origin)


def centred(density: Any, origin: Array | None) -> Belief:
    """Move the origin to the mean. What rounding leaves behind stays in the coordinates."""
    if origin is None:
        return Belief(density)
    mean = jax.lax.stop_gradient(origin + density.offset())
    return Belief(about(Belief(density, origin), mean), mean)


def _take_blocks[Tree](tree: Tree, block: Array) -> Tree:
    def take(leaf: Array) -> Array:
        if len(block) == 1 and leaf.shape[-2] <= _FEW_BLOCKS:  # A select vectorises, unlike a gather.
            flags = one_hot(block[0], leaf.shape[-2])
            parts = [jnp.where(flag, leaf[..., at : at + 1, :], 0) for at, flag in enumerate(flags)]
            return held(sum(parts[1:], parts[0]))
        index = block.reshape((1,) * (leaf.ndim - 2) + block.shape)
        return jnp.take_along_axis(leaf, index, axis=-2, mode="clip")

    return jax.tree.map(take, tree)


class ConjugateConditioning:
    """A conjugate belief with one trial's likelihood. Multiplying densities adds their coordinates.

    If the trial observes one element, only the block that it reads is in view. Otherwise all are. With
    `conditions`, the likelihood is that of the prior's conditions, and not the trial's.
    """

    def __init__(
        self,
        pairing: Pairing,
        prior: Belief,
        reference: Reference,
        belief: Belief,
        trial: Trial,
        conditions: bool = False,
    ) -> None:
        self._pairing, self._whole_prior, self.trial = pairing, prior, trial
        self._reference, self.before = reference, belief
        self._sites = pairing.program.conditions if conditions else pairing.program.observed
        self._likelihoods, self._weights = self._parts(conditions or trial.observed)
        self._one_element = pairing.reads_one_block and not conditions
        self._focused = self._one_element and pairing.blocks > 1
        self._belief = self._in_view(belief)
        self._known_divergences: dict[tuple[Blend, Blend], Array] = {}

        if pairing.sums_squares:
            self._belief = self._about_the_better_origin(self._belief)
        density, origin = self._belief
        self._statistic = self._statistic_about(origin)
        self._read = self._summed(lambda part: jnp.ones(part.block.shape)) > 0
        # Where there is nothing to learn, or no scaled likelihood, the belief stands in for the other
        # densities. Blocks that were not read then stay as they are, and all that is computed is finite.
        self._prior = select(self._read, about(self._in_view(prior), origin), density)
        base = self._prior if reference == "prior" else pairing.flat(density)
        scaled = linear_combination((1, base), (1, self._statistic))
        proper = self._read if reference == "prior" else jax.lax.stop_gradient(scaled).is_proper()
        self.improper = anywhere(self._read & ~proper)
        self._scaled = select(self._read & proper, scaled, density)
        # The statistic comes last, or a prior of many counts would round it away.
        path = linear_combination((1, difference(base, density)), (1, self._statistic))
        self._path = select(self._read & proper, path, jax.tree.map(jnp.zeros_like, path))

    def _parts(self, counted: Array | bool) -> tuple[list[Likelihood], list[Array]]:
        """The factors of the likelihood, and the power of each of their elements."""
        return (
            [self._pairing.likelihood(site, self.trial) for site in self._sites],
            [by_element(self.trial.weight(site), site) * counted for site in self._sites],
        )

    def _statistic_about(self, origin: Array | None) -> Any:
        return self._summed(lambda part: part.statistic(self._for_elements(origin, part)))

    def _about_the_better_origin(self, belief: Belief) -> Belief:
        """A sum of squares cancels far from its mean. From a vague belief, the posterior's mean is nearer."""
        posterior = linear_combination((1, belief.density), (1, self._statistic_about(belief.origin)))
        shifted = centred(posterior, belief.origin).origin
        better = about(belief, shifted).retained() > 100 * posterior.retained()
        origin = jnp.where(better, shifted, belief.origin)  # type: ignore[arg-type]
        return Belief(about(belief, origin), origin)

    def _in_view(self, belief: Belief) -> Belief:
        return _take_blocks(belief, self._likelihoods[0].block) if self._focused else belief

    def _for_elements[Tree](self, tree: Tree, likelihood: Likelihood) -> Tree:
        return tree if self._focused or self._pairing.blocks == 1 else _take_blocks(tree, likelihood.block)

    def _summed(self, of_elements: Any) -> Any:
        """The weighted sum of each element's contribution, for each block in view."""

        def into_blocks(values: Array, weight: Array, block: Array) -> Array:
            values = jnp.where(weight != 0, weight * values, 0)
            if self._focused or self._pairing.blocks == 1:
                return values.sum(axis=-2, keepdims=True)
            sequences = values.shape[-1]
            empty = jnp.zeros((*values.shape[:-2], self._pairing.blocks, sequences))
            return empty.at[..., block, jnp.arange(sequences)].add(values)

        parts = [
            jax.tree.map(lambda values, w=weight, b=part.block: into_blocks(values, w, b), of_elements(part))
            for part, weight in zip(self._likelihoods, self._weights, strict=True)
        ]
        return linear_combination(*((1, part) for part in parts))

    def _density(self, blend: Blend) -> Any:
        return linear_combination(
            (blend.belief, self._belief.density),
            (blend.prior, self._prior),
            (blend.reference, self._scaled),
            (blend.surplus, self._statistic),
        )

    def _step(self, first: Blend, second: Blend) -> Any:
        """second − first, from the weights, so that a small step between large counts is exact."""
        return linear_combination(
            (second.surplus - first.surplus, self._statistic),
            (second.prior - first.prior, difference(self._prior, self._belief.density)),
            (second.reference - first.reference, self._path),
        )

    def divergence(self, first: Blend, second: Blend) -> Array:
        fixed = all(isinstance(weight, int | float) for weight in first + second)
        if fixed and (first, second) in self._known_divergences:
            return self._known_divergences[first, second]
        blocks = self._density(first).divergence(self._density(second), self._step(first, second))
        divergence = held(jnp.maximum(total(blocks), 0))
        if fixed:
            self._known_divergences[first, second] = divergence
        return divergence

    def shift(self, blend: Blend) -> Array:
        if isinstance(blend.prior, int) or not is_constant(blend.reference, 0):
            return self.divergence(blend, BELIEF)
        # Nearly all the way to the prior, the step is measured from there, where the statistic may cancel.
        far, gap = blend.prior > 0.5, difference(self._belief.density, self._prior)
        start = linear_combination((far, gap), (-blend.surplus, self._statistic))
        step = linear_combination((1, start), (jnp.where(far, -blend.belief, blend.prior), gap))
        blocks = self._density(blend).divergence(self._belief.density, self._pairing.consistent(step))
        return jnp.maximum(total(blocks), 0)

    def curvature(self, point: Blend) -> Array:
        return total(self._density(point).curvature(self._path))

    @cached_property
    def _log_evidence(self) -> Array:
        if self._one_element and not self._sites[0].scaled:
            direct = self._likelihoods[0].log_evidence(self._belief)
            if direct is not None:
                return direct[0]
        return self.log_normaliser(POSTERIOR)

    def log_normaliser(self, blend: Blend) -> Array:
        """log ∫ belief·Lᶜ, for a blend of only those two."""
        # It is L(θ)ᶜ·belief(θ)/blend(θ) at any θ. At the blend's mean, no term is large.
        moved, added = self._belief._replace(density=self._density(blend)), self._step(BELIEF, blend)
        fit = self._summed(lambda part: part.log_density(self._for_elements(moved, part)))
        return total(blend.likelihood * fit + self._belief.density.log_ratio(moved.density, added))

    def log_evidence(self, under: str = "belief") -> Array:
        return (
            self._log_evidence_of(self._whole_prior, self.trial) if under == "prior" else self._log_evidence
        )

    def log_predictive(self, blend: Blend, trial: Trial) -> Array:
        return self._log_evidence_of(self.before if blend is BELIEF else self.next_belief(blend), trial)

    def _log_evidence_of(self, belief: Belief, trial: Trial) -> Array:
        return type(self)(self._pairing, self._whole_prior, self._reference, belief, trial).log_evidence()

    def blocks_read(self) -> Belief:
        """The blocks in view, with the prior in place of those that the trial does not read."""
        return select(self._read, self._belief, self._in_view(self._whole_prior))

    def _in_site_shape(self, values: Array) -> Array:
        return in_site_shape(values, self._sites[0])

    def prediction(self, blend: Blend = BELIEF) -> Array:
        part, belief = self._likelihoods[0], self._belief._replace(density=self._density(blend))
        return self._in_site_shape(part.prediction(self._for_elements(belief, part)))

    def prediction_error(self) -> Array:
        site, part = self._sites[0], self._likelihoods[0]
        value = by_element(self.trial.outcome(site), site)
        return self._in_site_shape(part.prediction_error(self._for_elements(self._belief, part), value))

    def prediction_change(self, blend: Blend) -> Array:
        # Add what is small: the step if the blend leans on the prior, which the belief may be near.
        if self._reference == "prior" or not isinstance(blend.prior, int):
            added, dropped = self._step(BELIEF, blend), jnp.zeros(())
        else:
            added, dropped = self._density(blend._replace(belief=0)), jnp.add(blend.prior, blend.reference)
        part = self._likelihoods[0]
        densities = self._for_elements((self._belief, self._density(blend), added), part)
        return self._in_site_shape(part.prediction_change(*densities, dropped))

    def next_belief(self, blend: Blend) -> Belief:
        changed = self._read
        if self._focused:
            changed &= one_hot(self._likelihoods[0].block[0], self._pairing.blocks)
        moved = centred(self._density(blend), self._belief.origin)
        return select(*held((changed, moved)), self.before)

    def findings(self, blend: Blend) -> list[Finding]:
        conditions = [self._pairing.likelihood(site, self.trial) for site in self._pairing.program.conditions]
        found = [finding for part in self._likelihoods + conditions for finding in part.findings()]
        density = self._density(blend)
        found.append((OVERFLOW, anywhere(~density.is_finite())))
        if self._belief.origin is not None:
            found.append((ILL_CONDITIONED, is_ill_conditioned(density)))
        return [(fault, flag & self.trial.observed) for fault, flag in found]
