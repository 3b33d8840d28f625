"""The rules and the outputs, from their definitions. A belief is a list of independent blocks."""

from typing import Any, NamedTuple

import numpy as np

from tests.oracle.arithmetic import NEGLIGIBLE, mp
from tests.oracle.distributions import product


class Trial(NamedTuple):
    likelihood: Any
    block: int | None = 0  # None if it is not known which block the trial concerns

    @property
    def observed(self):
        return self.block is not None and not any(map(mp.isnan, np.ravel(self.likelihood.outcome)))


def _exactly(value):
    return value


def posterior(belief, likelihood):
    return product(type(belief), (1, belief), (1, likelihood))


def between(start, end, share):
    return product(type(start), (1 - share, start), (share, end))


def scaled_likelihood(prior, likelihood, reference):
    return product(type(prior), (1, likelihood), (int(reference == "prior"), prior))


def log_evidence(belief, likelihood):
    """Bayes' theorem, solved for the evidence. It holds at any θ."""
    updated = posterior(belief, likelihood)
    theta = updated.point()
    return likelihood.log(theta) + belief.log_density(theta) - updated.log_density(theta)


def smile_gamma(belief, target, m, hold=_exactly):
    """The γ at which KL(q_γ ‖ belief) / B_max = mS / (1 + mS)."""
    surprise, farthest = belief.kl(target), target.kl(belief)
    if m == 0 or surprise < NEGLIGIBLE:
        return mp.zero
    bound = farthest if m == mp.inf else hold(farthest * m * surprise / (1 + m * surprise))
    if bound >= farthest:
        return mp.one

    # In log odds, both γ and 1 − γ come out to full relative precision.
    def gap(log_odds):
        moved = between(belief, target, mp.sigmoid(log_odds)).kl(belief)
        return mp.log(moved / (farthest - moved) * (farthest - bound) / bound)

    near = mp.zero
    side = mp.sign(gap(near))
    if not side:
        return mp.sigmoid(near)
    while mp.sign(gap(far := near - 4 * side)) == side:
        near = far
    return mp.sigmoid(mp.findroot(gap, (near, far), solver="anderson", tol=1e-35, maxsteps=200))


def run(priors, sites, trials, rule, parameter=None, reference="flat", hold=_exactly):
    """A dict of outputs for each trial, without those that the trial leaves undefined.

    `hold` stands for storing a block between trials, SMiLe's bound, or a log evidence on which γ depends.
    """
    priors = [hold(prior) for prior in priors]
    blocks, rows = priors, []
    for trial in trials:
        if rule == "Leaky":
            blocks = [hold(between(p, block, parameter)) for p, block in zip(priors, blocks, strict=True)]
        row = _describe(blocks, sites, "_before")
        if trial.block is not None:
            row["prediction"] = trial.likelihood.prediction(blocks[trial.block])
        if trial.observed:
            prior, belief = priors[trial.block], blocks[trial.block]
            after, measures = _update(prior, belief, trial.likelihood, rule, parameter, reference, hold)
            blocks = [hold(after) if block is belief else block for block in blocks]
            row |= measures
        rows.append(row | _describe(blocks, sites, ""))
    return rows


def _update(prior, belief, likelihood, rule, parameter, reference, hold):
    after = bayes = posterior(belief, likelihood)
    shannon = -log_evidence(belief, likelihood)
    row = {
        "shannon": shannon,
        "bayesian": bayes.kl(belief),
        "bayesian_reverse": belief.kl(bayes),
        "log_bayes_factor": log_evidence(prior, likelihood) + shannon,
    }
    target = scaled_likelihood(prior, likelihood, reference)
    row["confidence_corrected"] = belief.kl(target)
    if rule in ("Delta", "SMiLe"):
        row["gamma"] = parameter if rule == "Delta" else smile_gamma(belief, target, parameter, hold)
        after = between(belief, target, row["gamma"])
    if rule == "VariationalSMiLe":
        odds = parameter * mp.exp(hold(log_evidence(prior, likelihood)) + hold(shannon))
        row["gamma"], rest = (mp.one, mp.zero) if parameter == mp.inf else (odds / (1 + odds), 1 / (1 + odds))
        after = product(type(belief), (rest, belief), (row["gamma"], prior), (1, likelihood))

    prediction = likelihood.prediction(belief)
    error = likelihood.outcome - prediction
    row["belief_shift"] = after.kl(belief)
    row["prediction_error"] = error
    row["learning_rate"] = np.frompyfunc(_ratio, 2, 1)(likelihood.prediction(after) - prediction, error)
    return after, row


def _ratio(change, error):
    return change / error if NEGLIGIBLE < abs(error) < mp.inf else mp.nan


def _describe(blocks, sites, suffix):
    row = {f"entropy{suffix}": sum(block.entropy() for block in blocks)}
    for site, *summaries in zip(sites, *(block.summaries() for block in blocks), strict=True):
        for statistic in summaries[0]:
            row[f"{site}_{statistic}{suffix}"] = np.array([summary[statistic] for summary in summaries])
    return row
