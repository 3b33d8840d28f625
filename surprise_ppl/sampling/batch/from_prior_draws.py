"""The measures when the belief is known only by its draws."""

from functools import cached_property

import numpy as np
from scipy.stats import ks_2samp

from surprise_ppl.errors import InputError
from surprise_ppl.sampling.batch.from_density import FromDensity
from surprise_ppl.sampling.batch.question import Question, UnavailableError, tail_doubts
from surprise_ppl.sampling.batch.supplied import FOREIGN, SUSPECT_Z, Supplied
from surprise_ppl.sampling.montecarlo.bridge import LEAST_OVERLAP, bridge
from surprise_ppl.sampling.montecarlo.doubts import FEWEST_EFFECTIVE, doubts_about
from surprise_ppl.sampling.montecarlo.estimates import Estimate, effective_size
from surprise_ppl.sampling.montecarlo.neighbours import FEWEST_POINTS, log_densities, reweighting_divergence
from surprise_ppl.sampling.montecarlo.nuts import Draws, Effort
from surprise_ppl.sampling.montecarlo.traced import Traced

_MOST_FOR_ENTROPY, _MOST_FOR_MARGINAL = 4, 2  # coordinates
_SIGNIFICANCE = 1e-3
_BELIEF = "belief"
_CURE = "State the belief as the model's prior, with any earlier data as `given`."


def from_prior_draws(
    question: Question, effort: Effort, prior: Supplied, posterior: Supplied | None
) -> FromPriorDraws | FromDensity:
    """Where the draws don't reach the data, only a density can answer: the model's, if they match it."""
    answers = FromPriorDraws(question, effort, prior, posterior)
    if answers.overlap >= FEWEST_EFFECTIVE:
        return answers
    finding = (
        f"The `prior` draws overlap poorly with the posterior: in effect {answers.overlap:.0f} reach it."
    )
    if _match_declared_prior(question, effort, prior):
        declared = FromDensity(question, effort, posterior)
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
            self.overlap >= FEWEST_EFFECTIVE and abs(gap.value) > SUSPECT_Z * gap.se + 1e-9
        ):
            finding = (
                f"their mean log likelihood is {gap.value:+.3g} from that of the reweighted `prior` draws"
            )
            raise InputError(FOREIGN.format(finding=finding))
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
