import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import betaln, softmax

import surprise_ppl as sp
from tests.sampling import cases
from tests.sampling.cases import SCHOOLS, assert_close, level, level_exact, on_grid

pytestmark = pytest.mark.filterwarnings("error::surprise_ppl.DrawsWarning")
X, EARLIER = [3.0, 4.0, 6.0], [0.0, 1.5]
ALL = ["shannon", "bayesian", "confidence_corrected", "bayesian_reverse", "log_bayes_factor"]


def exact_with_given():
    exact = level_exact(X, EARLIER)
    return exact | {"log_bayes_factor": exact["shannon"] - level_exact(X)["shannon"]}


def test_closed_form_with_earlier_data_of_another_size():
    result = sp.surprise(level, X, given=EARLIER, outputs=ALL)
    assert result.attrs["engine"] == "conjugate"
    for name, exact in exact_with_given().items():
        assert result[name].item() == pytest.approx(exact, rel=1e-12)
        assert result[f"{name}_se"] == 0


def test_a_sweep_in_bits_from_a_table_with_a_gap():
    table = pd.DataFrame({"x": [3.0, np.nan, 4.0, 6.0], "other": "a"})
    result = sp.surprise(level, table, params={"noise": [1.5, 3.0]}, units="bits")
    for noise in (1.5, 3.0):
        exact = level_exact(X, noise=noise)["bayesian"] / np.log(2)
        assert result["bayesian"].sel(noise=noise).item() == pytest.approx(exact, rel=1e-12)


def test_draws_agree_with_the_closed_form_and_new_data_compile_nothing(compilations):
    result = sp.surprise(level, X, given=EARLIER, outputs=ALL, engine="draws")
    for name, exact in exact_with_given().items():
        assert_close(result, name, exact, most_se=0.1)
    compilations.clear()
    again = sp.surprise(level, [-1.0, 2.5, 0.3], given=[7.0, 3.0], outputs=ALL, engine="draws")
    assert not compilations
    assert_close(again, "shannon", level_exact([-1.0, 2.5, 0.3], [7.0, 3.0])["shannon"], most_se=0.002)
    assert not jax.config.jax_enable_x64


def test_standard_errors_are_calibrated():
    runs = [sp.surprise(level, X, given=EARLIER, engine="draws", seed=seed) for seed in range(25)]
    for name in ALL[:3]:
        z = [((run[name] - level_exact(X, EARLIER)[name]) / run[f"{name}_se"]).item() for run in runs]
        assert 0.6 < np.sqrt(np.mean(np.square(z))) < 1.4, name


@pytest.mark.costly
def test_fifty_dimensions_on_draws():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 50))
    y = design @ rng.normal(size=50) + rng.normal(size=100)
    exact = cases.linear_gaussian((np.zeros(50), np.eye(50)), y, design, 1.0)
    result = sp.surprise(cases.regression, {"y": y, "design": design}, engine="draws")
    for name in ALL[:3]:
        assert_close(result, name, exact[name])
        assert result[name].item() == pytest.approx(exact[name], rel=0.01)


@pytest.mark.costly
def test_eight_schools_against_quadrature():
    exact, result = cases.schools_exact(), sp.surprise(cases.schools, SCHOOLS)
    assert_close(result, "shannon", exact["shannon"], most_se=0.01)
    assert_close(result, "bayesian", exact["bayesian"], most_se=0.02)
    assert "confidence_corrected" not in result
    assert 'reference="prior"' in result.attrs["omitted"]
    for sites in ("mu", "tau", "mu tau"):
        about = sp.surprise(cases.schools, SCHOOLS, sites=sites.split(), outputs="bayesian")
        assert_close(about, "bayesian", exact[sites], most_se=0.025)
    with pytest.raises(sp.InputError, match="infinite"):  # the half-Cauchy has no variance
        sp.surprise(cases.schools, SCHOOLS, outputs="confidence_corrected", reference="prior")


def test_an_improper_scaled_likelihood_is_never_a_number_in_closed_form():
    data = {"y": [1.0], "design": np.array([[1.0, 2.0]])}
    assert "confidence_corrected" not in sp.surprise(cases.regression, data)
    with pytest.raises(sp.InputError, match='reference="prior"'):
        sp.surprise(cases.regression, data, outputs="confidence_corrected")


def coins(x):
    coin = numpyro.sample("coin", dist.Categorical(jnp.array([0.5, 0.3, 0.2])))
    numpyro.sample("x", dist.Bernoulli(jnp.array([0.5, 0.9, 0.2])[coin]), obs=x)


