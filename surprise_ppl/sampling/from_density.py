"""A batch's measures when the belief is the model's own, so that every density can be evaluated.

Each measure compares two products of the prior, the likelihood of `given` and the likelihood of `data`.
NUTS samples each product, and bridge sampling normalises it.
"""

import functools
import math
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.sites import log_density
from surprise_ppl.sampling.batch import Question, UnavailableError, improper, tail_doubts
from surprise_ppl.sampling.estimates import LEAST_OVERLAP, Estimate, Kept, Marginal, log_normaliser, marginal
from surprise_ppl.sampling.nuts import FEWEST_EFFECTIVE, Draws, Effort, doubts_about, sample
from surprise_ppl.sampling.peaks import Landscape, climb, find_peaks
from surprise_ppl.sampling.space import Density, Space, State

_PRIOR_SURPLUS = 4  # The prior's draws cost little, and the likelihood varies most over them.
_MOST_DIVERGENT = 0.01
_THINNING = 2  # A marginal costs an integral at each draw.
_GREATEST_BIAS = 0.02
_STRETCHES = 9
_REAL_REACH = 1e10  # Beyond this many widths, rounding would pass for a fall.
_LOG_REACH = 30.0  # A logarithm or a logit is pushed this far.
_LEAST_FALL = 0.1  # The mass must fall by this many nats from one stretch to the next.


class Factors(NamedTuple):
    """Which of the prior and the two likelihoods a density is the product of."""

    prior: bool = False
    given: bool = False
    data: bool = False


def _posterior_density(question: Question, space: Space) -> Density:
    """Its terms are each site's log prior and log Jacobian, the conditions, and the two log likelihoods."""

    def terms(state: State) -> Array:
        priors = [log_density(state.sites[name]) for name in space.latents]
        given = question.given.log_likelihood(state.values) if question.given else 0.0
        data = sum(log_density(state.sites[site.name]) for site in question.data.program.observed)
        conditions = sum((log_density(state.sites[name]) for name in space.conditions), 0.0)
        return jnp.stack([*priors, *state.log_jacobians.values(), conditions, given, data])

    return space.density(terms, np.ones(2 * len(space.latents) + len(Factors._fields)))


def _product(density: Density, factors: Factors, sites: np.ndarray) -> Density:
    """The product of some of the density's terms. `sites` flags the latent sites whose own terms count."""
    return density._replace(powers=np.array([*sites * factors.prior, *sites, *factors], float))


class Sampled:
    """One product of factors. It is sampled and normalised when that is first needed."""

    def __init__(self, name: str, factors: Factors, space: Space, whole: Density, effort: Effort) -> None:
        self.name, self._space, self._effort = name, space, effort
        self.density = _product(whole, factors, np.ones(len(space.latents)))
        self.is_prior = factors == Factors(prior=True) and space.normalised
        self.doubts: list[str] = []

    @cached_property
    def landscape(self) -> Landscape:
        return find_peaks(self.density, self._space, self._effort.rng(f"{self.name} peaks"))

    @cached_property
    def draws(self) -> Draws:
        space, effort, rng = self._space, self._effort, self._effort.rng(self.name)
        if not space.size:
            return Draws(np.zeros((1, 1, 0)), {})
        if self.is_prior:
            return Draws(space.scattered(rng, _PRIOR_SURPLUS * effort.chains * effort.draws)[None], {})
        return self._checked(sample(self.density, self.landscape.mixture, effort, rng))

    def adopt(self, draws: Draws) -> Draws:
        """Take a user's draws in place of NUTS's."""
        rng = self._effort.rng(f"{self.name} peaks")
        self.landscape = find_peaks(self.density, self._space, rng, rng.choice(draws.rows, 8))
        self.draws = self._checked(draws)
        return draws

    def _checked(self, draws: Draws) -> Draws:
        self.doubts += doubts_about(self.name, draws, self._space.owners)
        return draws

    @cached_property
    def log_normaliser(self) -> Estimate:
        if self.is_prior:
            return Estimate(0.0)
        if not self._space.size:
            estimate = Estimate(self.density.log(self.draws.rows).item())
        else:
            rng = self._effort.rng(f"{self.name} bridge")
            estimate, overlap = log_normaliser(
                self.name, self.density, self.draws, self.landscape.mixture, rng
            )
            doubt = (
                f"The {self.name} overlaps poorly with its Gaussian fit (by {overlap:.0f} draws), so "
                "its normaliser is uncertain. Take more draws, or reparameterise the model."
            )
            if overlap < LEAST_OVERLAP:
                raise UnavailableError(doubt)
            if overlap < FEWEST_EFFECTIVE:
                self.doubts.append(doubt)
        if not np.isfinite(estimate.value):
            raise InputError(f"The {self.name} has no mass that could be found: the data seem impossible.")
        return estimate


