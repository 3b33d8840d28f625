"""A Beta or Dirichlet belief about the probabilities of outcomes.

Independent Gammas with one rate are a Dirichlet times the Gamma of their sum. So each quantity here is a sum
over the classes' Gammas less that of the total, and the rates are free to keep terms small.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, xlogy

from surprise_ppl.engines.conjugate.family import (
    Belief,
    Likelihood,
    LogitBetaLine,
    NotConjugateError,
    Pairing,
    by_element,
    mismatch,
    read,
)
from surprise_ppl.engines.conjugate.gamma import Gamma
from surprise_ppl.engines.interface import Statistic
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.arrays import cheap_total, flatten, held, one_hot, total
from surprise_ppl.numerics.special import log_multinomial, off_zero, shifted


class Dirichlet(NamedTuple):
    concentration: Array  # classes first
    whole: Array  # Their sum is carried along, so that SMiLe's solver need not add them at every step.

    @classmethod
    def of(cls, concentration: Array) -> Self:
        return cls(concentration, cheap_total(concentration))

    def _gammas(self, shift: bool) -> tuple[Gamma, Gamma]:
        """The Gammas of the classes and of their total."""
        rate = shifted(self.whole) if shift else self.whole
        return Gamma(self.concentration, rate), Gamma(self.whole, rate)

    def is_proper(self) -> Array:
        """Counts are never negative, so no class of a scaled likelihood can fall below the reference's 1."""
        return self.whole > 0

    def is_finite(self) -> Array:
        return jnp.isfinite(self.whole)

    def divergence(self, second: Self, step: Self) -> Array:
        classes, whole = zip(self._gammas(True), second._gammas(True), step._gammas(False), strict=True)
        return total(Gamma.divergence(*classes)) - Gamma.divergence(*whole)

    def curvature(self, step: Self) -> Array:
        classes, whole = zip(self._gammas(True), step._gammas(False), strict=True)
        return total(Gamma.curvature(*classes)) - Gamma.curvature(*whole)

    def log_ratio(self, second: Self, step: Self) -> Array:
        classes, whole = zip(self._gammas(False), second._gammas(False), step._gammas(False), strict=True)
        return total(Gamma.log_ratio(*classes)) - Gamma.log_ratio(*whole)

    def entropy(self) -> Array:
        classes, whole = self._gammas(False)
        return total(classes.entropy()) - whole.entropy() - (len(self.concentration) - 1) * whole.mean_log()

    def moments(self, origin: None) -> DirichletMoments:
        mean = held(self.concentration * held(1 / self.whole))
        variance = cheap_total(mean * (1 - mean)) / (self.whole + 1)
        return DirichletMoments(mean, *held((variance, variance * self.whole)))

    def lines(self, origin: None) -> LogitBetaLine:
        """Each class's share of what the classes before it have left."""
        later = jnp.cumsum(self.concentration[::-1], axis=0)[-2::-1]
        return LogitBetaLine(flatten(self.concentration[:-1]), flatten(later))

    def log_density(self, at: Array) -> Array:
        return total(xlogy(self.concentration - 1, at) - gammaln(self.concentration)) + gammaln(self.whole)

    def _others(self, values: Array) -> Array:
        """For each class, the sum of the rest's values, accurate even beside a dominant class."""
        dominant = self.concentration > 0.75 * total(self.concentration)
        return jnp.where(dominant, total(jnp.where(dominant, 0, values)), total(values) - values)

    def excess(self, counts: Array) -> Array:
        """The counts, less the mean's share of their total."""
        own = self.concentration
        return (counts * self._others(own) - own * self._others(counts)) / total(own)

    def mean(self) -> Array:
        return self.concentration * (1 / cheap_total(self.concentration))

    def mean_change(self, moved: Self, added: Self) -> Array:
        """The mean of `moved`, which is a multiple of this density plus `added`, less this one's."""
        return self.excess(added.concentration) / total(moved.concentration)

    def sd(self) -> Array:
        whole = total(self.concentration)
        others = self._others(self.concentration)
        return jnp.sqrt(self.concentration * others * (1 / (whole + 1))) * (1 / whole)

    def mode(self) -> Array:
        """max(α−1, 0), normalised. It is uniform if no class exceeds 1."""
        excess = jnp.maximum(self.concentration - 1, 0)
        excess = jnp.where(total(excess) > 0, excess, 1)
        return excess / total(excess)


