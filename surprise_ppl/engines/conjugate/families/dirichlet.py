"""The Dirichlet family, and with two classes the Beta.

Independent Gammas with one rate are a Dirichlet times the Gamma of their sum. So each quantity here
is a sum over the classes' Gammas less that of the total, and the rates are free to keep terms small.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, xlogy

from surprise_ppl.engines.conjugate.families.gamma import Gamma
from surprise_ppl.engines.conjugate.families.lines import LogitBetaLine
from surprise_ppl.numerics.arrays import cheap_total, flatten, held, total
from surprise_ppl.numerics.special import shifted


class Dirichlet(NamedTuple):
    concentration: Array  # classes first
    whole: Array  # their sum, carried along so that SMiLe's solver need not add them up at every step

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