class FromDensity:
    def __init__(self, question: Question, effort: Effort) -> None:
        self._question, self._effort = question, effort
        self.space = question.space.rotated(
            functools.partial(_posterior_density, question), effort.rng("circles")
        )
        self._whole = _posterior_density(question, self.space)
        self._known: dict[Factors, Sampled] = {}
        earlier = question.given is not None
        self.belief = self._sampled("belief", Factors(prior=True, given=earlier))
        self.posterior = self._sampled("posterior", Factors(prior=True, given=earlier, data=True))
        self.doubts: list[str] = []
        self.description = "bridge sampling, with NUTS draws of the posterior"
        if not self.space.size:
            self.description = "every configuration of the discrete sites is enumerated"

    def _sampled(self, name: str, factors: Factors) -> Sampled:
        return self._known.setdefault(factors, Sampled(name, factors, self.space, self._whole, self._effort))

    def estimate(self, output: str) -> Estimate:
        belief, posterior = self._proper(self.belief), self.posterior
        used = [belief, posterior]
        if output == "shannon":
            estimate = belief.log_normaliser - posterior.log_normaliser
        elif output == "log_bayes_factor":
            prior = self._proper(self._sampled("prior", Factors(prior=True)))
            alone = self._sampled("posterior of `data` alone", Factors(prior=True, data=True))
            estimate = self.estimate("shannon") + alone.log_normaliser - prior.log_normaliser
            used += [prior, alone]
        else:
            if output == "confidence_corrected":
                used[1] = self.scaled_likelihood(posterior.draws)
            first, second = used[::-1] if output == "bayesian" else used
            estimate, doubts = divergence(first, second, self.space, self._question.sites, self._effort)
            self.doubts += doubts
        self.doubts += [doubt for one in used for doubt in one.doubts]
        return estimate

    def _proper(self, belief: Sampled) -> Sampled:
        if not self.space.normalised and (
            site := unbounded_site(belief.density, self.space, self.posterior.draws)
        ):
            raise InputError(
                f"The {belief.name} is improper at site {site!r}, so nothing has a probability under it. "
                "Give the site a proper prior, or pass enough earlier data as `given`."
            )
        return belief

    def scaled_likelihood(self, near: Draws) -> Sampled:
        """`near` are draws at which the likelihood is not negligible."""
        question = self._question
        if question.reference == "flat" or question.given:
            self._require_every_block_read(near)
        if question.reference == "prior":
            self._proper(self._sampled("prior", Factors(prior=True)))
            return self._sampled("scaled likelihood", Factors(prior=True, data=True))
        scaled = self._sampled("scaled likelihood", Factors(data=True))
        if site := unbounded_site(scaled.density, self.space, near):
            raise improper(site)
        # Chains that drift off are the sign of a ridge that the probe lost.
        diverging = np.mean(scaled.draws.stats.get("diverging", 0))
        if diverging > _MOST_DIVERGENT or len(scaled.doubts) > bool(diverging):
            raise UnavailableError(
                f"The scaled likelihood may be improper under the flat reference. {scaled.doubts[-1]} "
                'Or use reference="prior".'
            )
        return scaled

    def _require_every_block_read(self, near: Draws) -> None:
        """The measure concerns only the independent blocks that are read. Draws can't leave others out."""
        program, space = self._question.data.program, self.space
        if not space.size or any(slot in program.forms for s in program.latents for _, slot in s.parameters):
            return
        likelihood = _product(self._whole, Factors(data=True), np.zeros(len(space.latents)))
        is_read = (likelihood.gradients(near.rows[:: len(near.rows) // 16]) != 0).any(axis=0)
        for site in program.latents:
            blocks = is_read[space.owners == site.name].reshape(math.prod(site.batch_shape), -1).any(axis=1)
            if blocks.any() and not blocks.all():
                raise UnavailableError(
                    f"`data` say nothing of some elements of site {site.name!r}, and confidence_corrected "
                    "from draws can't leave those out. Declare only the elements that the batch reads."
                )


def divergence(
    first: Sampled, second: Sampled, space: Space, sites: Collection[str] | None, effort: Effort
) -> tuple[Estimate, list[str]]:
    """KL(first ‖ second), and any doubts about it. Discrete sites are summed over exactly."""
    sites = list(sites or space.latents)
    kept = Kept(np.isin(space.owners, sites), space.groups(sites))
    points, source = first.draws.points, first.name
    if not kept.coordinates.all():
        points, source = (
            points[:, :: _THINNING * (4 if first.is_prior else 1)],
            f"{first.name} of {listed(sites)}",
        )
    rows = points.reshape(points.shape[0] * points.shape[1], space.size)
    own, other = (_marginal(one, space, sites, kept, rows, effort) for one in (first, second))

    shares = softmax(own.logs, axis=1)
    with np.errstate(invalid="ignore"):
        ratios = np.where(shares > 0, shares * (own.logs - other.logs), 0).sum(axis=1)
    mean = Estimate.mean(source, ratios.reshape(points.shape[:2]))
    bias = float((shares * (own.corrections + other.corrections)).sum(axis=1).mean())
    # A narrow bump in the log ratio looks like a heavy tail, until it is climbed.
    is_bump = (
        space.size and space.may_hide_peaks and _is_bounded(first, second, rows[np.argsort(ratios)[-8:]])
    )
    # Under the posterior the log ratio is a log likelihood, whose tail is always light.
    doubts = [] if is_bump or first.name == "posterior" else tail_doubts(mean, source)
    if bias > _GREATEST_BIAS:
        doubts.append(
            f"The sites other than {listed(sites)} could not be integrated out accurately, so the divergence "
            "may be biased. Reparameterise them; for a hierarchy, try the non-centred form."
        )
    return mean + Estimate(0.0, bias=bias) - first.log_normaliser + second.log_normaliser, doubts


def _is_bounded(first: Sampled, second: Sampled, points: np.ndarray) -> bool:
    """Whether log(first/second) has a maximum not far above its values at these points."""
    ratio = first.density._replace(powers=first.density.powers - second.density.powers)
    configurations = first.density.log_joint(points).argmax(axis=1)
    highest, summits = ratio.log(points, configurations).max(), climb(ratio, points, configurations)
    return bool(summits.settled.all() and summits.logs.max() - highest < 100 + abs(highest))


def _marginal(
    of: Sampled, space: Space, sites: list[str], kept: Kept, points: np.ndarray, effort: Effort
) -> Marginal:
    if kept.coordinates.all():
        logs = kept.summed(of.density.log_joint(points))
        return Marginal(logs, np.zeros_like(logs))
    shuffled = np.where(kept.coordinates, points, points[::-1])
    before, after = space.values(points), space.values(shuffled)
    if moved := [name for name in sites if not np.allclose(before[name], after[name], rtol=1e-12, atol=0)]:
        raise InputError(
            f"The support of {listed(moved)} depends on another latent site. Add that to `sites`."
        )
    if of.is_prior:
        # Sites that have no parents among the others carry their own marginal.
        own = _product(of.density, Factors(prior=True), np.isin(list(space.latents), sites))
        logs = own.log_joint(points)
        first = np.unique(kept.groups, return_index=True)[1]
        if np.allclose(logs[:, first][:, kept.groups], own.log_joint(shuffled), rtol=1e-12):
            return Marginal(logs[:, first], np.zeros((len(points), len(first))))
    peaks = of.landscape.peaks if space.may_hide_peaks else []
    return marginal(of.density, of.draws.rows, peaks, points, kept, effort.rng(f"{of.name} marginal"))


def unbounded_site(density: Density, space: Space, near: Draws) -> str | None:
    """A site along which the integral diverges, if there is one. `near` are draws of a similar density.

    Each coordinate in turn is pushed far out, both ways, while the others follow the ridge. The mass in each
    stretch, by Laplace's method, must still be falling at the farthest point. This is a check, not a proof.
    """
    size = space.size
    if not size:
        return None
    peak = climb(density, near.rows[[density.log(near.rows).argmax()]])
    widths = np.minimum(1 / np.linalg.norm(peak.precision_factors[0], axis=1), 1e5 * near.rows.std(axis=0))
    is_real = np.isin(space.owners, space.named("real"))
    farthest = np.where(is_real, _REAL_REACH * widths, _LOG_REACH)
    reaches = np.geomspace(np.minimum(widths, farthest / _LOG_REACH), farthest, _STRETCHES)

    pushed, signs = np.tile(np.arange(size), 2), np.repeat([1, -1], size)
    free = np.arange(size) != pushed[:, None]
    paths, points = np.arange(2 * size), np.repeat(peak.points, 2 * size, axis=0)
    last, falling = np.full(2 * size, np.inf), np.ones(2 * size, bool)
    for reach in reaches[:, pushed]:
        points[paths, pushed] = peak.points[0, pushed] + signs * reach
        points, logs, factors, _ = climb(density, points, free=free, steps=60)
        masses = logs - (np.log(np.diagonal(factors, axis1=1, axis2=2)) * free).sum(axis=1) + np.log(reach)
        known = np.isfinite(masses)
        falling[known], last[known] = masses[known] < last[known] - _LEAST_FALL, masses[known]
    return None if falling.all() else str(space.owners[pushed[falling.argmin()]])
