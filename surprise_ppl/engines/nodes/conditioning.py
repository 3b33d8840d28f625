"""A belief as values on nodes, with one trial's likelihood. Every quantity is a sum over the nodes."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import (
    BELIEF,
    POSTERIOR,
    PRIOR,
    SCALED_LIKELIHOOD,
    Blend,
    Needs,
    Statistic,
)
from surprise_ppl.engines.nodes.history import Regimes, Shares, Steps
from surprise_ppl.engines.nodes.space import Space, choices_of, density_of, floored, is_ruled_out
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import cheap_total, linear_combination, one_hot, select, total
from surprise_ppl.numerics.circle import wrapped
from surprise_ppl.numerics.special import divergence_terms

# An integrand with more than this share per unit at the rim grows there, or does not fall.
CLEARLY_DIVERGENT = 2e-3


class Nodes(NamedTuple):
    """All but `position` have the axes (rows, columns, islands)."""

    position: Array  # coordinates first
    log_volume: Array  # the quadrature weight, on the sites as the model declares them
    log_prior: Array
    rim: Array  # at the edge of the nodes' reach, 1/width; elsewhere 0


class Ceilings(NamedTuple):
    """Bounds on the log densities beside each node, which exceed their values where a peak is hidden."""

    belief: Array
    prior: Array
    steepness: Array  # (axes, boxes, 1), which says along which axis the prior's peaks are hidden


class NodeBelief(NamedTuple):
    nodes: Nodes
    log_density: Array  # not normalised
    history: Any  # A History, Regimes or Steps.
    layout: Any  # how the engine placed the nodes
    ceilings: Ceilings | None = None  # kept by the grid

    def shares(self) -> Shares:
        """Under a hazard, `log_density` leaves the pending hazards out. These multiply it and the prior."""
        parts = self.log_density, self.nodes.log_prior
        wholes = (jnp.exp(weighted(self.nodes, part).log_normaliser) for part in parts)
        return Shares(*(share / whole for share, whole in zip(self.history.pending, wholes, strict=True)))

    def log_present(self, ceiling: bool = False) -> Array:
        """The log density, or its ceiling, with any pending hazards applied."""
        own, prior = (
            self.ceilings[:2] if ceiling and self.ceilings else (self.log_density, self.nodes.log_prior)
        )
        return (
            floored(self.shares().log_mixture(own, prior))
            if isinstance(self.history, Regimes | Steps)
            else own
        )


class Weighted(NamedTuple):
    """A density, normalised on the nodes."""

    log_density: Array
    mass: Array
    log_normaliser: Array


def integral(values: Array) -> Array:
    """The sum over the two node axes. Axes before them are kept."""
    return total(total(jnp.moveaxis(values, (-3, -2), (0, 1))))


def weighted(nodes: Nodes, log_density: Array) -> Weighted:
    log_mass = log_density + nodes.log_volume
    peak = jax.lax.stop_gradient(jax.lax.optimization_barrier(log_mass).max(axis=0).max(axis=0))
    mass = jnp.exp(log_mass - peak)
    whole = integral(mass)
    log_normaliser = peak + jnp.log(whole)
    return Weighted(log_density - log_normaliser, mass * (1 / whole), log_normaliser)


def times(mass: Array, values: Array) -> Array:
    """Values may have overflowed where there is no mass."""
    return mass * jnp.where(mass > 0, values, 0)


def root(variance: Array) -> Array:
    """The square root, with a finite slope at 0."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def marginal(mass: Array, sites: Sequence[Site], site: Site) -> Array:
    """A site's probabilities, as (*shape, choices, last), from masses on the sites' joint values."""
    choices, start = choices_of(sites), len(choices_of(sites[: sites.index(site)]))
    parts = []
    for at in range(start, start + math.prod(site.shape)):
        part = mass.reshape(math.prod(choices[:at]), choices[at], -1, mass.shape[-1])
        parts.append(cheap_total(cheap_total(part).swapaxes(0, 1)))
    return jnp.stack(parts).reshape(*site.shape, *parts[0].shape)


def discrete_summary(trial: Trial, site: Site, probabilities: Array, statistic: Statistic) -> Array:
    if statistic == "probabilities":
        return probabilities
    values = trial.model.value(density_of(site)["values"]).astype(float)
    if statistic == "mode":
        return values[0] + probabilities.argmax(axis=-2)  # The values are consecutive.
    mean = cheap_total(jnp.moveaxis(probabilities * values, -2, 0))
    if statistic == "mean":
        return mean
    return root(cheap_total(jnp.moveaxis(probabilities * (values - mean[..., None, :]) ** 2, -2, 0)))


