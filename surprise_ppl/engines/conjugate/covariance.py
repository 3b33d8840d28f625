"""A Gaussian belief held as its mean and covariance: a linear step, and Bayes' rule one value at a time.

Arrays have their matrix axes first, and end in the axes (blocks, sequences).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.conjugate.exact import ILL_CONDITIONED, OVERFLOW, least_retained
from surprise_ppl.engines.conjugate.family import Belief, by_element, in_site_shape
from surprise_ppl.engines.conjugate.gaussian import Factor, Locations
from surprise_ppl.engines.interface import (
    BELIEF,
    LEARN,
    POSTERIOR,
    Blend,
    Forgetting,
    Learn,
    Needs,
    Statistic,
)
from surprise_ppl.model.functions import Query
from surprise_ppl.model.trial import Finding, Trial
from surprise_ppl.numerics import matrices
from surprise_ppl.numerics.arrays import anywhere, held, sum_of_products
from surprise_ppl.numerics.matrices import product
from surprise_ppl.numerics.special import HALF_LOG_TWO_PI, log_gap

_MOST_ROWS = 16  # Each observed value's update is written out.
_ONE_LOG = 4  # A logarithm is slow, and the product of so few variance ratios does not overflow.
_SAME = 1e-12  # Two beliefs that differ by this share of their width differ by rounding.
_OF_MOMENTS = {"summary", "counted", "prediction", "prediction_error", "prediction_change", "retention_power"}


class Spread(NamedTuple):
    """A Gaussian whose mean is its belief's origin plus `centre`."""

    centre: Array
    covariance: Array

    def offset(self) -> Array:
        return self.centre


class Transition(NamedTuple):
    """Given θ, the result is Normal(shift + slope·θ, noise)."""

    shift: Array
    slope: Array
    noise: Array

    def applied(self, belief: Belief) -> Belief:
        """m ← shift + slope·m and P ← slope·P·slopeᵀ + noise, with the origin moved to the new mean."""
        (offset, covariance), columns = belief.density, self.slope.swapaxes(0, 1)
        assert belief.origin is not None
        # The two parts of the mean are kept apart, so a random walk far from zero loses no digits.
        large, small = held(
            (
                sum_of_products(columns, belief.origin[:, None]),
                sum_of_products(columns, offset[:, None]) + self.shift,
            )
        )
        origin = jax.lax.stop_gradient(large + small)
        spread = held(product(held(product(self.slope, covariance)), columns) + self.noise)
        return Belief(Spread((large - origin) + small, spread), origin)


@dataclass(frozen=True)
class MomentFilter:
    pairing: Locations
    transition: Callable[[Trial], Transition]
    prior: Belief

    @staticmethod
    def suits(pairing: Locations, needs: Needs) -> bool:
        """Whether it can answer every query."""
        program = pairing.program
        rows = sum(math.prod(site.shape) for site in program.observed)
        known = {Query(LEARN, POSTERIOR), Query("log_evidence", ("belief",))}
        known |= {Query("divergence", ("posterior", "belief"))} if rows == 1 else set()
        plain = not (program.trial_locals or any(site.scaled for site in program.observed))
        asked = all(query in known or query.name in _OF_MOMENTS for query in needs.queries)
        return bool(program.states) and pairing.blocks == 1 and rows <= _MOST_ROWS and plain and asked

    @staticmethod
    def same(first: Belief, second: Belief) -> Array:
        assert first.origin is not None and second.origin is not None
        one, other = first.density, second.density
        sd = jnp.sqrt(matrices.diagonal(one.covariance))
        rounding = 4 * jnp.finfo(sd.dtype).eps * jnp.abs(first.origin)
        near = jnp.abs((first.origin - second.origin) + (one.centre - other.centre)) <= _SAME * sd + rounding
        return ~anywhere(~(near & (jnp.abs(one.covariance - other.covariance) <= _SAME * sd * sd[:, None])))

    def predict(self, belief: Belief, forgetting: Forgetting, trial: Trial) -> Belief:
        return self.transition(trial).applied(belief)

    def condition_on(self, belief: Belief, trial: Trial, learn: Learn) -> MomentConditioning:
        return MomentConditioning(self.pairing, belief, trial)

    def summary(self, belief: Belief, site: str, statistic: Statistic) -> Array:
        (latent,) = (latent for latent in self.pairing.means if latent.name == site)
        centre, covariance = belief.density
        values = jnp.sqrt(matrices.diagonal(covariance)) if statistic == "sd" else belief.origin + centre
        return self.pairing.part_of(values, latent).reshape(*latent.shape, -1)


