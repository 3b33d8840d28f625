"""An oracle for one-dimensional observers: a dense, fixed trapezoid rule in NumPy, with SciPy's densities."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from surprise_ppl.rules import ChangePoint, Delta, Leaky, SMiLe, VariationalSMiLe


def run(nodes, weights, log_prior, log_likelihoods, rule, reference="flat"):
    """Each trial's outputs, with the belief's masses after it as `mass`."""
    log_weights = np.log(weights)

    def normalised(log_density):
        return log_density - logsumexp(log_density + log_weights)

    def divergence(p, q):
        return np.sum(np.exp(p + log_weights) * (p - q))

    belief, rows = normalised(log_prior), []
    for log_likelihood in log_likelihoods:
        if isinstance(rule, Leaky):
            belief = normalised(rule.retention * belief + (1 - rule.retention) * log_prior)
        if isinstance(rule, ChangePoint):
            belief = np.logaddexp(
                np.log1p(-rule.hazard) + belief, np.log(rule.hazard) + normalised(log_prior)
            )
        scaled = normalised(log_likelihood + (log_prior if reference == "prior" else 0))
        moved = normalised(belief + log_likelihood)
        row = {
            "shannon": -logsumexp(belief + log_likelihood + log_weights),
            "bayesian": divergence(moved, belief),
            "confidence_corrected": divergence(belief, scaled),
        }

        def at(gamma, belief=belief, scaled=scaled):
            return normalised((1 - gamma) * belief + gamma * scaled)

        if isinstance(rule, SMiLe):
            drive = rule.m * row["confidence_corrected"]
            bound = divergence(scaled, belief) * drive / (1 + drive)
            row["gamma"] = brentq(lambda g, b=belief, t=bound: divergence(at(g), b) - t, 0, 1, xtol=1e-14)
            moved = at(row["gamma"])
        elif isinstance(rule, Delta):
            row["gamma"], moved = rule.rate, at(rule.rate)
        elif isinstance(rule, VariationalSMiLe):
            odds = rule.m * np.exp(
                logsumexp(normalised(log_prior) + log_likelihood + log_weights) + row["shannon"]
            )
            row["gamma"] = odds / (1 + odds)
            moved = normalised(belief / (1 + odds) + row["gamma"] * log_prior + log_likelihood)
        belief = moved
        mass = np.exp(belief + log_weights)
        mean = mass @ nodes
        rows.append(row | {"mass": mass, "mean": mean, "sd": np.sqrt(mass @ (nodes - mean) ** 2)})
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def real_line(scale, reach, count=20_001):
    """Nodes and weights that are even near zero and reach far into the tails."""
    even, step = np.linspace(-np.arcsinh(reach / scale), np.arcsinh(reach / scale), count, retstep=True)
    return scale * np.sinh(even), scale * np.cosh(even) * step
