"""A batch's measures from draws that the user supplies.

Draws of the posterior replace NUTS's, after a check that they are of this model and these data. Draws of the
prior are the belief itself, which then has no density, so the measures come from importance sampling.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import softmax
from scipy.stats import ks_2samp

from surprise_ppl.errors import InputError, listed
from surprise_ppl.sampling.batch import Question, UnavailableError, tail_doubts
from surprise_ppl.sampling.estimates import (
    FEWEST_POINTS,
    LEAST_OVERLAP,
    Estimate,
    bridge,
    log_densities,
    reweighting_divergence,
    standard_error,
)
from surprise_ppl.sampling.from_density import FromDensity
from surprise_ppl.sampling.nuts import (
    FEWEST_DRAWS,
    FEWEST_EFFECTIVE,
    Draws,
    Effort,
    doubts_about,
    effective_size,
)
from surprise_ppl.sampling.peaks import Gaussian, Mixture
from surprise_ppl.sampling.space import Density, Space, Traced

_PROPOSALS = 16_384
_SAMPLE_DIMS = ("chain", "draw", "sample")
_SUSPECT_Z = 5.0
_GROSS_MISFIT = 0.2
_FOREIGN = (
    "The `posterior` draws are not of this model given `data` (and `given`, if any): {finding}. "
    "Pass the draws fitted to exactly these data, or leave `posterior` out."
)
_MOST_FOR_ENTROPY, _MOST_FOR_MARGINAL = 4, 2  # coordinates
_SIGNIFICANCE = 1e-3
_BELIEF = "belief"
_CURE = "State the belief as the model's prior, with any earlier data as `given`."


class Supplied(NamedTuple):
    role: str
    values: dict[str, np.ndarray]  # with one axis of draws, chain after chain
    shape: tuple[int, int]  # (chains, draws)
    stats: dict[str, np.ndarray]

    @classmethod
    def of(cls, role: str, given: Any, space: Space) -> Supplied:
        given, stats = _group(role, given)
        if not isinstance(given, Mapping):
            raise InputError(
                f"`{role}` must be a dict of draws by site, or an ArviZ DataTree, not {type(given).__name__}."
            )
        # A posterior's discrete sites are summed out, so they need no draws.
        needed = [name for name in space.latents if role == "prior" or name not in space.named("discrete")]
        if lacking := [name for name in needed if name not in given]:
            raise InputError(
                f"`{role}` has no draws of the latent {listed(lacking)}. It has {listed(given)}."
            )
        arrays = {name: _by_chain(role, name, given[name], space) for name in needed}
        shapes = {name: (array.shape[0], array.shape[1]) for name, array in arrays.items()}
        if len(set(shapes.values())) > 1:
            raise InputError(f"The sites of `{role}` have unequal numbers of (chains, draws): {shapes}.")
        values = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
        return cls(role, values, next(iter(shapes.values()), (1, 1)), stats)

    def on(self, space: Space) -> Draws:
        count = self.shape[0] * self.shape[1]
        discrete = {name: table[np.zeros(count, int)] for name, table in space.configurations.items()}
        points = space.points({**self.values, **discrete})
        if np.isnan(points).any():
            row, column = np.argwhere(np.isnan(points))[0]
            raise InputError(
                f"Draw {row} of `{self.role}` is outside the support of site '{space.owners[column]}'."
            )
        return Draws(points.reshape(*self.shape, -1), self.stats)


def _group(role: str, given: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """A tree without a prior group is an earlier fit, whose posterior is the belief."""
    if not isinstance(given, xr.DataTree):
        return given, {}
    if not given.children:
        return given.to_dataset(), {}
    name = role if role in given.children else "posterior"
    if name not in given.children:
        raise InputError(f"`{role}` has no group {role!r}. It has {listed(given.children)}.")
    stats = given.children.get("sample_stats") if name == "posterior" else None
    if stats is None or "diverging" not in stats:
        return given[name].to_dataset(), {}
    return given[name].to_dataset(), {"diverging": np.asarray(stats["diverging"])}


def _by_chain(role: str, name: str, given: Any, space: Space) -> np.ndarray:
    shape, kind = space.latents[name].shape, space.latents[name].kind
    if isinstance(given, xr.DataArray):
        given = given.transpose(*_SAMPLE_DIMS, ..., missing_dims="ignore")
    try:
        array = np.asarray(given, float)
    except TypeError, ValueError:
        raise InputError(f"The draws of {name!r} in `{role}` must be an array of numbers.") from None
    leading = array.ndim - len(shape)
    if leading not in (1, 2) or array.shape[leading:] != shape:
        raise InputError(
            f"Site {name!r} has shape {shape}, so its draws in `{role}` must have that shape after (draws,) "
            f"or (chains, draws), not {array.shape}."
        )
    array = array[None] if leading == 1 else array
    if array.shape[1] < FEWEST_DRAWS:
        raise InputError(
            f"`{role}` has {array.shape[1]} draws of {name!r} in a chain. Give {FEWEST_DRAWS} or more."
        )
    if not np.isfinite(array).all():
        chain, draw = np.argwhere(~np.isfinite(array))[0][:2]
        raise InputError(f"Draw {draw} of chain {chain} of {name!r} in `{role}` is not a finite number.")
    return array.astype(int) if kind == "discrete" else array


def from_density(question: Question, effort: Effort, posterior: Supplied | None) -> FromDensity:
    """The model's own answers, with any supplied draws of the posterior in place of NUTS's."""
    answers = FromDensity(question, effort)
    if posterior and (space := answers.space).size:
        density, draws = answers.posterior.density, answers.posterior.adopt(posterior.on(space))
        _require_every_peak(answers.posterior.landscape.mixture, density, draws, effort.rng("shares"))
        answers.doubts += _misfit_doubts(density, draws, space, effort.rng("misfit"))
        answers.description = "bridge sampling, with the supplied draws of the posterior"
    return answers


def _require_every_peak(peaks: Mixture, density: Density, draws: Draws, rng: np.random.Generator) -> None:
    """Chains that stay in one peak pass every local check. So each peak's share is compared with its mass."""
    if len(peaks.weights) == 1:
        return
    proposed = peaks.draw(_PROPOSALS, rng)
    weights, shares = (
        softmax(density.log(proposed) - peaks.log(proposed)),
        softmax(peaks.log_joint(proposed), axis=1),
    )
    masses = weights @ shares
    held = softmax(peaks.log_joint(draws.points), axis=-1)
    errors = np.sqrt(np.square(weights) @ np.square(shares - masses) + masses / len(draws.rows))
    # Chains that each stay in their own peak have a large standard error, which must not excuse them.
    errors = np.hypot(errors, np.minimum(standard_error(held), 0.02))
    held = held.mean(axis=(0, 1))
    if (z := (masses - held) / errors).max() > _SUSPECT_Z:
        raise InputError(
            f"The posterior has several peaks, and the `posterior` draws weigh them wrongly: a peak with "
            f"{masses[z.argmax()]:.1%} of the mass has {held[z.argmax()]:.1%} of the draws. "
            "Leave `posterior` out."
        )


