from functools import partial

import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.tasks import maze, oddball, roving, volatile_categorical, volatile_gaussian

UNLIKELY = 1e-3


def has_rate(events, rate):
    events = np.asarray(events)
    return stats.binomtest(int(events.sum()), events.size, rate).pvalue > UNLIKELY


def is_calibrated(x, p):
    """Outcomes match the stated probabilities in each class, and follow their changes."""
    surplus = (x[..., None] == np.arange(p.shape[-1])) - p
    along_p = (surplus * p).sum(axis=-1, keepdims=True)
    scores = np.concatenate([surplus, along_p], axis=-1).reshape(-1, p.shape[-1] + 1)
    return (np.abs(scores.sum(axis=0)) <= 4 * np.sqrt(np.square(scores).sum(axis=0))).all()


@pytest.mark.parametrize(
    "task",
    [volatile_gaussian, volatile_categorical, maze, partial(oddball, gap=2), partial(roving, classes=3)],
)
def test_a_sequence_depends_on_its_own_seed_alone(task):
    several = task(3000, hazard=0.05, seed=[7, 2, 11])
    for trials in (1, 101):
        xr.testing.assert_identical(
            several.sel(seed=2).isel(trial=slice(trials)), task(trials, hazard=0.05, seed=2)
        )
    assert (several.x.sel(seed=7) != several.x.sel(seed=11)).any()
    assert not several.change[:, 0].any()
    assert has_rate(several.change[:, 1:], 0.05)


def test_volatile_gaussian():
    task = volatile_gaussian(20_000, hazard=0.1, noise=5.0, seed=range(5))
    mean, change = sp.tasks.truths(task)["mean"].values, task.change.values
    assert np.array_equal(np.diff(mean) != 0, change[:, 1:])
    assert stats.kstest(mean[change], stats.norm.cdf).pvalue > UNLIKELY
    assert stats.kstest((task.x.values - mean).ravel(), stats.norm(0, 5).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("concentration", [1e-6, 0.01, 0.25, 5])
def test_volatile_categorical(concentration):
    task = volatile_categorical(100_000, hazard=0.5, concentration=concentration)
    p, change = sp.tasks.truths(task)["p"].values, task.change.values
    np.testing.assert_allclose(p.sum(axis=-1), 1, rtol=1e-15)
    assert not np.diff(p, axis=0)[~change[1:]].any()
    assert is_calibrated(task.x.values, p)
    for edge in (1e-200, 1e-20, 0.1, 0.3, 0.9):  # a class's probability has a Beta distribution
        assert has_rate(p[change, 1] < edge, special.betainc(concentration, 4 * concentration, edge))


@pytest.mark.parametrize("side", [3, 4, 5])
def test_the_maze_is_a_walk_on_a_torus_and_on_a_renamed_copy(side):
    task = maze(5000, hazard=0.02, side=side, seed=3)
    first, second = matrices = sp.tasks.between_rooms(task.layouts).values
    ring = np.roll(np.eye(side), 1, axis=0) + np.roll(np.eye(side), -1, axis=0)
    assert np.array_equal(first, (np.kron(ring, np.eye(side)) + np.kron(np.eye(side), ring)) / 4)
    assert set(np.unique(second)) == {0, 0.25}
    assert not np.array_equal(first, second)
    np.testing.assert_allclose(np.linalg.eigvalsh(second), np.linalg.eigvalsh(first), atol=1e-6)

    room, reached, environment = task.room.values, task.next_room.values, task.environment.values
    assert np.array_equal(room[1:], reached[:-1])
    assert np.array_equal(np.diff(environment, prepend=0) != 0, task.change)
    assert (matrices[environment, room, reached] == 0.25).all()
    assert [np.delete(np.arange(side**2), r)[x] for r, x in zip(room, task.x.values, strict=True)] == [
        *reached
    ]
    assert np.array_equal(sp.tasks.truths(task)["p"], task.layouts.values[environment])
    assert is_calibrated(task.x.values, task.true_p.values[np.arange(5000), room])


@pytest.mark.parametrize(("probability", "gap"), [(0.2, 0), (0.15, 3), (0.25, 3), (0, 1)])
def test_oddball(probability, gap):
    task = oddball(50_000, probability=probability, gap=gap, hazard=0.01)
    x, p, deviant = task.x.values, task.true_p.values, task.deviant.values
    assert has_rate(deviant, probability)
    if probability:
        assert np.diff(np.flatnonzero(deviant), prepend=-1).min() == gap + 1
    assert np.array_equal(x == deviant, task.change.values.cumsum() % 2 == 0)
    assert np.array_equal(x[p % 1 == 0], p[p % 1 == 0])
    assert is_calibrated(x, np.stack([1 - p, p], axis=-1))


@pytest.mark.parametrize("classes", [2, 7])
def test_roving(classes):
    task = roving(50_000, slow=0.05, fast=0.6, classes=classes)
    x, deviant, repetition = task.x.values, task.deviant.values, task.repetition.values
    assert np.array_equal(np.diff(x, prepend=x[0]) != 0, deviant)
    assert np.array_equal(repetition[1:], np.where(deviant[1:], 0, repetition[:-1] + 1))
    assert np.array_equal(np.diff(task.regime, prepend=0) != 0, task.change)
    assert has_rate(deviant[task.regime == 0], 0.05)
    assert has_rate(deviant[task.regime == 1], 0.6)
    assert is_calibrated(x[1:], task.true_p.values[np.arange(1, len(x)), x[:-1]])


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [
        (volatile_gaussian, "noise", -1),
        (volatile_categorical, "concentration", 0),
        (volatile_categorical, "classes", 1),
        (volatile_categorical, "classes", 10**9),
        (maze, "side", 2),
        (maze, "hazard", "often"),
        (maze, "seed", [1, 1]),
        (oddball, "gap", -1),
        (partial(oddball, gap=4), "probability", 0.21),
        (roving, "fast", 1.5),
        (roving, "trials", 0),
    ],
)
def test_bad_parameters_are_named(task, name, value):
    with pytest.raises(sp.InputError, match=f"task's {name} must be"):
        task(**{name: value})


