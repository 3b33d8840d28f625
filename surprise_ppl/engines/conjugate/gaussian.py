"""A Gaussian belief about means or regression coefficients, with the noise known or Gamma-distributed.

Every Gaussian site, latent or observed, is one linear-Gaussian factor. The prior is the product of the latent
ones, so hierarchies of Gaussian sites need nothing more.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from surprise_ppl.engines.conjugate.family import (
    Belief,
    Likelihood,
    NormalLine,
    NotConjugateError,
    Pairing,
    by_element,
    mismatch,
    read,
)
from surprise_ppl.engines.conjugate.gamma import PRIORS, Gamma, GammaMoments, RateSite, where_above
from surprise_ppl.engines.interface import Statistic
from surprise_ppl.model.graph import Slot
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics import matrices
from surprise_ppl.numerics.arrays import anywhere, flatten, linear_combination
from surprise_ppl.numerics.matrices import dot, quadratic, solve, solve_lower, times, variances
from surprise_ppl.numerics.special import HALF_LOG_TWO_PI, Pair


class Gaussian(NamedTuple):
    """A density ∝ exp(pull·u − ½·u·precision·u), with u = θ − origin.

    `sharpness` multiplies the precision in the terms that concern the mean.
    """

    precision: Array
    pull: Array

    def offset(self) -> Array:
        return matrices.solve(self.precision, self.pull)

    def recentred(self, shift: Array) -> Gaussian:
        return Gaussian(self.precision, self.pull - times(self.precision, shift))

    def is_proper(self) -> Array:
        return matrices.is_positive_definite(self.precision)

    def is_finite(self) -> Array:
        return jnp.isfinite(self.precision) & jnp.isfinite(self.pull)

    def retained(self) -> Array:
        return matrices.least_pivot(self.precision)

    def divergence(self, second: Self, step: Self, sharpness: Array | float = 1) -> Array:
        widths = matrices.width_divergence(Pair(self.precision, second.precision, step.precision))
        return widths + 0.5 * sharpness * quadratic(second.precision, second.offset() - self.offset())

    def curvature(self, step: Self, sharpness: Array | float = 1) -> Array:
        force = step.recentred(self.offset()).pull
        means = dot(force, matrices.solve(self.precision, force))
        return matrices.width_curvature(self.precision, step.precision) + sharpness * means

    def log_ratio(self, second: Self, step: Self, sharpness: Array | float = 1) -> Array:
        widths = matrices.log_determinant_ratio(Pair(self.precision, second.precision, step.precision))
        return -0.5 * (widths + sharpness * quadratic(self.precision, second.offset() - self.offset()))

    def entropy(self) -> Array:
        return len(self.pull) * (HALF_LOG_TWO_PI + 0.5) - 0.5 * matrices.log_determinant(self.precision)

    def moments(self, origin: Array) -> GaussianMoments:
        return GaussianMoments(origin + self.offset(), matrices.inverse(self.precision))

    def lines(self, origin: Array) -> NormalLine:
        """In one dimension."""
        return NormalLine((origin + self.offset())[0], self.precision[0, 0] ** -0.5)

    def log_density(self, at: Array) -> Array:
        """`at` is taken about the origin."""
        return 0.5 * (len(at) - quadratic(self.precision, at - self.offset())) - self.entropy()


class GaussianGamma(NamedTuple):
    """τ ~ Gamma(shape, rate), and θ given τ is the Gaussian `location` with its precision times τ.

    `spread` is the rate plus ½·offset·precision·offset, which unlike the rate adds up over data.
    """

    location: Gaussian
    shape: Array
    spread: Array

    def _explained(self) -> Array:
        return 0.5 * dot(self.location.pull, self.offset())

    def noise(self) -> Gamma:
        """The marginal density of τ."""
        return Gamma(self.shape, self.spread - self._explained())

    def _noise_step(self, second: Self, step: Self) -> Gamma:
        return Gamma(step.shape, step.spread - (second._explained() - self._explained()))

    def offset(self) -> Array:
        return self.location.offset()

    def recentred(self, shift: Array) -> GaussianGamma:
        change = 0.5 * quadratic(self.location.precision, shift) - dot(self.location.pull, shift)
        return GaussianGamma(self.location.recentred(shift), self.shape, self.spread + change)

    def retained(self) -> Array:
        return jnp.minimum(self.location.retained(), self.noise().rate / self.spread)

    def is_finite(self) -> Array:
        return self.location.is_finite() & jnp.isfinite(self.shape) & jnp.isfinite(self.spread)

    def is_proper(self) -> Array:
        scattered = self.noise().rate > 64 * jnp.finfo(self.spread.dtype).eps * self.spread
        return self.location.is_proper() & (self.shape > 0) & scattered

    def divergence(self, second: Self, step: Self) -> Array:
        noise = self.noise().divergence(second.noise(), self._noise_step(second, step))
        return noise + self.location.divergence(second.location, step.location, self.noise().mean())

    def curvature(self, step: Self) -> Array:
        noise = self.noise().curvature(Gamma(step.shape, step.recentred(self.offset()).spread))
        return noise + self.location.curvature(step.location, self.noise().mean())

    def log_ratio(self, second: Self, step: Self) -> Array:
        noise = self.noise().log_ratio(second.noise(), self._noise_step(second, step))
        return noise + self.location.log_ratio(second.location, step.location, second.noise().mean())

    def entropy(self) -> Array:
        noise = self.noise()
        return noise.entropy() + self.location.entropy() - 0.5 * len(self.location.pull) * noise.mean_log()

    def moments(self, origin: Array) -> GaussianGammaMoments:
        return GaussianGammaMoments(self.location.moments(origin), self.noise().moments())


class GaussianMoments(NamedTuple):
    mean: Array
    covariance: Array

    def merged(self, other: Self, share: Array) -> GaussianMoments:
        return self.pooled(other, share, share, share * (1 - share))

    def pooled(self, other: Self, of_mean: Array, of_covariance: Array, of_gap: Array) -> GaussianMoments:
        gap = other.mean - self.mean
        within = (1 - of_covariance) * self.covariance + of_covariance * other.covariance
        return GaussianMoments(self.mean + of_mean * gap, within + of_gap * gap * gap[:, None])

    def log_spread(self) -> Array:
        return 0.5 * matrices.log_determinant(self.covariance)

    def matched(self) -> tuple[Gaussian, Array]:
        precision, origin = matrices.inverse(self.covariance), lax.stop_gradient(self.mean)
        return Gaussian(precision, times(precision, self.mean - origin)), origin


class GaussianGammaMoments(NamedTuple):
    """A merger keeps the mean and the variance of τ, and the means of τ·θ and τ·θ·θᵀ."""

    location: GaussianMoments  # at τ = 1
    noise: GammaMoments

    def merged(self, other: Self, share: Array) -> GaussianGammaMoments:
        noise = self.noise.merged(other.noise, share)
        of_mean = share * other.noise.mean / noise.mean
        of_gap = (1 - share) * self.noise.mean * of_mean
        return GaussianGammaMoments(self.location.pooled(other.location, of_mean, share, of_gap), noise)

    def log_spread(self) -> Array:
        sharpening = 0.5 * len(self.location.mean) * jnp.log(self.noise.mean)
        return self.noise.log_spread() + self.location.log_spread() - sharpening

    def matched(self) -> tuple[GaussianGamma, Array]:
        location, origin = self.location.matched()
        return GaussianGamma(location, *self.noise.matched()[0]), origin


_SCALES = {dist.Normal: "scale", dist.MultivariateNormal: "scale_tril"}
type _Density = Gaussian | GaussianGamma


class Factor(Likelihood):
    """value − loc = target − design·θ, with covariance factor·factorᵀ/τ. Events lie on a first axis."""

    def __init__(self, pairing: Locations, site: Site, trial: Trial) -> None:
        self.pairing, self.site, self.trial = pairing, site, trial
        self.intercept = self._rows(trial.model.value(site["loc"], latents=0))
        self.value = self._rows(trial.value(site)) if site.observed else jnp.zeros_like(self.intercept)
        self.design = self._slopes(site["loc"]) - (0 if site.observed else self._slopes(site.value))
        factor = read(trial, site, _SCALES[site.kind], latents=1)
        self.factor = factor if site.event_shape else factor[None, None]
        self.block = self._source(site["loc"] if site.observed else site.value, pairing.means[0])

    def _rows(self, values: Array) -> Array:
        rows = by_element(values, self.site)
        return rows if self.site.event_shape else rows[None]

    def _slopes(self, slot: Slot) -> Array:
        slopes = self.trial.model.derivative(slot, self.pairing.means, joint=self.pairing.blocks == 1)
        return jax.vmap(self._rows)(slopes)

    def _source(self, slot: Slot, latent: Site) -> Array:
        if self.pairing.blocks == 1:
            return jnp.zeros(self.value.shape[1:], int)
        return by_element(self.trial.model.source(slot, latent), self.site)

    def _reported(self, rows: Array) -> Array:
        return rows if self.site.event_shape else rows[0]

    def _error(self, origin: Array, offset: Array | None) -> Array:
        error = self.value - self.intercept - dot(self.design, origin[:, None])
        return error if offset is None else error - dot(self.design, offset[:, None])

    def _residual(self, origin: Array, offset: Array | None = None) -> Array:
        return solve_lower(self.factor, self._error(origin, offset)[:, None])[:, 0]

    def statistic(self, origin: Array | None) -> _Density:
        assert origin is not None
        design, residual = solve_lower(self.factor, self.design.swapaxes(0, 1)), self._residual(origin)
        location = Gaussian(dot(design[:, None], design[:, :, None]), dot(design, residual[:, None]))
        if self.pairing.noise is None:
            return location
        spread = 0.5 * dot(residual, residual)
        return GaussianGamma(location, jnp.full_like(spread, len(residual) / 2), spread)

    def log_density(self, belief: Belief) -> Array:
        assert belief.origin is not None
        residual = self._residual(belief.origin, belief.density.offset())
        precision = 1.0 if self.pairing.noise is None else belief.density.noise().mean()
        log_scale = sum(jnp.log(self.factor[row, row]) for row in range(len(residual)))
        normaliser = len(residual) * (0.5 * jnp.log(precision) - HALF_LOG_TWO_PI) - log_scale
        return normaliser - 0.5 * precision * dot(residual, residual)

    def log_evidence(self, belief: Belief) -> Array | None:
        if self.pairing.noise or self.site.event_shape:
            return None
        assert belief.origin is not None
        design, error = self.design[:, 0], self._error(belief.origin, belief.density.offset())[0]
        variance = self.factor[0, 0] ** 2 + dot(design, solve(belief.density.precision, design))
        return -0.5 * (error**2 / variance + jnp.log(variance)) - HALF_LOG_TWO_PI

    def prediction(self, belief: Belief) -> Array:
        mean = belief.origin + belief.density.offset()
        return self._reported(self.intercept + dot(self.design, mean[:, None]))

    def prediction_error(self, belief: Belief, value: Array) -> Array:
        assert belief.origin is not None
        error = self._reported(self._error(belief.origin, belief.density.offset()))
        return jnp.where(jnp.isnan(value), jnp.nan, error)

    def prediction_change(
        self, belief: Belief, moved: _Density, added: _Density, dropped: Array | float
    ) -> Array:
        return self._reported(dot(self.design, (moved.offset() - belief.density.offset())[:, None]))

    def findings(self) -> list[Finding]:
        if self.pairing.noise is None or self.pairing.blocks == 1:
            return []
        cause = "A site takes its mean and its variance from different blocks, which is not conjugate"
        factors = self, Factor(self.pairing, self.pairing.means[0], self.trial)
        noise = self.pairing.noise.site
        return [
            (Fault(cause), anywhere(factor._source(factor.site["scale"], noise) != factor.block))
            for factor in factors
        ]


@dataclass(frozen=True)
class Locations(Pairing):
    def __post_init__(self) -> None:
        program, mean_names = self.program, {site.name for site in self.means}
        noise_site = self.noise and self.noise.site
        if noise_site:
            self.require_constant(noise_site)
        for site in program.sites:
            if site is noise_site:
                continue
            if site.kind not in _SCALES:
                raise mismatch(site, self.means[0])
            self.require_constant(site, varying=["loc", _SCALES[site.kind]] if self.noise else ["loc"])
            if self.noise:
                self.noise.require_power(program, site, _SCALES[site.kind], -0.5)
            form = program.forms.get(site["loc"])
            if form and not (form.affine and form.sites <= mean_names):
                raise NotConjugateError(f"the loc of site {site.name!r} is not linear in the Normal latents")
        if self.blocks == 1:
            self._require_one_block()

    def _require_one_block(self) -> None:
        if self.noise and math.prod(self.noise.site.shape) > 1:
            raise NotConjugateError(f"site {self.noise.site.name!r} is not one variance for each mean")
        for site in self.means:
            outer = site.batch_shape[: len(site.batch_shape) - site.joined]
            if math.prod(outer) > 1 and len(site.shape) > len(outer):
                raise NotConjugateError(
                    f"site {site.name!r} is a plate of vectors, whose blocks can't be told apart"
                )

    @cached_property
    def means(self) -> list[Site]:
        return [site for site in self.program.latents if site.kind in _SCALES]

    @cached_property
    def noise(self) -> RateSite | None:
        return next((RateSite(s) for s in self.program.latents if s.kind in PRIORS), None)

    @cached_property
    def blocks(self) -> int:
        """The means are blocks if they are independent, and each observed element reads just one."""
        forms, (first, *others) = self.program.forms, self.means
        separate = (
            not others
            and all(site.kind is dist.Normal for site in (first, *self.evidence))
            and all(site["loc"] in forms and forms[site["loc"]].selective for site in self.evidence)
            and (self.noise is None or self.noise.site.shape == first.shape)
        )
        return math.prod(first.shape) if separate else 1

    @property
    def dimensions(self) -> int:
        """Of each block."""
        return sum(math.prod(site.shape) for site in self.means) // self.blocks

    @property
    def _flat_shape(self) -> float:
        assert self.noise
        return self.noise.flat_shape - self.dimensions / 2

    @property
    def flat_is_improper(self) -> bool:
        observed = self.program.observed
        values = sum(math.prod(site.shape) for site in observed)
        if self.noise is None:
            return values < self.dimensions
        too_little = self._flat_shape + values / 2 <= 0 and not any(site.scaled for site in observed)
        return values <= self.dimensions or too_little

    @property
    def sums_squares(self) -> bool:
        return self.noise is not None

    def prior(self, settings: Trial) -> Belief:
        factors = [Factor(self, site, settings) for site in self.means]

        def about(origin: Array) -> _Density:
            parts = [
                linear_combination((by_element(settings.weight(f.site), f.site), f.statistic(origin)))
                for f in factors
            ]
            if self.blocks == 1:
                parts = jax.tree.map(lambda part: part.sum(axis=-2, keepdims=True), parts)
            return linear_combination(*((1, part) for part in parts))

        # A second pass about the mean keeps a distant prior from swamping its own spread.
        origin = jax.lax.stop_gradient(about(jnp.zeros((self.dimensions, 1, 1))).offset())
        density = about(origin)
        if self.noise and isinstance(density, GaussianGamma):
            shape, rate = self.noise.prior(settings)
            added = density.shape - self.dimensions / 2  # It is zero unless the latents are scaled.
            density = GaussianGamma(density.location, shape + added, density.spread + rate)
        return Belief(density, origin)

    def flat(self, like: _Density) -> _Density:
        zero = jax.tree.map(jnp.zeros_like, like)
        return zero._replace(shape=zero.shape + self._flat_shape) if self.noise else zero

    def likelihood(self, site: Site, trial: Trial) -> Likelihood:
        return Factor(self, site, trial)

    def summary(self, belief: Belief, site: Site, statistic: Statistic) -> Array:
        density = belief.density
        if self.noise and site is self.noise.site:
            return self.noise.summary(density.noise(), statistic)
        if statistic != "sd":
            values = belief.origin + density.offset()
        elif self.noise:
            # Multiplying by an infinite mean variance instead would make every gradient NaN.
            shape, rate = density.noise()
            values = jnp.sqrt(where_above(shape, 1, rate * variances(density.location.precision)))
        else:
            values = jnp.sqrt(variances(density.precision))
        return self.part_of(values, site)

    def part_of(self, values: Array, site: Site) -> Array:
        """One site's elements, from a value for each element of all the means."""
        start = sum(math.prod(other.shape) for other in self.means[: self.means.index(site)])
        return flatten(values)[start : start + math.prod(site.shape)]

    def entropy(self, density: _Density) -> Array:
        if self.noise and isinstance(density, GaussianGamma):
            return density.entropy() + self.noise.entropy_change(density.noise())
        return density.entropy()

    @property
    def lines(self) -> int | None:
        return 1 if self.dimensions == 1 and not self.noise else None

    def log_density_at_mode(self, density: Gaussian, other: Gaussian) -> Array:
        return density.log_density(other.offset())
