"""Every output of `observe`, on seeded random cases, against the oracle."""

import numpy as np
import pytest

from tests.engines.conjugate.cases import (
    DIVERGENCES,
    crossing,
    draw_case,
    extreme_parameter,
    generator,
    observe_cases,
    ordinary_parameter,
    output_names,
)
from tests.engines.conjugate.problems.base import Scales
from tests.engines.conjugate.tolerance import as_floats, cost_of_rounding, distance, promised, size

# Every likelihood, every family of beliefs under SMiLe, and every rule.
QUICK = [
    "Bernoulli-SMiLe-flat",
    "Binomial-Leaky-flat",
    "Transitions-VariationalSMiLe-flat",
    "Geometric-Delta-flat",
    "Multinomial-Bayes-prior",
    "Transitions-Leaky-flat",
    "Poisson-SMiLe-prior",
    "WeightedPoisson-Bayes-flat",
    "Exponential-Leaky-flat",
    "WaitingTimes-Delta-prior",
    "Precision-Bayes-flat",
    "VarianceOfBatches-Delta-flat",
    "Gaussian-SMiLe-flat",
    "Arms-SMiLe-flat",
    "Multivariate-SMiLe-flat",
    "Regression-Bayes-prior",
    "UnknownVariance-SMiLe-prior",
    "UnknownPrecisionOfBatches-Delta-flat",
]
ORDINARY, EXTREME, LENGTH = 4, 20, 5


@pytest.mark.parametrize(("problem", "rule", "reference"), crossing(QUICK, both_references=["SMiLe"]))
def test_outputs_match_the_oracle(problem, rule, reference, record_property):
    rng = generator(problem, rule, reference)
    settings = [(Scales.ordinary(rng), ordinary_parameter(rng, rule)) for _ in range(ORDINARY)]
    settings += [(Scales.extreme(rng), extreme_parameter(rng, rule)) for _ in range(EXTREME)]
    gaps = [[], [0], [], [2], [], [1, 2]]
    cases = [draw_case(problem, rng, s, LENGTH, gaps[i % len(gaps)]) for i, (s, _) in enumerate(settings)]
    parameters = [parameter for _, parameter in settings]
    results = observe_cases(problem, cases, rule, parameters, reference, output_names(problem, rule))
    assert not any((results[name] < 0).any() for name in DIVERGENCES)

    failures, within_promise, ordinary_errors = [], [], []
    for index, (case, (scales, parameter)) in enumerate(zip(cases, settings, strict=True)):
        rows = problem.oracle(case, rule, parameter, reference)
        truths = {name: as_floats(rows, name, values.shape[-1]) for name, values in results.items()}
        errors = {name: distance(results[name][index], truth) for name, truth in truths.items()}
        allowed = {name: promised(name, truth) for name, truth in truths.items()}
        within = np.concatenate([errors[name] <= allowed[name] for name in truths], axis=None)
        if index < ORDINARY:
            ordinary_errors += [errors[k][size(v) > 0] / size(v)[size(v) > 0] for k, v in truths.items()]
        else:
            within_promise.append(within)
            if not within.all():
                more = cost_of_rounding(problem, case, (rule, parameter, reference), truths, rng)
                allowed = {name: allowed[name] + more[name] for name in truths}
        failures += [
            f"case {index}, {scales}, parameter {parameter}: {name} on trial {t} is "
            f"{results[name][index, t, k]}, not {truth[t, k]} ± {allowed[name][t, k]:.1e}"
            for name, truth in truths.items()
            for t, k in np.argwhere(errors[name] > allowed[name])[:1]
        ]

    record_property("worst_ordinary_error", float(np.concatenate(ordinary_errors).max()))
    record_property("extreme_values_within_promise", float(np.mean(within_promise)))
    assert not failures, "\n".join(failures)
    assert np.mean(within_promise) > 0.85, "The allowance for rounding is meant to be the exception."
