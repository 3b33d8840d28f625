"""A Gamma belief about a rate or a precision λ, or an inverse-Gamma belief about 1/λ."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.engines.conjugate.family import (
    Belief,
    Likelihood,
    LogGammaLine,
    NotConjugateError,
    Pairing,
    by_element,
    mismatch,
    read,
)
from surprise_ppl.engines.interface import Statistic
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics import special
from surprise_ppl.numerics.special import (
    HALF_LOG_TWO_PI,
    Pair,
    gamma_curvature,
    gamma_divergence,
    log_gap,
    log_poisson,
    off_zero,
)


class Gamma(NamedTuple):
    """A density ∝ λ^(shape−1)·exp(−rate·λ)."""

    shape: Array
    rate: Array

    def is_proper(self) -> Array:
        return (self.shape > 0) & (self.rate > 0)

    def is_finite(self) -> Array:
        return jnp.isfinite(self.shape) & jnp.isfinite(self.rate)

    def divergence(self, second: Self, step: Self) -> Array:
        return gamma_divergence(*map(Pair, self, second, step, strict=True))

    def curvature(self, step: Self) -> Array:
        return gamma_curvature(self.shape, step.shape, step.rate / self.rate)

    def log_ratio(self, second: Self, step: Self) -> Array:
        scale = 1 / (self.shape * second.rate)
        mean_change = (step.shape * self.rate - self.shape * step.rate) * scale
        means = self.shape * log_gap(mean_change, second.shape * self.rate * scale)
        return special.stirling_remainder_change(Pair(self.shape, second.shape, step.shape)) - means

    def entropy(self) -> Array:
        return special.gamma_entropy(self.shape) - jnp.log(self.rate)

    def moments(self, origin: None = None) -> GammaMoments:
        return GammaMoments(self.mean(), self.mean() / self.rate)

    def lines(self, origin: None) -> LogGammaLine:
        return LogGammaLine(*self)

    def log_density(self, at: Array) -> Array:
        return jax.scipy.stats.gamma.logpdf(at, self.shape, scale=1 / self.rate)

    def mean(self) -> Array:
        return self.shape / self.rate

    def mean_log(self) -> Array:
        return special.digamma_remainder(self.shape) + jnp.log(self.mean())

    def mean_inverse(self) -> Array:
        return where_above(self.shape, 1, self.rate)

    def mean_change(self, moved: Self, added: Self) -> Array:
        """The mean of `moved`, which is a multiple of this density plus `added`, less this one's."""
        return (added.shape - self.mean() * added.rate) / moved.rate

    def mean_inverse_change(
        self, moved: Self, added: Self, dropped: Array | float, scale: Array | float = 1
    ) -> Array:
        """The same for scale/λ, where the multiple is 1 − `dropped`. It needs this density's mean."""
        mean = jnp.where(self.shape > 1, self.mean_inverse(), 0)
        return where_above(moved.shape, 1, scale * (added.rate - mean * (added.shape - dropped)))


class GammaMoments(NamedTuple):
    mean: Array
    variance: Array

    def merged(self, other: Self, share: Array) -> GammaMoments:
        gap = other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return GammaMoments((1 - share) * self.mean + share * other.mean, variance)

    def log_spread(self) -> Array:
        return 0.5 * jnp.log(self.variance)

    def matched(self) -> tuple[Gamma, None]:
        return Gamma(self.mean**2 / self.variance, self.mean / self.variance), None


def where_above(shape: Array, least: float, numerator: Array | float) -> Array:
    """numerator/(shape − least): a moment of 1/λ, which is infinite unless the shape exceeds `least`."""
    exists = shape > least
    return jnp.where(exists, numerator / jnp.where(exists, shape - least, 1), jnp.inf)


PRIORS = (dist.Gamma, dist.InverseGamma, dist.Exponential, dist.Chi2)


@dataclass(frozen=True)
class RateSite:
    """A latent site that is λ or 1/λ."""

    site: Site

    @property
    def exponent(self) -> int:
        return -1 if self.site.kind is dist.InverseGamma else 1

    @property
    def flat_shape(self) -> int:
        """Lebesgue measure on 1/λ is λ⁻² dλ."""
        return self.exponent

    def require_power(self, program: Program, site: Site, parameter: str, power: float) -> None:
        form = program.forms.get(site[parameter])
        if not (form and form.sites == {self.site.name} and form.power == power * self.exponent):
            raise NotConjugateError(
                f"the {parameter} of site {site.name!r} is not proportional to "
                f"{self.site.name}**{power * self.exponent:g}"
            )

    def prior(self, settings: Trial) -> Gamma:
        site = self.site
        if site.kind is dist.Chi2:
            shape, rate = read(settings, site, "df") / 2, jnp.asarray(0.5)
        else:
            rate = read(settings, site, "rate")
            shape = (
                jnp.ones_like(rate)
                if site.kind is dist.Exponential
                else read(settings, site, "concentration")
            )
        weight = by_element(settings.weight(site), site)
        return Gamma(weight * shape + (1 - weight) * self.flat_shape, weight * rate)

    def summary(self, density: Gamma, statistic: Statistic) -> Array:
        shape, rate = density
        if self.exponent == 1:
            return {"mean": shape, "sd": jnp.sqrt(shape), "mode": jnp.maximum(shape - 1, 0)}[statistic] / rate
        if statistic == "sd":
            finite = shape > 2
            return jnp.where(
                finite, density.mean_inverse() / jnp.sqrt(jnp.where(finite, shape - 2, 1)), jnp.inf
            )
        return density.mean_inverse() if statistic == "mean" else rate / (shape + 1)

    def entropy_change(self, density: Gamma) -> Array | float:
        """The site's entropy less that of λ."""
        return 0.0 if self.exponent == 1 else -2 * density.mean_log()


