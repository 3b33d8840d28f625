"""Beliefs with several separated peaks get the right masses, against brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import surprise_ppl as sp
from tests.engines.peaks import FAMILIES, categories

pytestmark = pytest.mark.filterwarnings("error::surprise_ppl.DrawsWarning")
X, CENTRES = np.array([990.0, 1010.0, 1005.0]), np.array([250.0, 500.0, 1000.0])


def as_params(values):
    return {name: sp.fixed(value) if np.ndim(value) else float(value) for name, value in values.items()}


def hypotheses(centres, widths=(10.0, 10.0, 10.0), noise=30.0):
    return as_params(
        {"probs": np.ones(3) / 3, "centres": centres, "widths": np.array(widths), "noise": noise}
    )


def log_evidences(x, centres, widths, noise):
    spreads = (width**2 + noise**2 * np.eye(len(x)) for width in widths)
    return np.array(
        [stats.multivariate_normal(c + 0 * x, s).logpdf(x) for c, s in zip(centres, spreads, strict=True)]
    )


def assert_within_error(result, name, exact, most_se):
    """The tests make hundreds of comparisons, so the limit is four standard errors."""
    value, se = result[name].item(), result[f"{name}_se"].item()
    assert abs(value - exact) < 4 * se + 1e-4, f"{name}: {value} ± {se}, not {exact}"
    assert se < most_se


@pytest.mark.costly
def test_the_right_category_in_any_order_of_labels():
    for order in ([0, 1, 2], [2, 0, 1]):
        tree = sp.belief_draws(categories, X, params=hypotheses(CENTRES[order]))
        assert (tree["posterior"]["category"] == order.index(2)).all()
        assert tree["posterior"]["s"].mean() == pytest.approx((3 * X.mean() + 9000) / 12, abs=1)
        assert sp.check_engine(tree)["agrees"].all()


@pytest.mark.slow
def test_an_engine_that_lost_a_peak_is_reported(monkeypatch):
    """The engine is made to report the belief that it would hold without the third hypothesis."""
    x, centres = np.array([745.0]), CENTRES
    assert 0.05 < softmax(log_evidences(x, centres, [10] * 3, 30))[2] < 0.1
    assert sp.check_engine(sp.belief_draws(categories, x, params=hypotheses(centres)))["agrees"].all()

    def blind(model, data, **settings):
        return sp.observe(model, data, **{**settings, "params": hypotheses(np.array([250.0, 500.0, 250.0]))})

    monkeypatch.setattr("surprise_ppl.sampling.beliefs.observe", blind)
    for data in (x, X):
        tree = sp.belief_draws(categories, data, params=hypotheses(centres))
        assert (tree["posterior"]["category"] == 2).mean() > 0.05
        assert not sp.check_engine(tree).loc[[("s", "mean"), ("category", "mean")], "agrees"].any()


@pytest.mark.slow
def test_a_peak_too_slight_to_be_drawn_raises_no_false_alarm():
    for x in (730.0, 733.0, 735.0, 736.0):
        table = sp.check_engine(sp.belief_draws(categories, [x], params=hypotheses(CENTRES)))
        assert table["agrees"].all(), table


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_against_brute_force(family):
    for seed in range(4):
        # This family's model takes one number, where the others take a batch.
        case = FAMILIES[family](seed, 1 if family == "outlying_counts" else 3)
        data = {name: np.squeeze(values) for name, values in case.data.items()}
        log_prior, fit = case.log_prior + np.log(case.weights), sum(case.log_likelihoods)
        shannon = logsumexp(log_prior) - logsumexp(log_prior + fit)
        posterior = softmax(log_prior + fit)
        bayesian = posterior[posterior > 0] @ fit[posterior > 0] + shannon
        result = sp.surprise(case.model, data, params=as_params(case.params), outputs=["shannon", "bayesian"])
        assert_within_error(result, "shannon", shannon, most_se=0.02)
        assert_within_error(result, "bayesian", bayesian, most_se=max(0.15, 0.01 * bayesian))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["spike_and_slab", "outliers", "mixture_prior", "folded", "gaussian_tuning"]
)
def test_a_tempered_belief_against_brute_force(family):
    for seed in range(3):
        case, powers = FAMILIES[family](seed, 3), 0.7 ** np.arange(3)[::-1]
        masses = softmax(case.log_prior + np.log(case.weights) + powers @ case.log_likelihoods)
        tree = sp.belief_draws(case.model, case.data, params=as_params(case.params), rule=sp.rules.Leaky(0.7))
        order, drawn = np.argsort(case.nodes), np.sort(tree["posterior"]["s"], axis=None)
        exact = np.interp(drawn, case.nodes[order], np.cumsum(masses[order]) - masses[order] / 2)
        assert np.abs(exact - np.linspace(0, 1, len(drawn))).max() < 0.06
        assert sp.check_engine(tree)["agrees"].all()


@pytest.mark.slow
def test_surprise_about_the_hypothesis_alone():
    x, centres, widths = np.array([0.3, 0.9]), np.array([0.0, 0.0, 3.0]), (1e-3, 10.0, 1e-2)
    exact = stats.entropy(softmax(log_evidences(x, centres, widths, 1.0)), np.ones(3))
    result = sp.surprise(
        categories, x, params=hypotheses(centres, widths, 1.0), sites="category", outputs="bayesian"
    )
    assert_within_error(result, "bayesian", exact, most_se=0.02)


@pytest.mark.slow
def test_a_mixture_with_three_latents():
    def model(x):
        mean = sample("mean", dist.Normal(0, 100).expand([3]).to_event())
        parts = [dist.Normal(mean, 0.1).to_event(1), dist.Normal(jnp.zeros(3), 100).to_event(1)]
        sample("x", dist.MixtureGeneral(dist.Categorical(jnp.array([0.9, 0.1])), parts), obs=x)

    x = np.array([196.0, -50.0, 20.0])
    exact = -np.log(
        0.9 * stats.norm(0, np.hypot(100, 0.1)).pdf(x).prod() + 0.1 * stats.norm(0, 100).pdf(x).prod()
    )
    assert_within_error(sp.surprise(model, {"x": x}, outputs="shannon"), "shannon", exact, most_se=0.02)


@pytest.mark.slow
def test_every_combination_of_separate_peaks():
    def model(x):
        with plate("unit", 4):
            mean = sample("mean", dist.Normal(0, 100))
            parts = [dist.Normal(mean, 0.05), dist.Normal(jnp.zeros(4), 100)]
            sample("x", dist.MixtureGeneral(dist.Categorical(jnp.ones((4, 2)) / 2), parts), obs=x)

    x = np.array([196.0, -50.0, 20.0, 120.0])
    exact = -stats.norm(0, 100).logpdf(x).sum()
    assert_within_error(sp.surprise(model, {"x": x}, outputs="shannon"), "shannon", exact, most_se=0.02)


@pytest.mark.slow
def test_spike_and_slab_regression():
    def model(y, design):
        with plate("predictor", 5):
            slopes = sample("slopes", dist.Normal(0, jnp.where(sample("null", dist.Bernoulli(0.5)), 3e-4, 3)))
        sample("y", dist.Normal(design @ slopes, 1), obs=y)

    rng = np.random.default_rng(0)
    design = rng.normal(size=(12, 5))
    y = design @ [1, 0.5, 0, 0, 0.7] + rng.normal(size=12)
    spreads = (design * widths @ (design * widths).T for widths in itertools.product([3e-4, 3], repeat=5))
    exact = np.log(32) - logsumexp([stats.multivariate_normal(cov=s + np.eye(12)).logpdf(y) for s in spreads])
    assert_within_error(
        sp.surprise(model, {"y": y, "design": design}, outputs="shannon"), "shannon", exact, 0.02
    )


@pytest.mark.slow
def test_supplied_draws_that_lack_a_peak_are_refused():
    def model(x):
        sample("x", dist.Normal(jnp.abs(sample("s", dist.Normal(30, 100))), 0.1), obs=x)

    rng, densities = np.random.default_rng(0), stats.norm(30, 100).pdf([70, -70])
    signs = rng.choice([1, -1], (4, 1000), p=densities / densities.sum())
    draws = 70 * signs + rng.normal(0, 0.1, signs.shape)
    result = sp.surprise(model, [70.0], posterior={"s": draws}, outputs="shannon")
    assert_within_error(result, "shannon", -np.log(densities.sum()), most_se=0.02)
    with pytest.raises(sp.InputError, match="several peaks"):
        sp.surprise(model, [70.0], posterior={"s": np.abs(draws)}, outputs="shannon")


@pytest.mark.slow
def test_a_steep_threshold_with_lapses():
    """Each trial's likelihood is monotonic, but together they leave one narrow step far above the others."""

    def model(x, stimulus):
        threshold = sample("threshold", dist.Normal(0, 100))
        sample("x", dist.Bernoulli(0.02 + 0.96 * jax.nn.sigmoid((stimulus - threshold) / 0.005)), obs=x)

    stimulus, line = 70 + np.linspace(-0.1, 0.1, 8), np.linspace(-600, 600, 1_200_001)
    x = (stimulus > 70).astype(float)
    fit = stats.bernoulli(0.02 + 0.96 * expit((stimulus - line[:, None]) / 0.005)).logpmf(x).sum(axis=1)
    exact = -logsumexp(fit, b=softmax(stats.norm(0, 100).logpdf(line)))
    result = sp.surprise(model, {"x": x, "stimulus": stimulus}, outputs="shannon")
    assert_within_error(result, "shannon", exact, most_se=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["narrow_hypotheses", "outliers", "folded", "lorentzian_tuning"])
def test_the_reverse_divergence_against_brute_force(family):
    for seed in range(4):
        case = FAMILIES[family](seed, 3)
        prior, fit = softmax(case.log_prior + np.log(case.weights)), sum(case.log_likelihoods)
        log_prior = case.log_prior + np.log(case.weights)
        exact = logsumexp(log_prior + fit) - logsumexp(log_prior) - prior @ fit
        result = sp.surprise(case.model, case.data, params=as_params(case.params), reference="prior")
        assert_within_error(result, "confidence_corrected", exact, most_se=max(0.05, 0.02 * exact))


@pytest.mark.slow
def test_an_infinite_divergence_is_not_taken_for_a_bump():
    def model(x):
        sample("x", dist.Normal(jnp.abs(sample("s", dist.Cauchy(0, 1))), 1), obs=x)

    with pytest.raises(sp.InputError, match="infinite"):
        sp.surprise(model, [3.0], reference="prior", outputs="confidence_corrected")
