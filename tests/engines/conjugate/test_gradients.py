"""Gradients of `trajectory`, against finite differences of the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import surprise_ppl as sp
from tests.engines.conjugate.cases import (
    combination,
    crossing,
    draw_case,
    generator,
    make_rule,
    ordinary_parameter,
    output_names,
)
from tests.engines.conjugate.problems import PROBLEMS
from tests.engines.conjugate.problems.base import Case, Scales
from tests.oracle.arithmetic import exact, mp

COMBINATIONS = [
    *crossing(["Gaussian-SMiLe-flat", "Exponential-Leaky-flat"], rules=["SMiLe"]),
    combination("Bernoulli-Delta-prior", slow=True),
    *(
        combination(f"{problem}-{rule}-prior", slow=True)
        for problem in ("Binomial", "Poisson", "Regression", "UnknownVariance")
        for rule in ("Bayes", "Leaky", "Delta")
    ),
]
LENGTH, MISSING = 6, [0, 3]
STEP = mp.mpf(10) ** -18


def differentiator(problem, rule, reference):
    """gradients(values, trials, weights) of Σ weight·output, over the outputs that are finite."""
    outputs = output_names(problem, rule)

    def loss(values, trials, weights):
        params = {name: sp.fixed(value) for name, value in values.items() if name != "rule"}
        result = sp.trajectory(
            problem.model,
            trials,
            rule=make_rule(rule, values["rule"]),
            params=params,
            outputs=outputs,
            reference=reference,
        )
        finite = {name: jnp.where(jnp.isfinite(result[name]), result[name], 0) for name in outputs}
        return sum(weights[name] * values.sum() for name, values in finite.items())

    compiled = jax.jit(jax.grad(loss))

    def gradients(case, parameter, only=None):
        values = {name: np.array(value, float) for name, value in {**case.params, "rule": parameter}.items()}
        with jax.enable_x64(True):
            weights = {name: float(only in (None, name)) for name in outputs}
            return jax.device_get(compiled(values, case.trials, weights))

    return gradients


def finite_differences(problem, case, rule, parameter, reference, name, direction):
    """The derivative of each output's sum, as the parameter `name` moves in a direction."""

    def sums(sign):
        values = {**case.params, "rule": parameter}
        values[name] = exact(values[name]) + exact(direction) * (sign * STEP)
        moved = values.pop("rule")
        rows = problem.oracle(Case(values, case.trials), rule, moved, reference)
        return {
            output: sum(v for row in rows for v in np.ravel(row.get(output, [])) if mp.isfinite(v))
            for output in output_names(problem, rule)
        }

    above, below = sums(1), sums(-1)
    return {output: float((above[output] - below[output]) / (2 * STEP)) for output in above}


def with_blank_rows(case):
    """Nothing at all is known of a missing trial, as in a table's empty row."""
    trials = {name: values.copy() for name, values in case.trials.items()}
    for values in trials.values():
        values[MISSING] = np.nan
    return Case(case.params, trials)


def assert_finite(gradients, situation):
    assert all(np.isfinite(values).all() for values in gradients.values()), (situation, gradients)


@pytest.mark.parametrize(("problem", "rule", "reference"), COMBINATIONS)
def test_gradients_are_right_and_finite(problem, rule, reference):
    rng = generator("gradients", problem, rule)
    gradients = differentiator(problem, rule, reference)
    scales, parameter = Scales.ordinary(rng), ordinary_parameter(rng, rule)
    case = draw_case(problem, rng, scales, LENGTH, MISSING)

    found = {output: gradients(case, parameter, output) for output in output_names(problem, rule)}
    for name, value in {**case.params, "rule": parameter}.items():
        direction = value * rng.uniform(0.5, 1, np.shape(value))
        truth = finite_differences(problem, case, rule, parameter, reference, name, direction)
        slopes = {output: np.sum(found[output][name] * direction) for output in truth}
        assert slopes == pytest.approx(truth, rel=1e-6, abs=1e-9), name

    blank = with_blank_rows(case)
    assert_finite(gradients(blank, parameter), "blank rows")
    np.testing.assert_allclose(
        *(
            np.hstack([np.ravel(g) for g in gradients(c, parameter, "shannon").values()])
            for c in (blank, case)
        )
    )
    for end in (0, np.inf if rule == "SMiLe" else 1):
        assert_finite(gradients(case, end), f"the rule's parameter at {end}")
    # A vague prior leaves some moments infinite, which must not spoil the other outputs.
    vague = draw_case(problem, rng, scales._replace(counts=0.01), LENGTH, MISSING)
    assert_finite(gradients(vague, parameter), "a vague prior")
    if expected := problem.without_prediction_error(case):
        assert_finite(gradients(expected, parameter), "no prediction error")


def test_a_missing_trial_under_a_belief_with_correlations():
    """Its scaled likelihood is the belief itself, and rounding must not leave SMiLe a γ to solve for."""
    problem, rng = PROBLEMS["Multivariate"], generator("correlations")
    case = draw_case(problem, rng, Scales.ordinary(rng), 20, missing=range(1, 20, 2))

    def total(m):
        params = {name: sp.fixed(value) for name, value in case.params.items()}
        result = sp.trajectory(
            problem.model, case.trials, rule=sp.rules.SMiLe(m), params=params, outputs="gamma"
        )
        return jnp.nansum(result["gamma"])

    with jax.enable_x64(True):
        slope = float(jax.jit(jax.grad(total))(0.1))
    truth = finite_differences(problem, case, "SMiLe", 0.1, "flat", "rule", 1)["gamma"]
    assert slope == pytest.approx(truth, rel=1e-6)


def test_an_infinite_sd_leaves_the_gradient_of_the_finite_ones_alone():
    def last_sd(prior_noise):
        params = {"prior_mean": 0.0, "prior_sd": prior_noise, "prior_noise": prior_noise, "noise_trials": 0.5}
        sd = sp.trajectory(
            sp.observers.gaussian_unknown_variance, np.zeros(3), params=params, outputs="mean_sd"
        )
        return sd["mean_sd"][-1], sd["mean_sd"][0]

    (last, first), slope = jax.jit(jax.value_and_grad(last_sd, has_aux=True))(2.0)
    assert first == np.inf
    assert float(slope) == pytest.approx(
        float(last) / 2, rel=1e-5
    )  # the sd is proportional to the prior's scale
