"""What must hold for any data, on sequences that Hypothesis makes up."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import surprise_ppl as sp
from surprise_ppl import observers, rules

LENGTH = 8
KLS = ["bayesian", "bayesian_reverse", "confidence_corrected", "belief_shift"]
examples = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def decades(low, high):
    return st.floats(low, high).map(lambda power: 10**power)


def trials(outcomes, gaps=True):
    return st.lists(outcomes | st.just(np.nan) if gaps else outcomes, min_size=LENGTH, max_size=LENGTH).map(
        lambda values: np.array(values, float)
    )


READINGS = st.integers(-3000, 3000).map(lambda hundredths: hundredths / 100)
LOCATION = st.fixed_dictionaries(
    {"prior_mean": READINGS, "prior_sd": decades(-1, 2), "noise": decades(-1, 1)}
)
# The model, its outcomes and its parameters.
WORLDS = {
    "gaussian": (observers.gaussian, READINGS, LOCATION),
    "categorical": (
        observers.categorical,
        st.integers(0, 2),
        st.fixed_dictionaries({"classes": st.just(3), "concentration": decades(-2, 4)}),
    ),
    "poisson": (
        observers.poisson,
        st.integers(0, 1000),
        st.fixed_dictionaries({"shape": decades(-1, 3), "rate": decades(-2, 2)}),
    ),
    "student_t": (observers.student_t, READINGS, LOCATION),
}
RULES = {
    "SMiLe": decades(-4, 4).map(rules.SMiLe),
    "VariationalSMiLe": decades(-4, 4).map(rules.VariationalSMiLe),
    "Delta": st.floats(0, 1).map(rules.Delta),
    "ChangePoint": st.floats(0, 1).map(lambda hazard: rules.ChangePoint(hazard, 3)),
}


def crossed(worlds=WORLDS, names=RULES, quick=(("gaussian", "SMiLe"), ("categorical", "VariationalSMiLe"))):
    return pytest.mark.parametrize(
        ("world", "rule"),
        [
            pytest.param(w, r, marks=[] if (w, r) in quick else pytest.mark.slow)
            for w in worlds
            for r in names
        ],
    )


def draw_world(data, world, gaps=True):
    model, outcomes, params = WORLDS[world]
    return model, data.draw(trials(outcomes, gaps)), data.draw(params)


def run(model, x, rule, params):
    return sp.observe(model, x, rule=rule, params=params, outputs=[*KLS, "gamma", "shannon"])


@crossed()
@examples
@given(data=st.data())
def test_divergences_are_never_negative_and_gamma_is_a_share(world, rule, data):
    model, x, params = draw_world(data, world)
    result = run(model, x, data.draw(RULES[rule]), params).isel(trial=~np.isnan(x))
    assert (result[KLS].to_dataarray() >= 0).all()
    assert ((result.gamma >= 0) & (result.gamma <= 1)).all()


@crossed(names=["SMiLe", "VariationalSMiLe"])
@examples
@given(data=st.data())
def test_from_a_fixed_belief_gamma_rises_with_m(world, rule, data):
    model, x, params = draw_world(data, world, gaps=False)
    gamma = run(model, x[:1], getattr(rules, rule)([0, 1e-5, 1e-3, 0.1, 0.11, 10, 1e4, np.inf]), params).gamma
    rises = gamma.diff("m")
    assert gamma[0] == 0 and (rises >= 0).all()
    assert (rises > 0).all() or gamma.max() == 0 or gamma[-2] > 1 - 1e-9


@crossed(names=["SMiLe"])
@examples
@given(data=st.data())
def test_smile_meets_its_bound_and_never_raises_the_surprise(world, rule, data):
    model, x, params = draw_world(data, world, gaps=False)
    m = data.draw(decades(-4, 4))
    # The first trial at m = ∞ moves all the way, which gives B_max. Each outcome then comes twice.
    result = run(model, np.repeat(x[: LENGTH // 2], 2), rules.SMiLe([m, np.inf]), params)
    surprise, shift = result.confidence_corrected[0].values, result.belief_shift[:, 0].values
    assert_allclose(shift[0], shift[1] * m * surprise[0] / (1 + m * surprise[0]), rtol=1e-6, atol=1e-12)
    assert (surprise[1::2] <= surprise[::2] * (1 + 1e-6) + 1e-12).all()


@crossed(worlds=["gaussian", "student_t"])
@examples
@given(data=st.data(), shift=st.floats(-1e3, 1e3), scale=decades(-4, 4))
def test_units_of_measurement_change_no_divergence(world, rule, data, shift, scale):
    (model, x, params), rule = draw_world(data, world), data.draw(RULES[rule])
    moved = {name: scale * (value + shift * (name == "prior_mean")) for name, value in params.items()}
    before, after = run(model, x, rule, params), run(model, scale * (x + shift), rule, moved)
    assert_allclose(after[[*KLS, "gamma"]].to_dataarray(), before[[*KLS, "gamma"]].to_dataarray(), 1e-5, 1e-6)


@crossed()
@examples
@given(data=st.data(), kept=st.integers(1, LENGTH))
def test_other_sequences_and_later_trials_change_nothing(world, rule, data, kept):
    (model, x, params), rule = draw_world(data, world), data.draw(RULES[rule])
    other = data.draw(trials(WORLDS[world][1]))
    batch = xr.Dataset({"x": (("sequence", "trial"), [other, np.r_[x[:kept], other[kept:]]])})
    together, alone = run(model, batch, rule, params).isel(sequence=1), run(model, x, rule, params)
    assert_allclose(*(one.isel(trial=slice(kept)).to_dataarray() for one in (together, alone)), 1e-6, 1e-9)