def _misfit_doubts(density: Density, draws: Draws, space: Space, rng: np.random.Generator) -> list[str]:
    """Stein's identities, E[∇log p] = 0 and E[z·∇log p] = −1, hold only for draws of p."""
    if not np.isfinite(logs := density.log(draws.rows)).all():
        raise InputError(
            _FOREIGN.format(finding=f"draw {np.isfinite(logs).argmin()} makes the data impossible")
        )
    fit = Gaussian.fitted(draws.rows)
    if not np.isfinite(density.log(fit.draw(len(logs), rng))).all():
        return []  # the identities fail where a density ends at a cliff
    scores = density.gradients(draws.rows) @ fit.factor
    spreads = 1 + fit.whitened(draws.rows) * scores
    tests = np.hstack([scores, spreads, spreads.mean(axis=1, keepdims=True)]).reshape(
        *draws.points.shape[:2], -1
    )
    misfits = np.abs(tests.mean(axis=(0, 1)))
    with np.errstate(all="ignore"):
        z = np.nan_to_num(misfits / standard_error(tests))
    worst = z.argmax()
    if z[worst] < _SUSPECT_Z:
        return []
    feature = "location" if worst < space.size else "spread"
    site = f" at site '{space.owners[worst % space.size]}'" if worst < 2 * space.size else ""
    finding = f"their {feature}{site} is off by {z[worst]:.0f} standard errors"
    if misfits[worst] > _GROSS_MISFIT:
        raise InputError(_FOREIGN.format(finding=finding))
    return [f"The `posterior` draws may not be of this model and data: {finding}."]