class _Row(NamedTuple):
    """One observed value, scaled to noise of variance 1: error = design·(θ − origin) + noise."""

    design: Array
    error: Array
    log_scale: Array
    counted: Array


def _rows(factor: Factor, origin: Array) -> list[_Row]:
    """The site's values, made independent by the inverse of its Cholesky factor."""
    lower, site = factor.factor, factor.site
    inverse = matrices.solve_lower(lower, jnp.broadcast_to(jnp.eye(len(lower))[..., None, None], lower.shape))
    design = product(inverse, factor.design.swapaxes(0, 1))
    error = factor.value - factor.intercept - sum_of_products(factor.design, origin[:, None])
    error = held(sum_of_products(inverse.swapaxes(0, 1), held(error)[:, None]))
    counted = (by_element(factor.trial.weight(site), site) != 0) & factor.trial.observed
    log_scale = jnp.log(matrices.diagonal(lower))
    return [
        _Row(*(part[..., at : at + 1, :] for part in (design[row], error[row], log_scale[row], counted)))
        for at in range(len(counted))
        for row in range(len(lower))
    ]


class MomentConditioning:
    """The belief with one trial's likelihood, under Bayes' rule."""

    def __init__(self, pairing: Locations, belief: Belief, trial: Trial) -> None:
        assert belief.origin is not None
        self.before, self.trial, self.improper = belief, trial, jnp.asarray(False)
        factors = [Factor(pairing, site, trial) for site in trial.program.observed]
        self._first, (centre, covariance) = factors[0], belief.density
        rows = [row for factor in factors for row in _rows(factor, belief.origin)]
        least, lost, log_evidence, widenings = least_retained(), jnp.asarray(False), jnp.zeros(()), []
        for design, error, log_scale, counted in rows:
            reach = held(sum_of_products(covariance, design[:, None]))
            explained = held(sum_of_products(design, reach))
            share = held(counted / (1 + explained))
            gain, error = held((reach * share, error - sum_of_products(design, centre)))
            # Joseph's form, (I − Kh)·P·(I − Kh)ᵀ + KKᵀ, stays accurate for a belief far wider than the noise.
            half = held(covariance - gain[:, None] * reach)
            after = held(
                half - held(sum_of_products(half.swapaxes(0, 1), design[:, None]) - gain)[:, None] * gain
            )
            wide, narrow = matrices.diagonal(covariance), matrices.diagonal(after)
            lost |= least * ((1 - gain * design) ** 2 + jnp.finfo(wide.dtype).eps) * wide > narrow
            lost |= least * design**2 * wide * share > 1
            log_evidence -= 0.5 * error**2 * share + counted * (log_scale + HALF_LOG_TWO_PI)
            widenings.append(1 + counted * explained)
            centre, covariance = centre + gain * error, after
        for at in range(0, len(rows), _ONE_LOG):
            log_evidence -= 0.5 * jnp.log(math.prod(widenings[at : at + _ONE_LOG]))
        self._after, self._log_evidence, self._lost = Spread(centre, covariance), log_evidence[0], lost
        self._last_row = explained[0], share[0], error[0]

    def log_evidence(self, under: str = "belief") -> Array:
        return self._log_evidence

    def divergence(self, first: Blend, second: Blend) -> Array:
        """KL(posterior ‖ belief), where a trial has one value."""
        explained, share, error = self._last_row
        return 0.5 * (
            log_gap(-explained / (1 + explained), 1 / (1 + explained)) + explained * (error * share) ** 2
        )

    def prediction(self, blend: Blend = BELIEF) -> Array:
        return in_site_shape(self._first.prediction(self.before), self._first.site)

    def prediction_error(self) -> Array:
        site = self._first.site
        return in_site_shape(
            self._first.prediction_error(self.before, by_element(self.trial.outcome(site), site)), site
        )

    def prediction_change(self, blend: Blend) -> Array:
        change = self._first.prediction_change(self.before, self._after, self._after, 0)  # type: ignore[arg-type]
        return in_site_shape(change, self._first.site)

    def next_belief(self, blend: Blend) -> Belief:
        return self.before._replace(density=self._after)

    def findings(self, blend: Blend) -> list[Finding]:
        finite = jnp.isfinite(self._after.centre + matrices.diagonal(self._after.covariance))
        return [(OVERFLOW, anywhere(~finite)), (ILL_CONDITIONED, anywhere(self._lost))]
