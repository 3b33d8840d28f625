"""`trajectory` in float32, at counts where the textbook formulas have lost every digit."""

import jax
import numpy as np
import pytest

import surprise_ppl as sp
from tests.accuracy.cases import (
    DIVERGENCES,
    crossing,
    draw_case,
    generator,
    make_rule,
    ordinary_parameter,
    output_names,
)
from tests.accuracy.problems import PROBLEMS
from tests.accuracy.problems.base import Case, Scales
from tests.accuracy.tolerance import as_floats, cost_of_rounding, distance, size

COUNTS = 100_000
ROUNDING = 2.0**-24


def rounded(values):
    """Both precisions must see the same inputs."""
    return jax.tree.map(lambda value: np.asarray(value, np.float32).astype(float), values)


def runner(problem, rule, reference, dtype):
    @jax.jit
    def compiled(case, parameter):
        return sp.trajectory(
            problem.model,
            case.trials,
            rule=make_rule(rule, parameter),
            params={name: sp.fixed(value) for name, value in case.params.items()},
            outputs=output_names(problem, rule),
            reference=reference,
        )

    def run(case, parameter):
        with jax.enable_x64(dtype == np.float64):
            result = jax.device_get(compiled(case, parameter))
        assert all(values.dtype == dtype for values in result.values())
        assert not any((result[name] < 0).any() for name in DIVERGENCES)
        return {name: values.reshape(len(values), -1) for name, values in result.items()}

    return run


def excesses(result, truths, extra):
    """For the outputs that miss 1e-3 relative plus 1e-6 absolute plus any `extra`, by what factor they do."""
    ratios = {
        name: np.max(distance(result[name], truth) / (1e-3 * size(truth) + 1e-6 + extra.get(name, 0)))
        for name, truth in truths.items()
    }
    return {name: float(ratio) for name, ratio in ratios.items() if ratio > 1}


@pytest.mark.parametrize(
    ("problem", "rule", "reference"),
    crossing(["Bernoulli-SMiLe-flat", "Multinomial-Leaky-flat", "Poisson-SMiLe-flat", "Gaussian-Delta-flat"]),
)
def test_a_prior_of_many_counts(problem, rule, reference):
    rng = generator("float32", problem, rule, reference)
    run = runner(problem, rule, reference, np.float32)
    for conflict in (0, 0, 1, 1):
        scales = Scales.ordinary(rng)._replace(counts=COUNTS, conflict=conflict)
        case, parameter = rounded((draw_case(problem, rng, scales, 6, [2]), ordinary_parameter(rng, rule)))
        result = run(case, parameter)
        rows = problem.oracle(case, rule, parameter, reference)
        truths = {name: as_floats(rows, name, values.shape[1]) for name, values in result.items()}
        # A difference of two log evidences, which float32 holds to 1e-6 once they pass 8.
        extra = {"log_bayes_factor": 8 * ROUNDING * size(truths["shannon"])}
        if (rule, reference) == ("SMiLe", "prior"):
            # γ then measures the belief against the prior, and float32 holds each to 0.004 of a count.
            costs = cost_of_rounding(problem, case, (rule, parameter, reference), truths, rng, ROUNDING)
            extra["gamma"] = costs["gamma"]
        if problem is PROBLEMS["Regression"] and rule == "VariationalSMiLe":
            # Both evidences are about equal, and rounding the coefficients alone moves each by over 1e-6.
            setting, jitter = (rule, parameter, reference), generator("rounding")
            costs = cost_of_rounding(problem, case, setting, truths, jitter, ROUNDING)
            extra["log_bayes_factor"] += costs["shannon"] / 8  # of one rounding
        assert not excesses(result, truths, extra), scales


@pytest.mark.parametrize(
    ("problem", "rule", "reference"),
    crossing(["Categorical-Bayes-flat", "Gaussian-Bayes-flat"], rules=["Bayes"]),
)
def test_counts_that_accumulate(problem, rule, reference):
    rng = generator("accumulation", problem)
    case = Case(*rounded(draw_case(problem, rng, Scales.ordinary(rng), COUNTS)))
    single, double = (
        runner(problem, rule, reference, dtype)(case, None) for dtype in (np.float32, np.float64)
    )
    # The roundings of a running sum add up like a random walk, far below 1e-3. But some outputs cross zero
    # as differences of larger terms, and there the drift is relative to those terms.
    drift = 4 * ROUNDING * np.sqrt(COUNTS)
    nats = drift * (1 + size(double["shannon"]) + size(double["shannon"]).mean())
    extra = dict.fromkeys(["shannon", "log_bayes_factor", "entropy", "entropy_before"], nats)
    error = size(double["prediction_error"])
    extra["prediction"] = extra["prediction_error"] = drift * (size(double["prediction"]) + np.median(error))
    for result in (single, double):  # A ratio to the error is compared where that is known to 1e-3.
        result["learning_rate"] = np.where(
            extra["prediction_error"] < 1e-3 * error, result["learning_rate"], 0
        )
    assert not excesses(single, double, extra)