def test_discrete_hypotheses_are_exact():
    heads = np.array([0.5, 0.9, 0.2])
    exact = on_grid(np.log([0.5, 0.3, 0.2] * heads), np.log(heads**2 * (1 - heads)))
    result = sp.surprise(coins, [1, 0, 1], given=[1])
    for name, value in exact.items():
        assert result[name].item() == pytest.approx(value, rel=1e-12)
        assert result[f"{name}_se"] == 0


@pytest.mark.slow
def test_discrete_and_continuous_sites_together():
    def switch(x):
        wide = numpyro.sample("wide", dist.Bernoulli(0.3))
        mean = numpyro.sample("mean", dist.Normal(2.0 * wide, 1.0))
        numpyro.sample("x", dist.Normal(mean, 1.0 + wide), obs=x)

    mean, wide = np.linspace(-15, 20, 3501)[:, None], np.arange(2)
    log_prior = stats.norm(2 * wide, 1).logpdf(mean) + np.log([0.7, 0.3])
    log_likelihood = sum(stats.norm(mean, 1 + wide).logpdf(x) for x in (0.5, 3.0))
    result = sp.surprise(switch, [0.5, 3.0])
    for name, exact in on_grid(log_prior, log_likelihood).items():
        assert_close(result, name, exact, most_se=0.05)
    prior, posterior = softmax(log_prior), softmax(log_prior + log_likelihood)
    for axis, site in enumerate(("wide", "mean")):
        exact = stats.entropy(posterior.sum(axis=axis), prior.sum(axis=axis))
        assert_close(sp.surprise(switch, [0.5, 3.0], sites=site, outputs="bayesian"), "bayesian", exact, 0.02)


@pytest.mark.slow
def test_a_marginal_after_earlier_data():
    def line(y, t):
        intercept, slope = (numpyro.sample(name, dist.Normal(0, 1)) for name in ("intercept", "slope"))
        numpyro.sample("y", dist.Normal(intercept + slope * t, 1.0), obs=y)

    given, data = (
        {"y": np.array([1.0, 2]), "t": np.array([1.0, 2])},
        {"y": np.array([0.0, 5, 7]), "t": np.arange(3.0)},
    )
    belief = cases.updated((np.zeros(2), np.eye(2)), given["y"], np.vander(given["t"], 2), 1.0)
    posterior = cases.updated(belief, data["y"], np.vander(data["t"], 2), 1.0)
    exact = cases.gaussian_kl(*((mean[:1], covariance[:1, :1]) for mean, covariance in (posterior, belief)))
    assert_close(sp.surprise(line, data, given=given, sites="slope"), "bayesian", exact, most_se=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1e4), (0.0, 1e-8)])
def test_any_scale(offset, scale):
    params = {"noise": 2 * scale, "centre": offset + scale, "width": 3 * scale}
    result = sp.surprise(level, offset + scale * np.array(X), params=params, engine="draws")
    assert_close(result, "shannon", level_exact(X)["shannon"] + 3 * np.log(scale), most_se=0.002)
    assert_close(result, "confidence_corrected", level_exact(X)["confidence_corrected"], most_se=0.1)


def two_peaks(x):
    root = numpyro.sample("root", dist.Normal(0.3, 2.0))
    numpyro.sample("x", dist.Normal(root**2, 0.5), obs=x)


def angle(x):
    mean = numpyro.sample("mean", dist.VonMises(0.0, 0.5))
    numpyro.sample("x", dist.VonMises(mean, 20.0), obs=x)


def kinked(x):
    mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
    numpyro.sample("x", dist.Laplace(mean, 1.0), obs=x)


def by_factor(x):
    mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
    numpyro.factor("x", dist.StudentT(3.0, mean).log_prob(x).sum())


LINE, CIRCLE = np.linspace(-60, 60, 120_001), np.linspace(-np.pi, np.pi, 2000, endpoint=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "log_prior", "likelihood"),
    [
        (two_peaks, [9.0, 9.5], stats.norm(0.3, 2).logpdf(LINE), stats.norm(LINE**2, 0.5)),
        (angle, [3.1, -3.1], stats.vonmises(0.5).logpdf(CIRCLE), stats.vonmises(20, CIRCLE)),
        (kinked, [1.0, 2.0, 4.0], stats.norm(0, 3).logpdf(LINE), stats.laplace(LINE)),
        (by_factor, [1.0, 2.0, 4.0], stats.norm(0, 3).logpdf(LINE), stats.t(3, LINE)),
    ],
)
def test_awkward_shapes_against_quadrature(model, x, log_prior, likelihood):
    result = sp.surprise(model, x)
    for name, exact in on_grid(log_prior, sum(map(likelihood.logpdf, x))).items():
        assert_close(result, name, exact, most_se=0.02 * max(exact, 2))


