"""The grid finds peaks that no node of a coarse mesh touches."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.rules import Bayes, ChangePoint, Leaky, SMiLe
from tests.engines.peaks import FAMILIES, FIRST_TRIALS, categories

OUTPUTS = ["shannon", "bayesian", "confidence_corrected"]
QUICK = ("spike_and_slab", "mixture_prior")


def assert_exact(case, rule):
    result, exact = case.observe(rule=rule, reference="prior", outputs=OUTPUTS), case.exact(rule)
    assert result.attrs["engine"] == "grid"
    for name in OUTPUTS:
        assert_allclose(result[name], exact[name], rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_families_of_narrow_peaks(family):
    for seed in range(5):
        assert_exact(FAMILIES[family](seed, 6), Bayes())


@pytest.mark.slow
@pytest.mark.parametrize("rule", [SMiLe(0.3), Leaky(0.7), ChangePoint(0.1)], ids=repr)
@pytest.mark.parametrize("family", ["narrow_hypotheses", "outliers", "gaussian_tuning"])
def test_narrow_peaks_under_rules_that_forget(family, rule):
    for seed in range(5, 9):
        assert_exact(FAMILIES[family](seed, 6), rule)


@pytest.mark.parametrize("outputs", [["shannon", "bayesian"], pytest.param(None, marks=pytest.mark.slow)])
def test_no_value_depends_on_the_outputs_or_on_the_order_of_labels(outputs):
    centres = np.array([250.0, 500, 1000])
    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        vectors = {"probs": np.ones(3) / 3, "centres": centres[order], "widths": np.full(3, 10.0)}
        params = {name: sp.fixed(value) for name, value in vectors.items()} | {"noise": 30.0}
        for x in (260.0, 990.0):
            exact = -np.log(stats.norm.pdf(x, centres, np.hypot(10, 30)).mean())
            assert_allclose(sp.observe(categories, [x], params=params, outputs=outputs)["shannon"], exact)


@pytest.mark.engines
@pytest.mark.parametrize(("model", "params", "x", "exact"), FIRST_TRIALS)
def test_first_trials_with_default_settings(model, params, x, exact):
    assert_allclose(sp.observe(model, [x], params=params)["shannon"], exact, atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["narrow_hypotheses", "outliers", "folded", "mixture_prior"])
def test_narrow_peaks_in_two_dimensions(family):
    """An independent Gaussian mean adds its own surprise."""
    model = FAMILIES[family](0, 1).model

    def both(x=None, y=None, **params):
        model(x=x, **params)
        sample("y", dist.Normal(sample("t", dist.Normal(0, 2)), 1), obs=y)

    for seed in range(4):
        case, y = FAMILIES[family](seed, 4), np.random.default_rng(seed).normal(size=4)
        result = case._replace(model=both, data=case.data | {"y": y}).observe(outputs="shannon")
        exact = case.exact(Bayes())["shannon"].sum() - stats.multivariate_normal(cov=np.eye(4) + 4).logpdf(y)
        assert_allclose(result["shannon"].sum(), exact, atol=1e-5)
