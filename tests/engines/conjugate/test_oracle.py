"""The oracle's closed forms, against integrals of its densities."""

from functools import cache

import mpmath
import numpy as np
import pytest

from tests.engines.conjugate.cases import draw_case, generator
from tests.engines.conjugate.problems import PROBLEMS
from tests.engines.conjugate.problems.base import Scales
from tests.oracle import distributions, learning, likelihoods
from tests.oracle.arithmetic import exact, identity, mp
from tests.oracle.distributions import Beta, Dirichlet, Gamma, InverseGamma, Normal, NormalGamma


def _gauss_legendre(degree, low, high):
    """Like each quadrature rule here, a list of (θ, weight)."""
    nodes = mpmath.calculus.quadrature.GaussLegendre(mp).get_nodes(mp.mpf(low), mp.mpf(high), degree, 60)
    return list(nodes)


def _simplex(size):
    line = _gauss_legendre(5, 0, 1)
    if size == 2:
        return [(np.array([p, 1 - p]), w) for p, w in line]
    return [
        (np.array([p, (1 - p) * q, (1 - p) * (1 - q)]), v * w * (1 - p)) for p, v in line for q, w in line
    ]


def _positive():
    """The trapezoid rule on the logarithm, which converges geometrically."""
    return [(mp.exp(u), mp.exp(u) / 8) for u in mp.arange(-7, 7, 0.125)]


def _space(size):
    line = list(mp.arange(-6, 6.1, 0.4))
    points = [[u] for u in line] if size == 1 else [[u, v] for u in line for v in line]
    return [(np.array(point), mp.mpf(0.4) ** size) for point in points]


def _joint(family):
    """The nodes of the location widen with the noise."""
    return [
        ((w * width, spread), u * v * width)
        for spread, u in _positive()
        for width in [family.SPREAD.precision_at(spread) ** -0.5]
        for w, v in _space(1)
    ]


def _normal(mean, precision):
    return Normal(exact(mean), exact(precision))


def _joint_example(family, spread):
    belief = family(_normal([0.25], [[1.5]]), spread(*exact([7, 6])))
    likelihood = likelihoods.LinearOfUnknownSpread(exact([1, -0.5]), exact([[1], [0.5]]), spread)
    return belief, likelihood, lambda: _joint(family)


def _rate_example(family, likelihood):
    return family(*exact([7, 5])), likelihood, _positive


EXAMPLES = {
    "binomial": (Beta(exact([4, 6])), likelihoods.Binomial(*exact([2, 7])), lambda: _simplex(2)),
    "geometric": (Beta(exact([5, 4])), likelihoods.Geometric(exact(3)), lambda: _simplex(2)),
    "multinomial": (
        Dirichlet(exact([4, 6, 5])),
        likelihoods.Multinomial(exact([2, 0, 1]), 3),
        lambda: _simplex(3),
    ),
    "poisson": _rate_example(Gamma, likelihoods.Poisson(*exact([3, 1.5]))),
    "weighted": _rate_example(Gamma, likelihoods.Weighted(likelihoods.Poisson(*exact([3, 1.5])), 0.25)),
    "waiting": _rate_example(Gamma, likelihoods.GammaOfKnownShape(*exact([1.5, 2.5]))),
    "precision": _rate_example(Gamma, likelihoods.NormalOfKnownMean(exact([1, 2.5]), 0.5, Gamma)),
    "variance": _rate_example(
        InverseGamma, likelihoods.NormalOfKnownMean(exact([1, 2.5]), 0.5, InverseGamma)
    ),
    "linear": (
        _normal([0.5, -0.25], [[2, 0.5], [0.5, 1.5]]),
        likelihoods.Linear(exact([1, 0.5]), exact([[1, 0.25], [-0.5, 1]]), exact([[2, 0.5], [0.5, 1]])),
        lambda: _space(2),
    ),
    "normal_gamma": _joint_example(NormalGamma, Gamma),
    "normal_inverse_gamma": _joint_example(distributions.NormalInverseGamma, InverseGamma),
}