class DirichletMoments(NamedTuple):
    mean: Array
    variance: Array  # summed over the classes
    noise: Array  # E Σ p·(1 − p). With the variance it makes up that of an outcome

    def merged(self, other: Self, share: Array) -> DirichletMoments:
        rest, gap = 1 - share, cheap_total((other.mean - self.mean) ** 2)
        variance = held(rest * (self.variance + share * gap) + share * other.variance)
        noise = rest * self.noise + share * other.noise
        return DirichletMoments(rest * self.mean + share * other.mean, variance, noise)

    def log_spread(self) -> Array:
        return 0.5 * jnp.log(self.variance)

    def matched(self) -> tuple[Dirichlet, None]:
        whole = held(self.noise / self.variance)
        return Dirichlet(whole * self.mean, whole), None


PRIORS = (dist.Beta, dist.Dirichlet, dist.Uniform)


class _Counts(Likelihood):
    """Counts of the site's outcomes. Outcome j is the latent's class `classes[j]`, or j itself."""

    binary: ClassVar[bool] = False  # The site's value counts the second of two outcomes.

    def __init__(self, site: Site, trial: Trial, block: Array, classes: Array | None, size: int) -> None:
        self.site, self.trial, self.block, self.size = site, trial, block, size
        self._matches = None if classes is None else one_hot(classes, size)
        self.counts = self.count(by_element(trial.value(site), site))

    def count(self, value: Array) -> Array:
        raise NotImplementedError

    def by_outcome(self, density: Dirichlet) -> Dirichlet:
        if self._matches is None:
            return density
        return Dirichlet.of(jnp.where(self._matches, density.concentration[:, None], 0).sum(axis=0))

    def reported(self, values: Array) -> Array:
        """Values for each outcome, in the prediction's shape."""
        return values[1] if self.binary else values

    def draws(self) -> Array | int:
        return 1

    def statistic(self, origin: None) -> Dirichlet:  # type: ignore[override]
        if self._matches is None:
            return Dirichlet.of(self.counts)
        return Dirichlet.of(jnp.where(self._matches, self.counts, 0).sum(axis=1))

    def log_density(self, belief: Belief) -> Array:
        return log_multinomial(self.counts, self.by_outcome(belief.density).mean())

    def prediction(self, belief: Belief) -> Array:
        return self.draws() * self.reported(self.by_outcome(belief.density).mean())

    def prediction_error(self, belief: Belief, value: Array) -> Array:
        excess = self.reported(self.by_outcome(belief.density).excess(self.counts))
        return jnp.where(jnp.isnan(value), jnp.nan, excess)

    def prediction_change(
        self, belief: Belief, moved: Dirichlet, added: Dirichlet, dropped: Array | float
    ) -> Array:
        change = Dirichlet.mean_change(*map(self.by_outcome, (belief.density, moved, added)))
        return self.draws() * self.reported(change)


class _Categorical(_Counts):
    def count(self, value: Array) -> Array:
        return held(one_hot(value, self.size).astype(float))

    def log_evidence(self, belief: Belief) -> Array:
        concentration = self.by_outcome(belief.density).concentration
        others, seen = (cheap_total(concentration * flags) for flags in (1 - self.counts, self.counts))
        return -jnp.log1p(others / seen)


class _Bernoulli(_Categorical):
    binary = True


class _Multinomial(_Counts):
    def count(self, value: Array) -> Array:
        return value

    def draws(self) -> Array:
        return read(self.trial, self.site, "total_count")


class _Binomial(_Multinomial):
    binary = True

    def count(self, value: Array) -> Array:
        return jnp.stack([self.draws() - value, value])


class _Geometric(_Counts):
    """The number of failures before a success."""

    def count(self, value: Array) -> Array:
        return jnp.stack([value, jnp.ones_like(value)])

    def log_density(self, belief: Belief) -> Array:
        concentration = self.by_outcome(belief.density).concentration
        return -total(self.counts * jnp.log1p(concentration[::-1] / concentration))

    def _odds(self, density: Dirichlet) -> Gamma:
        """A Gamma whose reciprocal has the same mean as the odds of failure."""
        failures, successes = self.by_outcome(density).concentration
        return Gamma(successes, failures)

    def prediction(self, belief: Belief) -> Array:
        return self._odds(belief.density).mean_inverse()

    def prediction_error(self, belief: Belief, value: Array) -> Array:
        return value - self.prediction(belief)

    def prediction_change(
        self, belief: Belief, moved: Dirichlet, added: Dirichlet, dropped: Array | float
    ) -> Array:
        return self._odds(belief.density).mean_inverse_change(self._odds(moved), self._odds(added), dropped)


