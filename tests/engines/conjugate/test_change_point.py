"""ChangePoint on the conjugate engine: the exact filter, merging, and what takes quadrature."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.observers import categorical, gaussian
from surprise_ppl.rules import ChangePoint, ReducedBayes
from tests.engines.cases import case
from tests.engines.conjugate.cases import draw_case, generator, observe_cases
from tests.engines.conjugate.problems import PROBLEMS
from tests.engines.conjugate.problems.base import Scales
from tests.engines.conjugate.tolerance import as_floats
from tests.oracle.arithmetic import exact
from tests.oracle.change_points import enumerate_changes

slow = pytest.mark.slow
UNIT = {"prior_mean": 0.0, "prior_sd": 1.0, "noise": 0.5}


def quick_among(names, quick):
    return [pytest.param(name, marks=[] if name in quick else slow) for name in names]


@pytest.mark.parametrize("name", quick_among(PROBLEMS, {"Gaussian", "Transitions", "Poisson"}))
def test_the_exact_filter_matches_every_pattern_of_changes(name):
    problem, rng, hazards = PROBLEMS[name], generator(name), [0.2, 1e-6]
    cases = [draw_case(problem, rng, Scales.ordinary(rng), 6, gaps) for gaps in ([], [2])]
    summaries = [f"{site}_{statistic}" for site in problem.sites for statistic in ("mean", "sd")]
    outputs = ["shannon", "log_bayes_factor", "gamma", "prediction", *summaries]
    rule = partial(ChangePoint, components=None)
    results = observe_cases(problem, cases, rule, hazards, problem.references[0], outputs)
    for index, (one, hazard) in enumerate(zip(cases, hazards, strict=True)):
        priors, trials = problem.for_oracle(one)
        rows = enumerate_changes(priors, problem.sites, trials, exact(hazard))
        for output, values in results.items():
            truth = as_floats(rows, output, values.shape[-1])
            if output.endswith("_sd"):  # about an infinite mean, the oracle's spread is NaN
                truth = np.where(np.isnan(truth), np.inf, truth)
            assert_allclose(values[index], truth, rtol=1e-8, atol=1e-14, err_msg=output)


@pytest.mark.parametrize("name", quick_among(PROBLEMS, {"UnknownVariance"}))
def test_without_a_hazard_merging_loses_nothing(name):
    problem, rng = PROBLEMS[name], generator(name)
    cases = [draw_case(problem, rng, Scales.ordinary(rng), 12, [3])]
    outputs = ["shannon", "bayesian", *(f"{site}_mean" for site in problem.sites)]
    run = partial(observe_cases, problem, cases, parameters=[0.0], reference="prior", outputs=outputs)
    merged, bayes = run(rule=partial(ChangePoint, components=2)), run(rule="Bayes")
    for output in outputs:
        assert_allclose(merged[output], bayes[output], rtol=1e-8, atol=1e-13, err_msg=output)


def test_one_component_is_the_reduced_bayesian_model():
    x, hazard = sp.tasks.volatile_gaussian(300, 0.1, 0.5).x.values, 0.1
    mean, variance, expected = 0.0, 1.0, []
    for value in x:
        means, variances = np.array([mean, 0]), np.array([variance, 1])
        weights = [1 - hazard, hazard] * stats.norm.pdf(value, means, np.sqrt(variances + 0.25))
        weights, gains = weights / weights.sum(), variances / (variances + 0.25)
        means = means + gains * (value - means)
        mean = weights @ means
        variance = weights @ (0.25 * gains + (means - mean) ** 2)
        expected.append((weights[1], mean, mean, np.sqrt(variance)))
    outputs = ["gamma", "mean_mean", "mean_mode", "mean_sd"]
    for rule in (ReducedBayes(hazard), ChangePoint(hazard, components=1)):
        result = sp.observe(gaussian, x, rule=rule, params=UNIT, outputs=outputs)
        assert_allclose(result[outputs].to_dataarray().T, expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("name", quick_among(["dirichlet 3", "poisson", "regression"], {"dirichlet 3"}))
def test_a_merger_keeps_the_mean_and_the_total_variance(name):
    model, data, settings = case(name, 2)
    merged, whole = (sp.observe(model, data, rule=ChangePoint(0.3, n), **settings) for n in (1, 2))
    for output in (name for name in whole if name.endswith("_mean")):
        assert_allclose(merged[output][1], whole[output][1], rtol=1e-12)
        variances = [(result[output.replace("_mean", "_sd")][1] ** 2).sum() for result in (merged, whole)]
        assert_allclose(*variances, rtol=1e-12)


def test_five_components_stay_near_the_exact_filter():
    task = sp.tasks.volatile_categorical(1000, 0.01, 0.25, seed=list(range(8)))
    settings = {"params": {"classes": 5}, "truth": {"p_mean": "true_p"}, "outputs": "shannon"}
    one, five, whole = (
        sp.summarise(categorical, task, rule=ChangePoint(0.01, count), **settings).mse.mean()
        for count in (1, 5, None)
    )
    assert abs(five / whole - 1) < 0.01 < one / whole - 1


OVERLAPS = [
    "confidence_corrected",
    "entropy",
    "entropy_before",
    "belief_shift",
    "bayesian",
    "bayesian_reverse",
]


@pytest.mark.parametrize("name", quick_among(["normal", "beta", "poisson", "dirichlet 3"], {"normal"}))
@pytest.mark.costly
def test_the_mixture_and_the_grid_agree(name):
    model, x, settings = case(name, 24 if name == "dirichlet 3" else 40, seed=3)
    x = np.where(np.isin(np.arange(len(x)), [0, 7, 8]), np.nan, x)
    settings["params"].pop("concentration1", None)  # under 1, the density has no peak
    site = {"normal": "mean", "poisson": "intensity"}.get(name, "p")
    modes = [f"{site}_mode", f"{site}_mode_before"] * (site != "p")
    outputs = [
        *OVERLAPS,
        "shannon",
        "log_bayes_factor",
        "gamma",
        "learning_rate",
        f"{site}_sd_before",
        *modes,
    ]
    mixture, grid = (
        sp.observe(model, x, rule=ChangePoint(0.03, None), outputs=outputs, engine=engine, **settings)
        for engine in ("conjugate", "grid")
    )
    for output in outputs:
        assert_allclose(mixture[output], grid[output], rtol=1e-6, atol=1e-6, err_msg=output)


@slow
@pytest.mark.parametrize("name", ["normal", "variance"])
def test_particles_agree_with_the_exact_filter(name):
    model, x, settings = case(name, 60, seed=3)
    outputs = ["shannon", "bayesian", "gamma", "log_bayes_factor", "mean_mean"]
    whole, drawn = (
        sp.observe(model, x, rule=ChangePoint(0.03, None), outputs=outputs, engine=engine, **settings)
        for engine in ("conjugate", "particles")
    )
    for output in outputs:
        assert_allclose(drawn[output], whole[output], rtol=0.02, atol=0.02, err_msg=output)


def test_the_shift_of_a_merged_belief_and_the_mode_of_probabilities():
    """After 1 then 0, the belief is a mixture of Beta(3, 3) and Beta(2, 3), or the Beta that matches it."""
    p = np.linspace(0, 1, 400_001)[1:-1]
    before = 0.7 * stats.beta.pdf(p, 3, 2) + 0.3 * stats.beta.pdf(p, 2, 2)
    after = before * (1 - p) / np.trapezoid(before * (1 - p), p)
    mean = np.trapezoid(after * p, p)
    counts = mean * (1 - mean) / np.trapezoid(after * (p - mean) ** 2, p) - 1
    merged = stats.beta.pdf(p, mean * counts, (1 - mean) * counts)
    run = partial(
        sp.observe, sp.observers.bernoulli, [1, 0], params={"concentration0": 2, "concentration1": 2}
    )
    shift = run(rule=ReducedBayes(0.3), outputs="belief_shift").belief_shift[1]
    assert_allclose(shift, np.trapezoid(merged * np.log(merged / before), p), rtol=1e-7)
    assert_allclose(run(rule=ChangePoint(0.3), outputs="p_mode").p_mode[1], p[after.argmax()], atol=3e-6)


@pytest.mark.parametrize(("engine", "components"), [("conjugate", 2), pytest.param("grid", None, marks=slow)])
def test_gradients_match_differences(engine, components):
    x = np.array([0.3, -0.2, np.nan, 2.5, 2.1, 2.4, -1.0])

    @jax.jit
    def score(values):
        rule, params = ChangePoint(values[0], components), {**UNIT, "noise": values[1], "prior_sd": values[2]}
        outputs = ["shannon", "mean_mode", "gamma", "entropy"]
        result = sp.trajectory(gaussian, x, rule=rule, params=params, outputs=outputs, engine=engine)
        return sum(jax.numpy.nansum(values) for values in result.values())

    with jax.enable_x64(True):
        at = np.array([0.1, 0.5, 1.5])
        differences = [(score(at + step) - score(at - step)) / 2e-5 for step in 1e-5 * np.eye(3)]
        assert_allclose(jax.grad(score)(at), differences, rtol=1e-5)


def test_a_saved_stream_keeps_its_components(tmp_path):
    x, rule = sp.tasks.volatile_gaussian(9, 0.3, 0.5).x.values, ChangePoint(0.2, components=2)
    stream = sp.Stream(gaussian, rule, params=UNIT)
    for value in x[:-1]:
        stream.update(x=value)
    stream.save(tmp_path / "stream.json")
    resumed = sp.Stream.load(tmp_path / "stream.json", gaussian).update(x=x[-1])
    whole = sp.observe(gaussian, x, rule=rule, params=UNIT)
    assert whole.attrs["rule"] == "ChangePoint(hazard=0.2, components=2)"
    assert set(resumed) == set(whole) and "confidence_corrected" not in whole
    assert_allclose(resumed["shannon"], whole.shannon[-1], rtol=1e-12)


@slow
def test_an_exact_stream_makes_room_for_more_trials():
    x, rule = sp.tasks.volatile_gaussian(4200, 1e-3, 0.5).x.values, ChangePoint(1e-3, None)
    stream = sp.Stream(gaussian, rule, params=UNIT, outputs="shannon")
    live = [stream.update(x=value)["shannon"] for value in x]
    assert_allclose(
        live, sp.observe(gaussian, x, rule=rule, params=UNIT, outputs="shannon").shannon, rtol=1e-9
    )


def test_refusals_name_the_cure():
    for components in (0, 2.5, [1, 5], True):
        with pytest.raises(sp.InputError, match="components must be one whole number"):
            ChangePoint(0.1, components)
    with pytest.raises(sp.InputError, match="needs the conjugate engine"):
        sp.observe(sp.observers.student_t, [1.0], rule=ReducedBayes(0.1), params=UNIT)
    with pytest.raises(sp.InputError, match='engine="grid" or "particles"'):
        sp.observe(categorical, [1], rule=ChangePoint(0.1), params={"classes": 5}, outputs="entropy")
    with pytest.raises(sp.InputError, match="up to 131,071 trials"):
        sp.observe(gaussian, np.zeros(200_000), rule=ChangePoint(0.1, None), params=UNIT)
    with pytest.raises(sp.InputError, match="not one tempered posterior"):
        sp.belief_draws(gaussian, [1.0], rule=ChangePoint(0.1), params=UNIT)
    with pytest.raises(sp.InputError, match="one block of site 'p'"):
        rule = sp.rules.VariationalSMiLe(0.1)
        sp.observe(sp.observers.transitions, [0, 1], rule=rule, params={"classes": 2}, engine="grid")
