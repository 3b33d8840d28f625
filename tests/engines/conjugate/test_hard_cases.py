"""Chosen cases that random ones seldom reach. None gets an allowance for rounding."""

import numpy as np
import pytest

from tests.engines.conjugate.cases import observe_cases, output_names
from tests.engines.conjugate.problems import PROBLEMS
from tests.engines.conjugate.problems.base import Case
from tests.engines.conjugate.tolerance import as_floats, distance, promised


def assert_as_promised(name, rule, parameter, reference, *examples):
    problem = PROBLEMS[name]
    cases = [Case(params, {k: np.array(v, float) for k, v in trials.items()}) for params, trials in examples]
    outputs = output_names(problem, rule)
    results = observe_cases(problem, cases, rule, [parameter] * len(cases), reference, outputs)
    for index, case in enumerate(cases):
        rows = problem.oracle(case, rule, parameter, reference)
        for output, values in results.items():
            truth = as_floats(rows, output, values.shape[-1])
            within = distance(values[index], truth) <= promised(output, truth)
            assert within.all(), (case, output, values[index], truth)


def test_uniform_and_lopsided_betas():
    """The uniform density's entropy is exactly 0. The others predict 1 to within 1e-11, or barely move."""
    priors = [(1, 1), (1.001, 1), (1e8, 1e-3), (1e-3, 1e8), (1e8, 1e8)]
    examples = [({"concentration1": a, "concentration0": b}, {"x": [1, 1, 0]}) for a, b in priors]
    assert_as_promised("Bernoulli", "Bayes", 0, "flat", *examples)


def test_a_confident_prior_as_the_reference():
    """The scaled likelihood then differs from the belief in its ninth digit."""
    trials = [{"x": [x], "centre": [0]} for x in (0.1, 0.7, 1.3)]
    assert_as_promised("Variance", "SMiLe", 1, "prior", *(({"shape": 1e8, "rate": 3e8}, t) for t in trials))


def test_an_unknown_variance_far_from_a_vague_prior():
    params = {"prior_mean": 0, "prior_sd": 1e6, "prior_noise": 1, "noise_trials": 4}
    assert_as_promised("UnknownVariance", "Bayes", 0, "prior", (params, {"x": [1e5 + 0.3, 1e5 - 0.9]}))


def test_regression_from_a_vague_prior_is_accurate_or_refused():
    """Until the data fix every coefficient, a prior r times wider than the noise costs 1e-16·r²."""
    params = {"prior_mean": np.zeros(3), "prior_sd": 100, "noise": 1}
    trials = {"x": [0.3, -0.9], "features": [[0.7, -1.1, 0.4], [0.2, 0.9, 1.3]]}
    assert_as_promised("Regression", "Bayes", 0, "prior", (params, trials))
    with pytest.raises(ValueError, match=r"less vague prior.*trial 0"):
        assert_as_promised("Regression", "Bayes", 0, "prior", (params | {"prior_sd": 1e6}, trials))