_LIKELIHOODS: dict[type, type[_Counts]] = {
    dist.BernoulliProbs: _Bernoulli,
    dist.BinomialProbs: _Binomial,
    dist.GeometricProbs: _Geometric,
    dist.CategoricalProbs: _Categorical,
    dist.MultinomialProbs: _Multinomial,
}


@dataclass(frozen=True)
class Probabilities(Pairing):
    def __post_init__(self) -> None:
        latent, graph = self._latent, self.program.graph
        self.require_constant(latent)
        if latent.kind is dist.Uniform and [graph.number(latent[end]) for end in ("low", "high")] != [0, 1]:
            raise NotConjugateError(f"site {latent.name!r} is not Uniform(0, 1)")
        for site in self.evidence:
            if site.kind not in _LIKELIHOODS or self._outcomes(site) != self._size:
                raise mismatch(site, latent)
            self.require_constant(site, varying=["probs"])
            form = self.program.forms.get(site["probs"])
            if not (form and form.copied) or (form.complemented and self._size > 2):
                raise NotConjugateError(
                    f"the probs of site {site.name!r} are not simply elements of {latent.name!r}"
                )

    @property
    def _latent(self) -> Site:
        return self.program.latents[0]

    @property
    def _size(self) -> int:
        return self._latent.event_shape[0] if self._latent.event_shape else 2

    def _is_binary(self, site: Site) -> bool:
        """Whether the site takes one probability, not a vector."""
        return self.program.graph.shape(site["probs"]) == site.batch_shape

    def _outcomes(self, site: Site) -> int:
        return 2 if self._is_binary(site) else self.program.graph.shape(site["probs"])[-1]

    def _in_order(self, site: Site) -> bool:
        form, is_beta = self.program.forms[site["probs"]], not self._latent.event_shape
        return not form.complemented and self._is_binary(site) == is_beta and (is_beta or form.in_order)

    @property
    def blocks(self) -> int:
        return math.prod(self._latent.batch_shape)

    @property
    def class_axes(self) -> dict[str, bool]:
        site = self.program.observed[0]
        has_classes = not self._is_binary(site)
        return {site.name: has_classes, self._latent.name: has_classes and self._in_order(site)}

    def prior(self, settings: Trial) -> Belief:
        latent = self._latent
        weight = by_element(settings.weight(latent), latent)
        if latent.kind is dist.Dirichlet:
            concentration = read(settings, latent, "concentration")
        elif latent.kind is dist.Beta:
            concentration = jnp.stack([read(settings, latent, f"concentration{end}") for end in (0, 1)])
        else:
            concentration = jnp.ones((2, *weight.shape))
        return Belief(Dirichlet.of(weight * concentration + (1 - weight)))

    def flat(self, like: Dirichlet) -> Dirichlet:
        return Dirichlet.of(jnp.ones_like(like.concentration))

    def likelihood(self, site: Site, trial: Trial) -> Likelihood:
        source = by_element(trial.model.source(site["probs"], self._latent), site)
        binary, size = self._is_binary(site), self._size if self._latent.event_shape else 1
        block = jnp.floor(((source if binary else source[0]) + 0.5) / size).astype(int)  # quicker than //
        if self._in_order(site):
            return _LIKELIHOODS[site.kind](site, trial, block, None, self._size)
        classes = source - block * size if self._latent.event_shape else 1
        classes = jnp.where(read(trial, site, "probs", latents=0), 1 - classes, classes)  # where it is 1 − θ
        classes = jnp.stack([1 - classes, classes]) if binary else classes
        return _LIKELIHOODS[site.kind](site, trial, block, classes, self._size)

    def summary(self, belief: Belief, site: Site, statistic: Statistic) -> Array:
        values = getattr(belief.density, statistic)()
        return values.swapaxes(0, 1) if site.event_shape else values[1]

    @property
    def lines(self) -> int:
        return self._size - 1

    def consistent(self, step: Dirichlet) -> Dirichlet:
        return Dirichlet.of(step.concentration)

    def bounded(self, density: Dirichlet) -> Dirichlet:
        return Dirichlet.of(jnp.maximum(density.concentration, 1))

    def log_density_at_mode(self, density: Dirichlet, other: Dirichlet) -> Array:
        return density.log_density(off_zero(other.mode()))