def rim_tolerance(like: Array) -> float:
    return 4e-7 if like.dtype.itemsize == 8 else 1e-3


def rim_share(nodes: Nodes, integrand: Array) -> Array:
    """About how much of the integral lies beyond the nodes' reach."""
    size = jnp.abs(jax.lax.stop_gradient(integrand))
    return integral(size * nodes.rim) / jnp.maximum(integral(size), jnp.finfo(size.dtype).tiny)


def expectation(nodes: Nodes, mass: Array, values: Array) -> Array:
    """Infinite if the integral diverges, and NaN if it converges too slowly to tell."""
    integrand = times(mass, values)
    result, share = integral(integrand), rim_share(nodes, integrand)
    one_signed = jnp.abs(result) > 0.99 * integral(jnp.abs(integrand))
    beyond = jnp.where(
        (share > CLEARLY_DIVERGENT) & one_signed, jnp.inf * jnp.sign(jax.lax.stop_gradient(result)), jnp.nan
    )
    return jnp.where(share > rim_tolerance(mass), beyond, result)


def circular_moments(mass: Array, angles: Array, period: Array, low: Array) -> tuple[Array, Array]:
    """The mean direction and the circular sd, in the angles' unit. `mass` need not sum to one."""
    per_unit = 2 * jnp.pi / period
    radians = angles * per_unit[..., None, None, :]
    cosine, sine = integral(times(mass, jnp.cos(radians))), integral(times(mass, jnp.sin(radians)))
    # Islands are averaged later, so they must all lie on the same side of the cut.
    pooled = jnp.arctan2(
        *jax.lax.stop_gradient((sine.mean(axis=-1, keepdims=True), cosine.mean(axis=-1, keepdims=True)))
    )
    length = jnp.hypot(cosine, sine)
    has_direction = length > 1e-7
    direction = jnp.where(has_direction, jnp.arctan2(sine, jnp.where(has_direction, cosine, 1)), pooled)
    # A uniform belief has no direction; it is given the middle of the range.
    centre = jnp.where(has_direction, wrapped(pooled / per_unit, period, low), low + period / 2)
    mean = centre + wrapped(direction - pooled, 2 * jnp.pi, -jnp.pi) / per_unit
    shortfall = integral(times(mass, 2 * jnp.sin((radians - direction[..., None, None, :]) / 2) ** 2))
    sd = jnp.sqrt(-2 * jnp.log1p(-jnp.where(has_direction, shortfall, 0.5))) / per_unit
    return mean, jnp.where(has_direction, sd, jnp.inf)


PRIOR_POSTERIOR = Blend(prior=1, likelihood=1)
DIVERGENT = Fault(
    "A divergence between the belief and the scaled likelihood is infinite, or too nearly so to compute, "
    'because the tails of one are too heavy for the other. Use reference="prior", or a prior whose tails '
    "match the likelihood's. Beside a Normal prior, a Student-t needs more than 2 degrees of freedom",
    improper=True,
)
_NAN_DENSITY = Fault(
    "The model's density is NaN for values of the latent that the belief allows. Keep every distribution's "
    "parameters valid over the prior's whole support: scales positive, and probabilities from 0 to 1"
)
CONTRADICTED = Fault(
    "The model's constant observations and factors have probability zero under its prior. Check their values"
)
IMPOSSIBLE = Fault(
    "The observation has probability zero under the belief. Check the data, or give the model a lapse rate"
)


def densities_used(needs: Needs) -> list[Blend]:
    """Besides the one that the rule moves to."""
    return [
        BELIEF,
        POSTERIOR,
        *[SCALED_LIKELIHOOD] * needs.scaled_likelihood,
        *[PRIOR, PRIOR_POSTERIOR] * needs.prior,
    ]


class _Factors(NamedTuple):
    """The log densities of which every blend is made."""

    belief: Array
    prior: Array
    scaled: Array
    likelihood: Array

    def blended(self, blend: Blend) -> Array:
        return linear_combination(
            *zip((blend.belief, blend.prior, blend.reference, blend.surplus), self, strict=True)
        )