@pytest.mark.slow
def test_a_bounded_latent_on_draws_and_in_closed_form():
    x, given = [1, 1, 0, 1, np.nan, 1], [0, 0, 1]
    exact = sp.surprise(sp.observers.bernoulli, x, given=given)
    assert exact["shannon"].item() == pytest.approx(betaln(2, 3) - betaln(6, 4), rel=1e-12)
    drawn = sp.surprise(sp.observers.bernoulli, x, given=given, engine="draws")
    for name in ALL[:3]:
        assert_close(drawn, name, exact[name].item(), most_se=0.06)


@pytest.mark.slow
def test_an_improper_prior_needs_earlier_data():
    def vague(x):
        mean = numpyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("x", dist.Normal(mean, 2.0), obs=x)

    assert_close(
        sp.surprise(vague, X, given=EARLIER), "shannon", level_exact(X, EARLIER, width=1e6)["shannon"], 0.002
    )
    with pytest.raises(sp.InputError, match="improper at site 'mean'"):
        sp.surprise(vague, X)


def unknown_sd(x):
    mean, sd = numpyro.sample("mean", dist.Normal(0, 3)), numpyro.sample("sd", dist.LogNormal(0, 0.3))
    numpyro.sample("x", dist.Normal(mean, sd), obs=x)


def lapsing(x):
    mean = numpyro.sample("mean", dist.Normal(0, 3))
    numpyro.sample("x", dist.Bernoulli(0.05 + 0.9 * jax.nn.sigmoid(mean)), obs=x)


def separated(x):
    slope = numpyro.sample("slope", dist.Normal(0, 2).expand([2]).to_event(1))
    numpyro.sample("x", dist.Bernoulli(logits=slope[0] + slope[1] * np.linspace(-1, 1, 6)), obs=x)


def ridge(x):
    first, second = (numpyro.sample(name, dist.Laplace(0, 2)) for name in "ab")
    numpyro.sample("x", dist.Normal(first + 0.3 * second, 1.0), obs=x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x"),
    [
        (unknown_sd, [0.3]),
        (unknown_sd, [0.3, 1.1]),
        (lapsing, [0, 1] * 100),
        (separated, [0, 0, 0, 1, 1, 1]),
        (ridge, X),
    ],
)
def test_an_improper_scaled_likelihood_is_never_a_number_on_draws(model, x):
    with pytest.raises(sp.InputError, match=r'no finite integral.*reference="prior"'):
        sp.surprise(model, x, outputs="confidence_corrected")


@pytest.mark.slow
def test_enough_data_make_the_scaled_likelihood_proper():
    x = np.random.default_rng(1).normal(size=8)
    mean, sd = np.linspace(-25, 25, 2501)[:, None], np.linspace(0.01, 30, 3000)
    log_prior = stats.norm(0, 3).logpdf(mean) + stats.lognorm(0.3).logpdf(sd)
    exact = on_grid(log_prior, sum(stats.norm(mean, sd).logpdf(one) for one in x))
    assert_close(
        sp.surprise(unknown_sd, x), "confidence_corrected", exact["confidence_corrected"], most_se=0.6
    )


@pytest.mark.slow
def test_a_funnel_is_reported():
    with pytest.warns(sp.DrawsWarning) as doubts:
        result = sp.surprise(cases.centred_schools, SCHOOLS)
    assert any("non-centred" in str(doubt.message) for doubt in doubts)
    assert "diverged" in result.attrs["warnings"]
    assert result["shannon"].item() == pytest.approx(cases.schools_exact()["shannon"], abs=0.3)


@pytest.mark.slow
def test_too_few_draws_for_a_bridge_give_no_number():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=100), "design": rng.normal(size=(100, 120))}
    with pytest.raises(sp.InputError, match="overlaps poorly"):
        sp.surprise(cases.regression, data, engine="draws", draws=30)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["batch-surprise", "diagnostics"])
def test_the_manual_runs(page):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})


@pytest.mark.slow
def test_arviz_is_not_imported():
    code = "import sys, surprise_ppl as sp; sp.surprise(sp.observers.bernoulli, [1], engine='draws');"
    subprocess.run([sys.executable, "-c", code + "assert 'arviz' not in sys.modules"], check=True)
