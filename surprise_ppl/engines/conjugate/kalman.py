"""The Kalman filter: the conjugate Gaussian engine, with a linear step before each trial.

The belief is one Gaussian over the states and the fixed latents, so every rule and measure of that engine
applies. Where only Bayes' rule and the moments are asked for, it is held as a covariance, which needs no
matrix to be factored.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import block_diag

from surprise_ppl.engines.conjugate.change_points import MixtureEngine
from surprise_ppl.engines.conjugate.covariance import MomentFilter, Spread, Transition
from surprise_ppl.engines.conjugate.exact import (
    ILL_CONDITIONED,
    ConjugateConditioning,
    ConjugateEngine,
    ConjugateFilter,
    is_ill_conditioned,
)
from surprise_ppl.engines.conjugate.family import Belief, Likelihood, NotConjugateError
from surprise_ppl.engines.conjugate.gaussian import Factor, Gaussian, Locations
from surprise_ppl.engines.interface import (
    LOCAL,
    MIX,
    POSTERIOR,
    Blend,
    Cost,
    Learn,
    Needs,
    Statistic,
    block_refusal,
    step_local_refusal,
)
from surprise_ppl.model.functions import Query
from surprise_ppl.model.graph import Slot, apply_at_zero
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics import matrices
from surprise_ppl.numerics.arrays import anywhere, flatten
from surprise_ppl.numerics.matrices import dot, product
from surprise_ppl.numerics.special import HALF_LOG_TWO_PI

_NORMAL = (dist.Normal, dist.MultivariateNormal)
_ELEMENTWISE = {"latent", "add", "add_any", "sub", "mul", "div", "neg", "select_n", "convert_element_type"}
_CERTAIN = Fault(
    "The step leaves the belief with no spread in some direction, or with more than floating point can hold. "
    "Give every state that forgets its last value a step of positive scale"
)


def kalman_engine(program: Program, choice: Any, queries: frozenset[Query]) -> KalmanEngine | str:
    """The engine for a rule that asks these queries, or why the model is not linear and Gaussian."""
    try:
        pairing = Linear(program)
    except NotConjugateError as reason:
        return str(reason)
    mix = next((query for query in queries if query.name == MIX), None)
    return KalmanMixtureEngine(pairing, queries, *mix.about) if mix else KalmanEngine(pairing, queries)


def _centre(site: Site) -> str:
    return "v" if site.kind is dist.Delta else "loc"


def _size(sites: Sequence[Site]) -> int:
    return sum(math.prod(site.shape) for site in sites)


@dataclass(frozen=True)
class Linear(Locations):
    """Every site is Gaussian, with a mean that is affine in the others and a spread that is free of them."""

    def __post_init__(self) -> None:
        program = self.program
        for site in program.sites:
            if not (site.kind in _NORMAL or (site.kind is dist.Delta and site.role == "state")):
                raise NotConjugateError(f"{site.described} is not Gaussian")
            self.require_constant(site, varying=[_centre(site)])
            if (form := program.forms.get(site[_centre(site)])) and not form.affine:
                raise NotConjugateError(f"the mean of {site.described} is not linear in the latents")
            if site.scaled and site in program.observed and program.trial_locals:
                raise NotConjugateError(f"{site.described} is scaled, beside a local")
        if program.entanglement:
            raise NotConjugateError(program.entanglement)

    @cached_property
    def means(self) -> list[Site]:
        return list(self.program.latents)

    @cached_property
    def blocks(self) -> int:
        """Blocks stay independent if each steps from its own last value."""
        program, first = self.program, self.means[0]
        if program.locals or program.last_of(first).kind is not dist.Normal:
            return 1
        graph = program.graph
        for step in graph.needed_for([first[_centre(first)]], given=[program.last_of(first).name])[0]:
            shapes = {graph.shape(slot) for slot in (*step.inputs, *step.outputs) if slot in program.forms}
            reshapes = step.name in ("broadcast_in_dim", "reshape")
            if shapes and not (len(shapes) == 1 and (reshapes or step.name in _ELEMENTWISE)):
                return 1
        return super().blocks

    @cached_property
    def joined_blocks(self) -> str | None:
        """A site whose blocks the rules should treat apart, although the belief holds them as one."""
        return None if self.blocks > 1 else self.program.site_of_blocks

    def prior(self, settings: Trial) -> Belief:
        return _Initial(self.program, self.blocks).prior(settings)

    def transition(self, trial: Trial) -> Transition:
        program, first = self.program, self.means[0]
        lasts = [program.last_of(site) for site in self.means]
        if self.blocks == 1:
            return conditional(trial, lasts, program.step_sites, self.means)
        shift = flatten(trial.model.value(first["loc"], latents=0))
        slope = flatten(trial.model.derivative(first["loc"], lasts, joint=False))
        scale = trial.model.per_sequence(
            lambda known: program.graph.evaluate([first["scale"]], known, {}, apply_at_zero)[0]
        )
        return Transition(shift[None], slope[None, None], flatten(scale)[None, None] ** 2)


@dataclass(frozen=True)
class _Initial(Locations):
    """The same latents before the first step, whose sites make the prior."""

    blocks: int

    def __post_init__(self) -> None:
        pass

    @cached_property
    def means(self) -> list[Site]:
        return [self.program.last_of(site) for site in self.program.latents]


def conditional(
    trial: Trial, given: Sequence[Site], drawn: Sequence[Site], reported: Sequence[Site]
) -> Transition:
    """The Gaussian of the `reported` sites given others, with the `drawn` sites integrated out.

    Each drawn site is its mean plus noise, so all of them are affine in the given sites and the noises.
    """
    graph = trial.program.graph

    def split(vector: Array, sites: Sequence[Site]) -> dict[str, Array]:
        starts = [_size(sites[:at]) for at in range(len(sites))]
        return {
            site.name: vector[start : start + _size([site])].reshape(site.shape)
            for site, start in zip(sites, starts, strict=True)
        }

    def of_sequence(known: Mapping[Slot, Any]) -> tuple[Array, ...]:
        def values(point: Array, noise: Array) -> Array:
            sites, noises = split(point, given), split(noise, drawn)
            for site in drawn:
                (mean,) = graph.evaluate([site[_centre(site)]], known, sites, apply_at_zero)
                sites[site.name] = mean + noises[site.name]
            return jnp.concatenate([sites[site.name].ravel() for site in reported])

        def covariance(site: Site) -> Array:
            if site.kind is dist.Delta:
                return jnp.zeros((_size([site]),) * 2)
            name, slot = next(one for one in site.parameters if one[0] != "loc")
            (spread,) = graph.evaluate([slot], known, {}, apply_at_zero)
            if name == "scale":
                return jnp.diag(spread.ravel() ** 2)
            each = spread.reshape(-1, *spread.shape[-2:])
            return block_diag(*(each if name == "covariance_matrix" else each @ each.mT))

        zeros = jnp.zeros(_size(given)), jnp.zeros(_size(drawn))
        return values(*zeros), *jax.jacfwd(values, (0, 1))(*zeros), block_diag(*map(covariance, drawn))

    shift, slope, loading, noise = (part[..., None, :] for part in trial.model.per_sequence(of_sequence))
    return Transition(shift, slope, product(product(loading, noise), loading.swapaxes(0, 1)))


class _Marginal(Factor):
    """All of a trial's observed sites as one element, with the locals integrated out.

    It predicts the first of them. A value that was not observed has a row of zeros.
    """

    def __init__(self, pairing: Linear, trial: Trial) -> None:
        program = trial.program
        sites, locals_ = program.observed, program.trial_locals
        super().__init__(pairing, sites[0], trial)
        joint = conditional(trial, pairing.means, locals_ + sites, sites + locals_)
        rows, first = _size(sites), _size(sites[:1])
        self.joint, self.block = joint, self.block[:1]
        self.intercept = self._rows(joint.shift[:first].reshape(*sites[0].shape, -1))
        self.design = jax.vmap(self._rows)(
            joint.slope[:first].swapaxes(0, 1).reshape(-1, *sites[0].shape, joint.slope.shape[-1])
        )
        outcome = jnp.concatenate([flatten(trial.outcome(site)) for site in sites])[:, None]
        self._counted = counted = ~jnp.isnan(outcome)
        self._target = jnp.where(counted, outcome, 0) - joint.shift[:rows]
        identity = jnp.eye(rows)[..., None, None]
        self._lower = matrices.cholesky(
            jnp.where(counted & counted[:, None], joint.noise[:rows, :rows], identity)
        )
        self.whitened_design = self.whitened(joint.slope[:rows])

    def whitened(self, columns: Array) -> Array:
        return matrices.solve_lower(self._lower, jnp.where(self._counted[:, None], columns, 0))

    def residual(self, origin: Array, offset: Array | None = None) -> Array:
        slope = self.joint.slope[: len(self._target)].swapaxes(0, 1)
        error = self._target - dot(slope, origin[:, None])
        return self.whitened((error if offset is None else error - dot(slope, offset[:, None]))[:, None])[
            :, 0
        ]

    def statistic(self, origin: Array | None) -> Gaussian:
        assert origin is not None
        design = self.whitened_design
        return Gaussian(product(design.swapaxes(0, 1), design), dot(design, self.residual(origin)[:, None]))

    def log_density(self, belief: Belief) -> Array:
        assert belief.origin is not None
        residual = self.residual(belief.origin, belief.density.offset())
        scales = matrices.diagonal(self._lower)
        return -(0.5 * residual**2 + jnp.log(scales) + HALF_LOG_TWO_PI * self._counted).sum(axis=0)

    def log_evidence(self, belief: Belief) -> None:
        return None


def _as_spread(belief: Belief) -> Belief:
    density = belief.density
    return belief._replace(density=Spread(density.offset(), matrices.inverse(density.precision)))


class KalmanConditioning(ConjugateConditioning):
    _pairing: Linear

    def _parts(self, counted: Array | bool) -> tuple[list[Likelihood], list[Array]]:
        if not self._pairing.program.trial_locals:
            return super()._parts(counted)
        return [_Marginal(self._pairing, self.trial)], [jnp.asarray(counted, float)[None]]

    def local_summary(self, site: str, statistic: Statistic) -> Array:
        """A local is Gaussian given the latents and the data, with a mean that is affine in the latents."""
        program, posterior = self._pairing.program, self._belief._replace(density=self._density(POSTERIOR))
        (local,) = (one for one in program.locals if one.name == site)
        given = self._given_trial if local in program.trial_locals else self._given_step
        mean, slope, variance = given(local, posterior)
        if statistic == "sd":
            spread = product(slope, matrices.inverse(posterior.density.precision))
            mean = jnp.sqrt(jnp.maximum(variance + (spread * slope).sum(axis=1), 0))
        return mean.reshape(*local.shape, -1)

    def _given_trial(self, local: Site, posterior: Belief) -> tuple[Array, Array, Array]:
        """The local's mean at the posterior's, its slope in the latents, and the variance that is left."""
        program, (marginal,) = self._pairing.program, self._likelihoods
        assert isinstance(marginal, _Marginal) and posterior.origin is not None
        rows, (shift, slope, noise) = _size(program.observed), marginal.joint
        start = rows + _size(program.trial_locals[: program.trial_locals.index(local)])
        own, offset = slice(start, start + _size([local])), posterior.density.offset()
        shared = marginal.whitened(noise[:rows, own])
        mean = shift[own] + (slope[own] * (posterior.origin + offset)).sum(axis=1)
        mean += dot(shared, marginal.residual(posterior.origin, offset)[:, None])
        left = matrices.diagonal(noise[own, own]) - dot(shared, shared)
        return mean, slope[own] - product(shared.swapaxes(0, 1), marginal.whitened_design), left

    def _given_step(self, local: Site, posterior: Belief) -> tuple[Array, Array, Array]:
        program, means, belief = self._pairing.program, self._pairing.means, self._belief.density
        lasts, own = [program.last_of(site) for site in means], slice(_size([local]))
        shift, _, noise = conditional(self.trial, lasts, program.step_sites, [local, *means])
        shared = noise[own, own.stop :]
        slope = product(shared, belief.precision)
        mean = shift[own] + (slope * (posterior.density.offset() - belief.offset())).sum(axis=1)
        return mean, slope, matrices.diagonal(noise[own, own]) - (slope * shared).sum(axis=1)

    def findings(self, blend: Blend) -> list[Finding]:
        """A step can spoil the belief on a missing trial too."""
        density = self.before.density
        certain = anywhere(~(density.is_finite() & (matrices.diagonal(density.precision) > 0)))
        return [(_CERTAIN, certain), (ILL_CONDITIONED, is_ill_conditioned(density)), *super().findings(blend)]


@dataclass(frozen=True)
class KalmanFilter(ConjugateFilter):
    pairing: Linear

    def stepped(self, belief: Belief, trial: Trial) -> Belief:
        if not self.pairing.program.states:
            return belief
        (offset, covariance), origin = self.pairing.transition(trial).applied(_as_spread(belief))
        precision = matrices.inverse(covariance)
        return Belief(Gaussian(precision, matrices.times(precision, offset)), origin)

    def condition_on(self, belief: Belief, trial: Trial, learn: Learn | None = None) -> KalmanConditioning:
        return KalmanConditioning(self.pairing, self.prior, self.reference, belief, trial)


@dataclass(frozen=True)
class KalmanEngine(ConjugateEngine):
    pairing: Linear
    of_rule: frozenset[Query]

    @property
    def description(self) -> str:
        blocks = f", in {self.pairing.blocks} independent blocks" if self.pairing.blocks > 1 else ""
        return f"the Kalman filter in {self.pairing.dimensions} dimension(s){blocks}"

    def cost(self, needs: Needs) -> Cost:
        cost, size = super().cost(needs), self.pairing.dimensions
        return cost._replace(held=self.pairing.blocks * size * (size + 2), hoists=True)

    def refusal(self, query: Query) -> str | None:
        program = self.pairing.program
        for site in program.step_sites:
            if query.name == LOCAL and query.about[1] == site.name and program.parents(site):
                return f"site {site.name!r} both reads a latent and feeds a step. Make it an sp.state"
        return block_refusal(self.pairing.joined_blocks, query) or step_local_refusal(
            program, query, self.of_rule
        )

    def start(self, settings: Trial, needs: Needs, seed: Array) -> Any:
        prior = super().start(settings, needs, seed).prior
        if MomentFilter.suits(self.pairing, needs):
            return MomentFilter(self.pairing, self.pairing.transition, _as_spread(prior))
        return KalmanFilter(self.pairing, prior, needs.reference)

    def same(self, first: Belief, second: Belief) -> Array:
        return (
            MomentFilter.same(first, second)
            if isinstance(first.density, Spread)
            else super().same(first, second)
        )


@dataclass(frozen=True)
class KalmanMixtureEngine(MixtureEngine, KalmanEngine):
    """Under a hazard, each component of the mixture takes the step."""