def from_prior_draws(
    question: Question, effort: Effort, prior: Supplied, posterior: Supplied | None
) -> FromPriorDraws | FromDensity:
    """If the draws don't reach the data, the model's own prior stands in, provided that they match it."""
    answers = FromPriorDraws(question, effort, prior, posterior)
    if answers.overlap >= FEWEST_EFFECTIVE:
        return answers
    finding = (
        f"The `prior` draws overlap poorly with the posterior: in effect {answers.overlap:.0f} reach it."
    )
    if _match_declared_prior(question, effort, prior):
        declared = from_density(question, effort, posterior)
        declared.doubts.append(
            f"{finding} They can't be told from the model's own prior, so its density is used."
        )
        return declared
    if answers.overlap < LEAST_OVERLAP:
        raise InputError(f"{finding} No number can be trusted. Give many more draws. Or: {_CURE}")
    answers.doubts.append(f"{finding} The standard errors may be too small. Give more draws.")
    return answers


class FromPriorDraws:
    def __init__(
        self, question: Question, effort: Effort, prior: Supplied, posterior: Supplied | None
    ) -> None:
        self._question, self._effort, self._prior = question, effort, prior
        self.doubts = self._doubts_about(_BELIEF, prior)
        self._logs = self._log_likelihoods(prior)
        self.overlap = 0.0
        if np.isneginf(self._logs).all():
            return
        self._evidence = Estimate.log_mean_exp(_BELIEF, self._logs)
        self._weights = np.exp(self._logs - self._evidence.value)
        self.overlap = self._weights.size / np.square(self._weights).mean()
        counted = np.where(self._weights > 0, self._logs, 0)
        fit = float((self._weights * counted).mean())
        self._fit = Estimate(fit, {_BELIEF: self._weights * (counted - fit)})
        self.description = "importance sampling from the supplied draws of the belief"
        if posterior:
            self._bridge_to(posterior)

    def _bridge_to(self, posterior: Supplied) -> None:
        logs = self._log_likelihoods(posterior)
        fit = Estimate.mean("posterior", logs)
        gap = fit - self._fit
        if not np.isfinite(fit.value) or (
            self.overlap >= FEWEST_EFFECTIVE and abs(gap.value) > _SUSPECT_Z * gap.se + 1e-9
        ):
            finding = (
                f"their mean log likelihood is {gap.value:+.3g} from that of the reweighted `prior` draws"
            )
            raise InputError(_FOREIGN.format(finding=finding))
        self.doubts += self._doubts_about("posterior", posterior)
        self._fit, (self._evidence, overlap) = fit, bridge(("posterior", logs), (_BELIEF, self._logs))
        self.overlap = overlap if self._question.sites is None else min(overlap, self.overlap)
        self.description = "bridge sampling between the supplied draws of the belief and of the posterior"

    def _log_likelihoods(self, draws: Supplied) -> np.ndarray:
        if lacking := self._question.space.latents.keys() - draws.values.keys():
            raise InputError(f"With `prior` draws, `posterior` needs draws of {lacking.pop()!r} too.")
        example = {name: rows[0] for name, rows in draws.values.items()}
        logs = Traced.of(self._question.data.log_likelihood, example).each(draws.values)
        if (invalid := np.isnan(logs) | np.isposinf(logs)).any():
            raise InputError(
                f"The likelihood is not a number at draw {invalid.argmax()} of `{draws.role}`. "
                "Is that draw outside its site's support?"
            )
        return logs.reshape(draws.shape)

    @staticmethod
    def _doubts_about(name: str, draws: Supplied) -> list[str]:
        columns = [values.reshape(*draws.shape, -1) for values in draws.values.values()]
        owners = np.repeat(list(draws.values), [part.shape[-1] for part in columns])
        return doubts_about(name, Draws(np.concatenate(columns, axis=-1), draws.stats), owners)

    def estimate(self, output: str) -> Estimate:
        if output == "shannon":
            return -self._evidence
        if output == "log_bayes_factor":
            return Estimate(0.0)
        if self._question.is_marginal:
            return self._marginal(output)
        if output == "bayesian":
            return self._fit - self._evidence
        if output == "confidence_corrected" and self._question.reference == "flat":
            return self._to_scaled_likelihood()
        return self._mean(-self._logs) + self._evidence

    def _mean(self, ratios: np.ndarray) -> Estimate:
        mean = Estimate.mean(_BELIEF, ratios.reshape(self._prior.shape))
        self.doubts += tail_doubts(mean, _BELIEF)
        return mean

    @cached_property
    def _declared(self) -> FromDensity:
        return FromDensity(self._question, self._effort)

    def _points(self, need: str, sites: list[str], most: int) -> np.ndarray:
        """The unconstrained coordinates of these sites, if there are few enough to estimate a density."""
        space = self._question.space
        kept = np.isin(space.owners, sites)
        if space.named("discrete") or kept.sum() > most or self._logs.size < FEWEST_POINTS:
            raise UnavailableError(
                f"{need} needs the belief's density, which `prior` draws give only for up to {most} "
                f"continuous dimensions, and from {FEWEST_POINTS} draws. {_CURE}"
            )
        try:
            return self._prior.on(self._declared.space).rows[:, kept]
        except InputError as outside:
            raise UnavailableError(f"{need} is defined on the model's supports. {outside}") from None

    def _marginal(self, output: str) -> Estimate:
        if output != "bayesian":
            raise UnavailableError(f"{output} about chosen `sites` can't be had from `prior` draws. {_CURE}")
        points = self._points(
            "Surprise about chosen `sites`", list(self._question.sites or ()), _MOST_FOR_MARGINAL
        )
        return reweighting_divergence(_BELIEF, points, self._weights)

    def _to_scaled_likelihood(self) -> Estimate:
        points = self._points("confidence_corrected", list(self._question.space.latents), _MOST_FOR_ENTROPY)
        logs, bias = log_densities(points, self._effort.rng("entropy"))
        if not np.isfinite(logs).all():
            raise UnavailableError(f"Many `prior` draws are equal, so the belief has no entropy. {_CURE}")
        scaled = self._declared.scaled_likelihood(Draws(points[None], {}))
        estimate = (
            self._mean(logs - scaled.density.log(points)) + scaled.log_normaliser + Estimate(0.0, bias=bias)
        )
        self.doubts += scaled.doubts
        return estimate


def _match_declared_prior(question: Question, effort: Effort, prior: Supplied) -> bool:
    """Kolmogorov–Smirnov tests of each coordinate, and of the log prior, which sees their dependence."""
    if question.space.named("discrete") or not question.space.can_draw:
        return False
    declared = FromDensity(question, effort)
    points = declared.space.points(prior.values)
    if np.isnan(points).any():
        return False
    step = max(1, round(len(points) / effective_size(points.reshape(*prior.shape, -1)).min()))
    samples = [
        np.column_stack([rows, declared.belief.density.log(rows)])
        for rows in (points[::step], declared.belief.draws.rows)
    ]
    chances = ks_2samp(*samples, method="asymp").pvalue
    return bool(chances.min() * len(chances) > _SIGNIFICANCE)
