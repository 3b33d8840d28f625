"""The Dirichlet family, and with two classes the Beta.

Independent Gammas with one rate are a Dirichlet times the Gamma of their sum. So each quantity here
is a sum over the classes' Gammas less that of the total, and the rates are free to keep terms small.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.conjugate.families.gamma import Gamma
from surprise_ppl.numerics.gamma_divergence import shifted
from surprise_ppl.numerics.lanes import total


class Dirichlet(NamedTuple):
    concentration: Array  # classes first
    whole: Array  # their sum, carried along so that SMiLe's solver need not add them up at every step

    @classmethod
    def of(cls, concentration: Array) -> Self:
        return cls(concentration, total(concentration))

    def _gammas(self, shift: bool) -> tuple[Gamma, Gamma]:
        """The Gammas of the classes and of their total."""
        rate = shifted(self.whole) if shift else self.whole
        return Gamma(self.concentration, rate), Gamma(self.whole, rate)

    def is_proper(self) -> Array:
        """Counts are never negative, so no class of a scaled likelihood can fall below the reference's 1."""
        return self.whole > 0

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

    def _others(self, values: Array) -> Array:
        """For each class, the sum of the rest's values, accurate even beside a dominant class."""
        dominant = self.concentration > 0.75 * total(self.concentration)
        return jnp.where(dominant, total(jnp.where(dominant, 0, values)), total(values) - values)

    def excess(self, counts: Array) -> Array:
        """The counts, less the mean's share of their total."""
        own = self.concentration
        return (counts * self._others(own) - own * self._others(counts)) / total(own)

    def mean(self) -> Array:
        return self.concentration * (1 / total(self.concentration))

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