class _Scaled(Likelihood):
    """A site whose `parameter` is `factor`·λ^`power`."""

    parameter: ClassVar[str] = "rate"
    power: ClassVar[float] = 1
    greatest_shape: ClassVar[float] = math.inf  # that one element can add

    def __init__(self, site: Site, trial: Trial, latent: Site) -> None:
        self.site, self.trial = site, trial
        self.block = by_element(trial.model.source(site[self.parameter], latent), site)
        self.factor = read(trial, site, self.parameter, latents=1)
        self.value = by_element(trial.value(site), site)


class _Poisson(_Scaled):
    def statistic(self, origin: Array | None) -> Gamma:
        return Gamma(self.value, self.factor)

    def log_density(self, belief: Belief) -> Array:
        return log_poisson(self.value, self.prediction(belief))

    def prediction(self, belief: Belief) -> Array:
        return self.factor * belief.density.mean()

    def prediction_change(self, belief: Belief, moved: Gamma, added: Gamma, dropped: Array | float) -> Array:
        return self.factor * belief.density.mean_change(moved, added)


class _Exponential(_Scaled):
    greatest_shape = 1

    def statistic(self, origin: Array | None) -> Gamma:
        return Gamma(jnp.ones_like(self.value), self.factor * self.value)

    def log_density(self, belief: Belief) -> Array:
        rate = self.factor * belief.density.mean()
        return jnp.log(rate) - rate * self.value

    def prediction(self, belief: Belief) -> Array:
        return where_above(belief.density.shape, 1, belief.density.rate / self.factor)

    def prediction_change(self, belief: Belief, moved: Gamma, added: Gamma, dropped: Array | float) -> Array:
        return belief.density.mean_inverse_change(moved, added, dropped, 1 / self.factor)


class _Gamma(_Scaled):
    def statistic(self, origin: Array | None) -> Gamma:
        return Gamma(read(self.trial, self.site, "concentration"), self.factor * self.value)

    def log_density(self, belief: Belief) -> Array:
        shape, value = self.statistic(None).shape, jnp.where(self.value > 0, self.value, 1)
        return log_poisson(shape, self.factor * value * belief.density.mean()) + jnp.log(shape / value)

    def prediction(self, belief: Belief) -> Array:
        shape = self.statistic(None).shape
        return where_above(belief.density.shape, 1, shape * belief.density.rate / self.factor)

    def prediction_change(self, belief: Belief, moved: Gamma, added: Gamma, dropped: Array | float) -> Array:
        scale = self.statistic(None).shape / self.factor
        return belief.density.mean_inverse_change(moved, added, dropped, scale)


class _Normal(_Scaled):
    parameter, power, greatest_shape = "scale", -0.5, 0.5

    def statistic(self, origin: Array | None) -> Gamma:
        error = (self.value - read(self.trial, self.site, "loc")) / self.factor
        return Gamma(jnp.full_like(error, 0.5), 0.5 * error**2)

    def log_density(self, belief: Belief) -> Array:
        precision = belief.density.mean()
        fit = precision * self.statistic(None).rate
        return 0.5 * jnp.log(precision / self.factor**2) - fit - HALF_LOG_TWO_PI

    def prediction(self, belief: Belief) -> Array:
        return read(self.trial, self.site, "loc")

    def prediction_change(self, belief: Belief, moved: Gamma, added: Gamma, dropped: Array | float) -> Array:
        return jnp.zeros_like(self.value)


_LIKELIHOODS: dict[type, type[_Scaled]] = {
    dist.Poisson: _Poisson,
    dist.Exponential: _Exponential,
    dist.Gamma: _Gamma,
    dist.Normal: _Normal,
}


@dataclass(frozen=True)
class Rates(Pairing):
    def __post_init__(self) -> None:
        self.require_constant(self._rate.site)
        for site in self.evidence:
            if site.kind not in _LIKELIHOODS:
                raise mismatch(site, self._rate.site)
            likelihood = _LIKELIHOODS[site.kind]
            self.require_constant(site, varying=[likelihood.parameter])
            self._rate.require_power(self.program, site, likelihood.parameter, likelihood.power)

    @property
    def _rate(self) -> RateSite:
        return RateSite(self.program.latents[0])

    @property
    def blocks(self) -> int:
        return math.prod(self._rate.site.shape)

    @property
    def flat_is_improper(self) -> bool:
        added = sum(
            math.inf if site.scaled else math.prod(site.shape) * _LIKELIHOODS[site.kind].greatest_shape
            for site in self.program.observed
        )
        return self._rate.flat_shape + added <= 0

    def prior(self, settings: Trial) -> Belief:
        return Belief(self._rate.prior(settings))

    def flat(self, like: Gamma) -> Gamma:
        return Gamma(jnp.full_like(like.shape, self._rate.flat_shape), jnp.zeros_like(like.rate))

    def likelihood(self, site: Site, trial: Trial) -> Likelihood:
        return _LIKELIHOODS[site.kind](site, trial, self._rate.site)

    def summary(self, belief: Belief, site: Site, statistic: Statistic) -> Array:
        return self._rate.summary(belief.density, statistic)

    def entropy(self, density: Gamma) -> Array:
        return density.entropy() + self._rate.entropy_change(density)

    @property
    def lines(self) -> int:
        return 1

    def bounded(self, density: Gamma) -> Gamma:
        return density._replace(shape=jnp.maximum(density.shape, self._rate.flat_shape))

    def log_density_at_mode(self, density: Gamma, other: Gamma) -> Array:
        flat_shape = self._rate.flat_shape
        rate = off_zero((other.shape - flat_shape) / other.rate)
        return density.log_density(rate) + (1 - flat_shape) * jnp.log(rate)
