"""The Kalman filter and the forward algorithm under every rule, in extended precision.

Both take a list of trials, and return each output with the trials on its first axis.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

LONG = np.longdouble
LOG_TWO_PI = np.log(2 * np.arccos(LONG(-1)))


def inverse(matrix):
    """By Gauss–Jordan elimination, with the log determinant. NumPy's own take only float64."""
    size, log_determinant = len(matrix), LONG(0)
    table = np.hstack([matrix, np.eye(size)]).astype(LONG)
    for row in range(size):
        log_determinant += np.log(table[row, row])
        table[row] /= table[row, row]
        table -= np.outer(table[:, row] * (np.arange(size) != row), table[row])
    return table[:, size:], log_determinant


class Normal(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray

    def natural(self):
        precision = inverse(self.covariance)[0]
        return precision, precision @ self.mean

    def divergence(self, other):
        (precision, log_determinant), gap = inverse(other.covariance), other.mean - self.mean
        trace = np.trace(precision @ self.covariance) - len(gap)
        return (trace + gap @ precision @ gap + log_determinant - inverse(self.covariance)[1]) / 2

    def entropy(self):
        return (len(self.mean) * (1 + LOG_TWO_PI) + inverse(self.covariance)[1]) / 2

    def moments(self):
        return {"mean": self.mean, "sd": np.sqrt(np.diag(self.covariance))}

    @staticmethod
    def product(*terms):
        covariance = inverse(sum(power * natural[0] for power, natural in terms))[0]
        return Normal(covariance @ sum(power * natural[1] for power, natural in terms), covariance)


class LinearTrial(NamedTuple):
    """θ ← slope·θ + shift + Normal(0, spread), and then x ~ Normal(design·θ + intercept, noise)."""

    slope: np.ndarray
    shift: np.ndarray
    spread: np.ndarray
    design: np.ndarray
    intercept: np.ndarray
    noise: np.ndarray
    x: np.ndarray

    @property
    def is_missing(self):
        return np.isnan(self.x).all()

    def stepped(self, belief):
        return Normal(
            self.slope @ belief.mean + self.shift, self.slope @ belief.covariance @ self.slope.T + self.spread
        )

    def _seen(self):
        seen = ~np.isnan(self.x)
        return self.design[seen], (self.x.astype(LONG) - self.intercept)[seen], self.noise[np.ix_(seen, seen)]

    def natural(self):
        design, target, noise = self._seen()
        weighted = design.T @ inverse(noise)[0]
        return weighted @ design, weighted @ target

    def log_evidence(self, belief):
        design, target, noise = self._seen()
        (precision, log_determinant), error = (
            inverse(design @ belief.covariance @ design.T + noise),
            target - design @ belief.mean,
        )
        return -(error @ precision @ error + log_determinant + len(error) * LOG_TWO_PI) / 2

    def prediction(self, belief):
        return self.design @ belief.mean + self.intercept


class Masses(NamedTuple):
    mass: np.ndarray

    def natural(self):
        return self.mass

    def divergence(self, other):
        some = self.mass > 0
        with np.errstate(divide="ignore"):
            return self.mass[some] @ np.log(self.mass[some] / other.mass[some])

    def entropy(self):
        return -self.divergence(Masses(np.ones_like(self.mass)))

    def moments(self):
        return {"mass": self.mass}

    @staticmethod
    def product(*terms):
        mass = np.prod([natural ** LONG(power) for power, natural in terms], axis=0)
        return Masses(mass / mass.sum())


class DiscreteTrial(NamedTuple):
    transition: np.ndarray
    likelihood: np.ndarray
    means: np.ndarray

    @property
    def is_missing(self):
        return np.isnan(self.likelihood).all()

    def stepped(self, belief):
        return Masses(belief.mass @ self.transition)

    def natural(self):
        return self.likelihood.astype(LONG)

    def log_evidence(self, belief):
        return np.log(belief.mass @ self.likelihood)

    def prediction(self, belief):
        return belief.mass @ self.means


def _smile_rate(belief, scaled, m):
    surprise, most = belief.divergence(scaled), scaled.divergence(belief)
    if np.isinf(surprise + most):
        return 1.0

    def excess(gamma):
        moved = belief.product((1 - gamma, belief.natural()), (gamma, scaled.natural()))
        return float(moved.divergence(belief) - most * m * surprise / (1 + m * surprise))

    return brentq(excess, 0, 1, xtol=1e-15, rtol=1e-15)


def filtered(prior, trials, rule="Bayes", value=None, reference="prior"):
    """`value` is the rule's parameter. ChangePoint is for `Masses`, and `mixture` has it for `Normal`."""
    prior = type(prior)(*(np.asarray(part, LONG) for part in prior))
    belief, product, rows = prior, prior.product, []
    for trial in trials:
        belief = last = trial.stepped(belief)
        if rule == "Leaky":
            belief = last = product((value, belief.natural()), (1 - value, prior.natural()))
        if rule == "ChangePoint":
            belief = Masses((1 - value) * belief.mass + value * prior.mass)
        row, after = {"prediction": trial.prediction(belief), "entropy_before": belief.entropy()}, belief
        if not trial.is_missing:
            after = posterior = product((1, belief.natural()), (1, trial.natural()))
            scaled = product((1, trial.natural()), (reference == "prior", prior.natural()))
            factor = trial.log_evidence(prior) - trial.log_evidence(last)
            if rule in ("Delta", "SMiLe"):
                row["gamma"] = gamma = value if rule == "Delta" else _smile_rate(belief, scaled, value)
                after = product((1 - gamma, belief.natural()), (gamma, scaled.natural()))
            if rule == "VariationalSMiLe":
                row["gamma"] = gamma = 1 / (1 + np.exp(-factor) / value)
                after = product((1 - gamma, belief.natural()), (gamma, prior.natural()), (1, trial.natural()))
            row |= {
                "shannon": -trial.log_evidence(belief),
                "bayesian": posterior.divergence(belief),
                "bayesian_reverse": belief.divergence(posterior),
                "confidence_corrected": belief.divergence(scaled),
                "log_bayes_factor": factor,
                "belief_shift": after.divergence(belief),
            }
        before = {f"{name}_before": values for name, values in belief.moments().items()}
        rows.append(row | before | after.moments() | {"entropy": after.entropy()})
        belief = after
    return _stacked(rows)


def mixture(prior, trials, hazard):
    """The exact filter under a hazard, with a Kalman filter for each time of the last change."""
    prior = Normal(*(np.asarray(part, LONG) for part in prior))
    parts, weights, rows = [prior], np.ones(1, LONG), []
    for trial in trials:
        parts, weights = [*map(trial.stepped, parts), prior], np.append((1 - hazard) * weights, hazard)
        row = {"prediction": weights @ np.array([*map(trial.prediction, parts)])}
        if not trial.is_missing:
            joint = weights * np.exp([*map(trial.log_evidence, parts)])
            row |= {"shannon": -np.log(joint.sum()), "gamma": joint[-1] / joint.sum()}
            parts = [Normal.product((1, part.natural()), (1, trial.natural())) for part in parts]
            weights = joint / joint.sum()
        means, variances = np.array([(part.mean, np.diag(part.covariance)) for part in parts]).swapaxes(0, 1)
        mean = weights @ means
        rows.append(row | {"mean": mean, "sd": np.sqrt(weights @ (variances + (means - mean) ** 2))})
    return _stacked(rows)


def _stacked(rows):
    names = dict.fromkeys(itertools.chain(*rows))
    return {name: np.array([row.get(name, np.nan) for row in rows], float) for name in names}