class NodeConditioning:
    def __init__(
        self,
        space: Space,
        needs: Needs,
        belief: NodeBelief,
        trial: Trial,
        log_likelihood: Array,
        improper: Array,
        found: Sequence[Finding] = (),
        likelihood_ceiling: Array | None = None,
    ) -> None:
        self.before, self.nodes, self.improper = belief, belief.nodes, improper
        self.space, self._needs, self.trial, self._found = space, needs, trial, found
        self._site = space.program.observed[0]
        self._invalid = jnp.isnan(log_likelihood)
        self._log_likelihood = floored(log_likelihood)
        self._known: dict[Blend, Weighted] = {}
        self._factors = self._log_factors(belief.log_present(), self.nodes.log_prior, self._log_likelihood)
        if belief.ceilings and likelihood_ceiling is not None:
            self._ceilings = self._log_factors(
                belief.log_present(ceiling=True), belief.ceilings.prior, floored(likelihood_ceiling)
            )
        self.density(BELIEF)  # It is cached now, since a later request could come from inside a loop.

    def _log_factors(self, belief: Array, prior: Array, likelihood: Array) -> _Factors:
        scaled = likelihood + (prior if self._needs.reference == "prior" else 0)
        return _Factors(
            belief, prior, jnp.where(self.trial.observed & ~self.improper, scaled, belief), likelihood
        )

    def ceiling(self, blend: Blend) -> Array:
        """The ceiling of the blend's normalised log density."""
        return jax.lax.stop_gradient(self._ceilings.blended(blend) - self.density(blend).log_normaliser)

    def density(self, blend: Blend) -> Weighted:
        fixed = all(isinstance(weight, int | float) for weight in blend)
        if fixed and blend in self._known:
            return self._known[blend]
        result = weighted(self.nodes, self._factors.blended(blend))
        if fixed:
            self._known[blend] = result
        return result

    @cached_property
    def unmixed(self) -> list[Weighted]:
        """The belief's `log_density` and its posterior, whatever share the pending hazards leave them."""
        if not self._needs.mixes:
            return [self.density(BELIEF), self.density(POSTERIOR)]
        return [weighted(self.nodes, self.before.log_density + added) for added in (0, self._log_likelihood)]

    def log_evidence(self, under: str = "belief") -> Array:
        if under == "last" and self._needs.mixes:
            belief, posterior = self.unmixed
            stayed = posterior.log_normaliser - belief.log_normaliser
            return self.before.history.settled.log_mixture(stayed, self.log_evidence("prior"))
        alone, joint = (PRIOR, PRIOR_POSTERIOR) if under == "prior" else (BELIEF, POSTERIOR)
        return self.density(joint).log_normaliser - self.density(alone).log_normaliser

    def log_predictive(self, blend: Blend, trial: Trial) -> Array:
        return self.joined(blend, trial).log_normaliser

    def joined(self, blend: Blend, trial: Trial) -> Weighted:
        """The blend times another trial's likelihood."""
        log_likelihood = floored(self.space.log_likelihood(trial, self.nodes.position)[0])
        return weighted(self.nodes, self.density(blend).log_density + log_likelihood)

    def shift(self, blend: Blend) -> Array:
        return self.divergence(blend, BELIEF)

    def divergence(self, first: Blend, second: Blend) -> Array:
        p, q = self.density(first), self.density(second)
        ratio = jnp.where(p.mass + q.mass > 0, q.log_density - p.log_density, 0)
        terms = divergence_terms(p.mass, q.mass, ratio)
        excluded = integral(jnp.where(is_ruled_out(ratio), p.mass, 0)) > self._negligible_mass
        return jnp.where(excluded, jnp.inf, integral(jnp.where(is_ruled_out(ratio), q.mass, terms)))

    @property
    def _negligible_mass(self) -> float:
        """Among hypotheses any mass counts. Far out on a continuum, a zero may only be an overflow."""
        return 1e-9 if self.space.extents else 0.0

    def curvature(self, point: Blend) -> Array:
        mass = self.density(point).mass
        direction = self._factors.scaled - self._factors.belief
        deviation = direction - integral(times(mass, direction))
        return integral(times(mass, deviation) * deviation)

    def _by_case(self, name: str) -> tuple[Array, Array]:
        """A property of the observation in each case and at each node, and the cases' probabilities."""
        space, position = self.space, self.nodes.position
        values = space.value(self.trial, density_of(self._site)[name], position, bool(space.locals))
        if not space.locals:
            return values[None], jnp.ones(())
        shares = space.case_shares(self.trial, position, given_outcome=False)
        return values, jnp.expand_dims(shares, range(1, values.ndim - 3))

    @cached_property
    def means(self) -> Array:
        """The observation's mean at each node."""
        values, shares = self._by_case("mean")
        return total(times(shares, values))

    @cached_property
    def case_shares(self) -> Array:
        """Each case's probability at each node, given the outcome."""
        return self.space.case_shares(self.trial, self.nodes.position, given_outcome=True)

    def local_summary(self, site: str, statistic: Statistic) -> Array:
        (local,) = (local for local in self.space.locals if local.name == site)
        of_cases = integral(self.density(POSTERIOR).mass * self.case_shares)
        return discrete_summary(self.trial, local, marginal(of_cases, self.space.locals, local), statistic)

    def _circle(self) -> tuple[Array, Array] | None:
        density = density_of(self._site)
        if density.get("period") is None:
            return None
        return self.trial.model.value(density["period"]), self.trial.model.value(density["low"])

    def prediction(self, blend: Blend) -> Array:
        mass = self.density(blend).mass
        if circle := self._circle():
            (angles, shares), (resultants, _) = self._by_case("mean"), self._by_case("resultant")
            weights = times(mass * shares, resultants)  # The cases count as further rows of nodes.
            return circular_moments(jnp.concatenate(weights, -3), jnp.concatenate(angles, -3), *circle)[0]
        return expectation(self.nodes, mass, self.means)

    def outcome(self) -> Array:
        value = self.trial.outcome(self._site)
        shape = self.space.program.graph.shape(density_of(self._site)["mean"])
        if shape == self._site.shape:
            return value
        return jnp.moveaxis(jnp.where(jnp.isnan(value), jnp.nan, one_hot(value, shape[-1])), 0, -2)

    def prediction_error(self) -> Array:
        return self._gap(self.outcome(), self.prediction(BELIEF))

    def prediction_change(self, blend: Blend) -> Array:
        return self._gap(self.prediction(blend), self.prediction(BELIEF))

    def _gap(self, first: Array, second: Array) -> Array:
        circle = self._circle()
        return wrapped(first - second, circle[0], -circle[0] / 2) if circle else first - second

    def effective_sample_size(self, blend: Blend) -> Array:
        """Over all islands together."""
        used = [
            *map(self.density, [*densities_used(self._needs), blend]),
            *self.unmixed * self._needs.mixes,
        ]
        return jnp.stack([(1 / integral(density.mass**2)).sum() for density in used]).min()[None]

    def next_belief(self, blend: Blend) -> NodeBelief:
        before, trial, moves = self.before, self.trial, self.trial.observed
        if isinstance(before.history, Steps):  # It records every trial, and so settles the hazard on each.
            blend, moves = select(trial.observed, blend, BELIEF), jnp.ones_like(moves)
        density = self.density(blend)
        level = jax.lax.stop_gradient(density.log_normaliser)
        powers = blend._replace(prior=blend.prior + (self._needs.reference == "prior") * blend.reference)
        history: Any = before.history
        if isinstance(history, Regimes):
            reached = ~is_ruled_out(self.nodes.log_prior + self.nodes.log_volume)
            ratio = jnp.where(reached, jax.lax.stop_gradient(density.log_density - self.nodes.log_prior), 0)
            history = history.extended(trial, before.shares(), level, ratio.max(axis=(0, 1)))
        elif isinstance(history, Steps):
            history = history.extended(trial, before.shares(), level, powers)
        else:
            history = history.extended(trial, level, powers)
        log_density = jnp.where(moves, floored(density.log_density), before.log_density)
        if ceilings := before.ceilings:
            ceilings = ceilings._replace(
                belief=jnp.where(moves, floored(self.ceiling(blend)), ceilings.belief)
            )
        return before._replace(log_density=log_density, history=history, ceilings=ceilings)

    def findings(self, blend: Blend) -> list[Finding]:
        invalid = integral(jnp.where(self._invalid, self.density(BELIEF).mass, 0)) > 1e-6
        impossible = is_ruled_out(self.log_evidence())
        own = [(_NAN_DENSITY, invalid.any()[None]), (IMPOSSIBLE, impossible.any()[None])]
        if self.space.program.conditions:
            own.insert(0, (CONTRADICTED, is_ruled_out(self.density(BELIEF).log_normaliser).any()[None]))
        return [*own, *self._found]
