"""The online EM baseline, against enumeration of every hidden path."""

from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest

import surprise_ppl as sp
from surprise_ppl.replications.online_em import Counts, advance, online_em


def enumerated(start, joints, sizes, room, x, shape):
    """Expected counts jointly with the last state. Later steps discount earlier ones."""
    weights = sizes * np.array([np.prod(1 - sizes[t + 1 :]) for t in range(len(sizes))])
    present, switches, moves = np.zeros(2), np.zeros((2, 2, 2)), np.zeros((2, 2, *shape))
    for path in product([0, 1], repeat=len(joints) + 1):
        chance = start[path[0]] * np.prod([joint[path[t], path[t + 1]] for t, joint in enumerate(joints)])
        present[path[-1]] += chance
        for t, weight in enumerate(weights):
            switches[path[-1], path[t], path[t + 1]] += chance * weight
            moves[path[-1], path[t + 1], room[t], x[t]] += chance * weight
    return [counts / present.sum() for counts in (present, switches, moves)]


@pytest.mark.parametrize("sizes", [1 / np.arange(1, 9), np.full(8, 0.2)], ids=["running mean", "constant"])
def test_at_fixed_parameters_the_counts_are_the_smoothed_ones(sizes):
    rng = np.random.default_rng(0)
    start, switches, moves = (rng.dirichlet(np.ones(n), rows) for n, rows in [(2, ()), (2, 2), (4, (2, 3))])
    room, x = rng.integers(3, size=8), rng.integers(4, size=8)
    joints = [switches * moves[:, r, seen] for r, seen in zip(room, x, strict=True)]
    counts = Counts(start, np.zeros((2, 2, 2)), np.zeros((2, 2, 3, 4)))
    with jax.enable_x64(True):
        step = jax.jit(advance)
        for now in zip(joints, room, x, sizes, strict=True):
            counts = step(counts, *now)
    for ours, expected in zip(counts, enumerated(start, joints, sizes, room, x, (3, 4)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-12, atol=1e-16)


def settings(**columns):
    usual = {"memory": 100.0, "growth": 1.0, "switching": 0.01, "jitter": 0.03, "first": 1.0}
    return pd.DataFrame(usual | columns)


def test_while_learning_each_step_uses_the_parameters_of_the_counts_so_far():
    task = sp.tasks.maze(7, hazard=0.3, side=3, seed=[4])
    ours = online_em(task, settings(memory=[3.0], growth=0.5, switching=0.2, jitter=0.0, first=0.9)).squeeze()
    room, x, truth = (task[name].values[0] for name in ("room", "x", "true_p"))
    start, sizes = np.array([0.9, 0.1]), 1 / (3 + 0.5 * np.arange(1, 8))
    guess = [np.array([[0.8, 0.2], [0.2, 0.8]]) / 2, np.full((2, 9, 8), 1 / 144)]
    switches, moves, joints = guess[0] * 2, guess[1] * 18, []
    for t in range(7):
        joints.append(switches * moves[:, room[t], x[t]])
        present, *counts = enumerated(start, joints, sizes[: t + 1], room, x, (9, 8))
        counts = [c.sum(axis=0) + g * np.prod(1 - sizes[: t + 1]) for c, g in zip(counts, guess, strict=True)]
        switches, moves = (c / c.sum(axis=-1, keepdims=True) for c in counts)
        error = np.square(np.tensordot(present, moves, 1) - truth[t]).sum()
        assert ours.squared_error[t] == pytest.approx(error, rel=1e-8)


def test_it_finds_the_true_model_whichever_hidden_state_takes_which_environment():
    task = sp.tasks.maze(20_000, hazard=0.01, seed=[0, 1])
    learnt = online_em(task, settings(first=[1.0, 0.0]), every=10)
    assert abs(learnt.learnt - task.layouts).max() < 0.12
    assert abs(learnt.switching - 0.01).max() < 0.004
    assert (((learnt.in_first > 0.5) == (task.environment == 0)).mean("trial") > 0.97).all()