def test_draws_follow_the_stated_distributions():
    task = sp.tasks.gaussian_jumps(20_000, hazard=0.1, noise=3.0, low=5.0, high=45.0, seed=range(10))
    mean, change = task.true_mean.values, task.change.values
    assert not change[:, 0].any()
    assert np.array_equal(np.diff(mean) != 0, change[:, 1:])
    assert stats.binomtest(change.sum(), change[:, 1:].size, 0.1).pvalue > 1e-3
    assert stats.kstest(mean[change], stats.uniform(5, 40).cdf).pvalue > 1e-3
    assert stats.kstest((task.x.values - mean).ravel(), stats.norm(0, 3).cdf).pvalue > 1e-3
    assert (task.noise, task.attrs["start_mean"], task.attrs["start_sd"]) == (3, 25, 3)
    assert sp.tasks.truths(task)["mean"].name == "true_mean"


def test_gaussian_jumps_depend_on_their_own_seed_alone():
    several = sp.tasks.gaussian_jumps(300, seed=[7, 2, 11])
    assert several.x.dims == ("seed", "trial")
    xr.testing.assert_identical(
        several.sel(seed=2).isel(trial=slice(100)), sp.tasks.gaussian_jumps(100, seed=2)
    )
    assert not np.isin(several.x.sel(seed=7), several.x.sel(seed=11)).any()


@pytest.mark.parametrize(("hazard", "means"), [(0, 1), (1, 50)])
def test_extreme_hazards(hazard, means):
    assert len(np.unique(sp.tasks.gaussian_jumps(50, hazard=hazard).true_mean)) == means


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("trials", 0),
        ("trials", 2.5),
        ("hazard", 1.1),
        ("hazard", [0.1]),
        ("noise", 0),
        ("noise", np.nan),
        ("low", -np.inf),
        ("high", -20),
        ("seed", -1),
        ("seed", None),
        ("seed", []),
        ("seed", [1, 1]),
        ("seed", "one"),
    ],
)
def test_bad_parameters_of_gaussian_jumps_are_named(name, value):
    with pytest.raises(sp.InputError, match=f"task's {name} must be"):
        sp.tasks.gaussian_jumps(**{name: value})


@pytest.mark.parametrize("task", [sp.tasks.random_walk, sp.tasks.restless_bandit, sp.tasks.hidden_markov])
def test_a_longer_drifting_sequence_starts_with_the_shorter(task):
    xr.testing.assert_identical(task(300, seed=[7, 2]).sel(seed=2).isel(trial=slice(101)), task(101, seed=2))


def test_drifting_means():
    walk = sp.tasks.random_walk(5000, step=0.5, noise=2.0)
    bandit = sp.tasks.restless_bandit(5000, decay=0.2)
    mean = bandit.true_mean.values - 50
    chosen = bandit.true_mean.isel(option=bandit.arm)
    steps = np.diff(walk.true_mean) / 0.5, (mean[1:] - 0.8 * mean[:-1]) / 2.8
    for standard in (*steps, (walk.x - walk.true_mean) / 2, (bandit.x - chosen) / 4):
        assert stats.kstest(np.ravel(standard), stats.norm.cdf).pvalue > UNLIKELY


def test_hidden_markov():
    task = sp.tasks.hidden_markov(20_000, switch=0.1, confusion=0.3, classes=3)
    regime = sp.tasks.truths(task)["regime"].values
    assert np.array_equal(np.diff(regime) != 0, task.change[1:]) and has_rate(task.change[1:], 0.1)
    assert is_calibrated(task.x.values, (0.15 + 0.55 * np.eye(3))[regime])


@pytest.mark.parametrize("noise", [None, 0.5])
def test_changing_volatility_follows_its_equations(noise):
    task = sp.tasks.changing_volatility(40, omega2=-3.0, omega3=-4.0, kappa=0.7, noise=noise, seed=range(300))
    volatility, tendency = task["true_volatility"], task["true_tendency"]
    assert float(volatility.diff("trial").std()) == pytest.approx(np.exp(-2), rel=0.03)
    steps = tendency.diff("trial") / np.exp((0.7 * volatility - 3) / 2)
    assert float(steps.std()) == pytest.approx(1, rel=0.03)
    chance = 1 / (1 + np.exp(-tendency))
    errors = (
        (task["x"] - tendency) / noise if noise else (task["x"] - chance) / (chance * (1 - chance)) ** 0.5
    )
    assert float(errors.mean()) == pytest.approx(0, abs=0.04)
    assert float(errors.std()) == pytest.approx(1, rel=0.1)