def _coordinates(belief, theta):
    return (
        np.hstack(theta)
        if isinstance(theta, tuple)
        else np.atleast_1d(theta)[: 1 if isinstance(belief, Beta) else None]
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_closed_forms_match_quadrature(name):
    belief, likelihood, rule = EXAMPLES[name]
    with mp.workdps(20):
        nodes, weights = zip(*rule(), strict=True)
        weights = np.array(weights, float)
        log_belief, log_likelihood = (
            np.array([f(t) for t in nodes], float) for f in (belief.log_density, likelihood.log)
        )
    mass = weights * np.exp(log_belief)
    evidence = mass @ np.exp(log_likelihood)
    log_ratio = log_likelihood - np.log(evidence)
    values = np.array([_coordinates(belief, theta) for theta in nodes], float)
    mean = mass @ values
    integrals = {
        "total": mass.sum(),
        "log_evidence": np.log(evidence),
        "bayesian": mass @ (np.exp(log_ratio) * log_ratio),
        "bayesian_reverse": -mass @ log_ratio,
        "entropy": -mass @ log_belief,
        "mean": mean,
        "sd": np.sqrt(mass @ (values - mean) ** 2),
    }

    posterior = learning.posterior(belief, likelihood)
    closed = {
        "total": 1,
        "log_evidence": learning.log_evidence(belief, likelihood),
        "bayesian": posterior.kl(belief),
        "bayesian_reverse": belief.kl(posterior),
        "entropy": belief.entropy(),
        **{key: np.hstack([summary[key] for summary in belief.summaries()]) for key in ("mean", "sd")},
    }
    for key, integral in integrals.items():
        np.testing.assert_allclose(np.array(closed[key], float), integral, rtol=1e-9, err_msg=key)


@pytest.mark.parametrize("reference", ["flat", "prior"])
@pytest.mark.parametrize("name", ["Geometric", "Poisson", "VarianceOfBatches", "Gaussian"])
def test_smile_meets_its_bound_by_quadrature(name, reference):
    """Here the scaled likelihood and the path are normalised by integration, with no use of exponents."""
    problem, m = PROBLEMS[name], 0.3
    case = draw_case(problem, generator(name), Scales(5, 6, 0, 1, 1), 1)
    ((prior,), (trial,)), (row,) = problem.for_oracle(case), problem.oracle(case, "SMiLe", m, reference)
    theta, ends = {
        Beta: (lambda p: np.array([p, 1 - p]), [0, 0.5, 1]),
        Normal: (lambda u: np.array([u]), [-30, 0, 30]),
    }.get(type(prior), (lambda value: value, [0, 1, mp.inf]))

    @cache
    def logs(u):
        belief = prior.log_density(theta(u))
        return belief, trial.likelihood.log(theta(u)) + belief * (reference == "prior")

    def on_path(gamma):
        """log ∫ q, and the mean under q of log(scaled likelihood / belief), both before normalising."""

        def integral(power):
            def integrand(u):
                belief, target = logs(u)
                return mp.exp((1 - gamma) * belief + gamma * target) * (target - belief) ** power

            return mp.quad(integrand, ends)

        total = integral(0)
        return mp.log(total), integral(1) / total

    with mp.workdps(25):
        (_, start), (log_total, end), (log_mid, mid) = map(on_path, (0, 1, row["gamma"]))
    surprise, farthest, moved = log_total - start, end - log_total, row["gamma"] * mid - log_mid
    assert float(row["confidence_corrected"]) == pytest.approx(float(surprise), rel=1e-9)
    assert float(row["belief_shift"]) == pytest.approx(float(moved), rel=1e-9)
    assert float(moved) == pytest.approx(float(farthest * m * surprise / (1 + m * surprise)), rel=1e-9)


@pytest.mark.parametrize(
    "name", ["UnknownVarianceOfBatches", "UnknownPrecisionOfBatches", "RegressionOnBatches"]
)
def test_the_flat_scaled_likelihood_is_proportional_to_the_likelihood(name):
    problem = PROBLEMS[name]
    (prior,), (trial,) = problem.for_oracle(draw_case(problem, generator(name), Scales(5, 6, 0, 1, 1), 1))
    target = learning.scaled_likelihood(prior, trial.likelihood, "flat")
    first, second = (target.log_density(d.point()) - trial.likelihood.log(d.point()) for d in (prior, target))
    assert abs(first - second) < 1e-80


@pytest.mark.parametrize(
    ("belief", "likelihood_of", "add_up"),
    [
        (Beta(exact([4, 6])), lambda x: likelihoods.Binomial(x, 7), lambda f: sum(map(f, mp.arange(8)))),
        (Beta(exact([12, 3])), likelihoods.Geometric, lambda f: sum(map(f, mp.arange(200)))),
        (Gamma(*exact([7, 5])), lambda x: likelihoods.Poisson(x, 1.5), lambda f: sum(map(f, mp.arange(60)))),
        (
            Gamma(*exact([7, 5])),
            lambda x: likelihoods.GammaOfKnownShape(x, 2.5),
            lambda f: mp.quad(f, [0, mp.inf]),
        ),
        (
            _normal([0.5], [[2]]),
            lambda x: likelihoods.Linear(np.array([x]), exact([[3]]), identity(1)),
            lambda f: sum(map(f, mp.arange(-30, 30))),
        ),
    ],
)
def test_the_evidence_is_a_distribution_whose_mean_is_the_prediction(belief, likelihood_of, add_up):
    @cache
    def probability(x):
        return mp.exp(learning.log_evidence(belief, likelihood_of(x)))

    with mp.workdps(20):
        total, mean = add_up(probability), add_up(lambda x: x * probability(x))
    assert float(total) == pytest.approx(1, rel=1e-10)
    assert float(mean) == pytest.approx(float(np.sum(likelihood_of(mp.nan).prediction(belief))), rel=1e-10)
