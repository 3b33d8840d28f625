"""`trajectory` in JAX's default float32, at counts where float32 arithmetic would lose every digit."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp
from tests.engines.conjugate.cases import (
    DIVERGENCES,
    crossing,
    draw_case,
    generator,
    make_rule,
    ordinary_parameter,
    output_names,
)
from tests.engines.conjugate.problems.base import Case, Scales
from tests.engines.conjugate.tolerance import as_floats, distance, size

COUNTS = 100_000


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


def excesses(result, truths):
    """For the outputs that miss 1e-5 relative plus 1e-10 absolute, by what factor they do."""
    ratios = {
        name: np.max(distance(result[name], truth) / (1e-5 * size(truth) + 1e-10))
        for name, truth in truths.items()
    }
    return {name: float(ratio) for name, ratio in ratios.items() if ratio > 1}


@pytest.mark.parametrize(
    ("problem", "rule", "reference"),
    crossing(["Bernoulli-SMiLe-prior", "Gaussian-Delta-flat"]),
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
        assert not excesses(result, truths), scales


@pytest.mark.parametrize(
    ("problem", "rule", "reference"),
    crossing(["Categorical-Bayes-flat"], rules=["Bayes"]),
)
def test_counts_that_accumulate(problem, rule, reference):
    rng = generator("accumulation", problem)
    case = Case(*rounded(draw_case(problem, rng, Scales.ordinary(rng), COUNTS)))
    single, double = (
        runner(problem, rule, reference, dtype)(case, None) for dtype in (np.float32, np.float64)
    )
    assert not excesses(single, double)


def test_known_data_are_not_rounded():
    x, params = 1e9 + np.array([0.5, 1.5]), {"prior_mean": 1e9, "prior_sd": 1.0, "noise": 1.0}
    result = sp.trajectory(sp.observers.gaussian, x, params=params, outputs="prediction_error")
    assert_allclose(result["prediction_error"], [0.5, 1.25])


def error_after_one_trial(prior_mean, engine="conjugate"):
    """Squared, it is (1 − prior_mean)²/4. Float32 would lose it beside data of 10⁹."""

    def model(x=None):
        mean = numpyro.sample("mean", dist.Normal(prior_mean, 1.0))
        numpyro.sample("x", dist.Normal(mean, 1.0), obs=x - 1e9)

    result = sp.trajectory(model, 1e9 + np.array([1.0, 1.0]), outputs="prediction_error", engine=engine)
    return result["prediction_error"][1] ** 2


@pytest.mark.parametrize(
    ("transformed", "expected"),
    [
        (lambda f: jax.vmap(jax.jit(jax.grad(f)))(np.array([0.0, 3.0])), [-0.5, 1]),
        (lambda f: jax.grad(lambda at: jax.vmap(jax.jit(f))(at).sum())(np.array([0.0, 3.0])), [-0.5, 1]),
        (lambda f: jax.hessian(f)(3.0), 0.5),
        (lambda f: jax.grad(lambda at: jax.lax.scan(lambda c, _: (f(c), 0), at, length=2)[0])(5.0), 3),
        pytest.param(lambda f: jax.jit(jax.grad(lambda at: f(at, "grid")))(3.0), 1, marks=pytest.mark.slow),
    ],
)
def test_transformations_keep_the_precision(transformed, expected):
    result = transformed(error_after_one_trial)
    assert result.dtype == np.float32
    assert_allclose(result, expected, rtol=1e-5)
