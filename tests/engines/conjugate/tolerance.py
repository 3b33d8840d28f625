"""How near to the oracle a result must be."""

from dataclasses import fields, is_dataclass

import numpy as np

from tests.oracle.arithmetic import NEGLIGIBLE, exact

ROUNDING = 2.0**-53


def as_floats(rows, name, width):
    """One of the oracle's outputs as (trial, component), with NaN where a trial has none."""
    values = np.array([np.ravel(row.get(name, [np.nan] * width)) for row in rows]).astype(float)
    return np.where(np.abs(values) < float(NEGLIGIBLE), 0, values)


def distance(values, truth):
    """0 where both are the same infinity or NaN, and infinite where only one is."""
    with np.errstate(invalid="ignore"):
        same = (values == truth) | (np.isnan(values) & np.isnan(truth))
        return np.where(same, 0, np.nan_to_num(np.abs(values - truth), nan=np.inf, posinf=np.inf))


def size(truth):
    return np.where(np.isfinite(truth), np.abs(truth), 0)


def promised(name, truth):
    relative = 1e-9 if name == "gamma" else 1e-8
    return relative * size(truth) + 1e-14 * ((truth == 0) | (name == "log_bayes_factor"))


def cost_of_rounding(problem, case, setting, truths, rng, rounding=ROUNDING, repeats=6):
    """How far the exact outputs move when a belief's parameters are rounded between trials.

    No program that stores beliefs as floats can avoid that. A mean near 1e5 is known to 1e-11, for
    example, which is 1e-5 of an error of 1e-6. Covariates are rounded too, as their products with the
    coefficients must be. All else within a trial stays exact, so cancellation in a formula earns no
    allowance. `setting` is the rule, its parameter and the reference.
    """

    def hold(value):
        # SMiLe's bound is made of divergences, whose rounded terms can be 100 times their sum. That
        # moves γ by far less than 1e-9, but shows in a tiny 1 − γ, and so in what is left of the old belief.
        return _jittered(value, rng, rounding * (1 if is_dataclass(value) else 100), symmetric=True)

    moved = dict.fromkeys(truths, 0)
    for _ in range(repeats):
        trials = {
            k: _jittered(exact(v), rng, rounding) if k == "features" else v for k, v in case.trials.items()
        }
        rows = problem.oracle(case._replace(trials=trials), *setting, hold=hold)
        for name, truth in truths.items():
            change = distance(as_floats(rows, name, truth.shape[1]), truth)
            moved[name] = np.maximum(moved[name], size(change))
    # An update takes a few operations, each of which rounds.
    allowed = {name: 8 * change for name, change in moved.items()}
    # This one is by definition a difference of two log evidences, each of which is rounded.
    allowed["log_bayes_factor"] += 2 * allowed["shannon"] + 64 * rounding * size(truths["shannon"])
    # And this one is divided by the prediction error, so can be no better known than that is.
    error = size(truths["prediction_error"])
    doubt = allowed["prediction_error"] / np.where(error > 0, error, np.inf)
    allowed["learning_rate"] += doubt * size(truths["learning_rate"])
    return allowed


def _jittered(value, rng, rounding, symmetric=False):
    if is_dataclass(value):
        return type(value)(
            *(_jittered(getattr(value, f.name), rng, rounding, symmetric) for f in fields(value))
        )
    noise = rng.uniform(-rounding, rounding, np.shape(value))
    if symmetric and noise.ndim == 2:
        noise = np.tril(noise) + np.tril(noise, -1).T
    return value + value * exact(noise)
