"""x"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jax import Array

ENVIRONMENTS = 2
_FLOOR = 1e-12  # It is added to every count, so that no move is impossible.


class Settings(NamedTuple):
    """Step t, counted from 1, has the size 1 / (`memory` + `growth` × t)."""

    memory: Array  # It is also how many steps the first guess is worth.
    growth: Array  # 0 keeps the step size constant, and 1 gives a running mean.
    switching: Array  # This is the first guess at the probability of a switch.
    jitter: Array  # This is the sd of the first guess's log probabilities of moves.
    first: Array  # Hidden state 0 starts with this probability.


class Counts(NamedTuple):
    """Expectations per step. The first axis is the present environment, and sums out."""

    present: Array  # [present], its probability
    switches: Array  # [present, from environment, to environment]
    moves: Array  # [present, environment, room, class]


def advance(counts: Counts, joint: Array, room: Array, x: Array, size: Array) -> Counts:
    """Take the E step. `joint[a, b]` is P(going from environment a to b, and seeing this move)."""
    carry = joint / (counts.present @ joint).sum()
    pair = counts.present[:, None] * carry
    present = pair.sum(axis=0)

    def carried(values: Array) -> Array:
        weights = (1 - size) * carry.reshape(carry.shape + (1,) * (values.ndim - 1))
        return weights[0] * values[0] + weights[1] * values[1]

    same = jnp.eye(ENVIRONMENTS)
    return Counts(
        present,
        carried(counts.switches) + size * same[:, None, :] * pair,
        carried(counts.moves).at[:, :, room, x].add(size * same * present),
    )


def _probabilities(counts: Array) -> Array:
    """Take the M step, which normalises the expected counts."""
    pooled = counts[0] + counts[1] + _FLOOR
    return pooled / pooled.sum(axis=-1, keepdims=True)


def _first_guess(settings: Settings, noise: Array) -> Counts:
    present = jnp.stack([settings.first, 1 - settings.first])
    switches = jnp.where(jnp.eye(ENVIRONMENTS), 1 - settings.switching, settings.switching) / ENVIRONMENTS
    moves = jax.nn.softmax(settings.jitter * noise) / (ENVIRONMENTS * noise.shape[1])
    return Counts(present, jnp.tensordot(present, switches, 0), jnp.tensordot(present, moves, 0))


def _learn(settings: Settings, noise: Array, layouts: Array, steps: dict[str, Array]) -> dict[str, Array]:
    """Learn one sequence under one setting. `steps` come in segments, and each segment's end is reported."""

    def step(counts: Counts, now: dict[str, Array]) -> tuple[Counts, None]:
        seen = _probabilities(counts.moves[:, :, now["room"]])[:, now["x"]]
        size = 1 / (settings.memory + settings.growth * now["number"])
        return advance(counts, _probabilities(counts.switches) * seen, now["room"], now["x"], size), None

    def segment(counts: Counts, part: dict[str, Array]) -> tuple[Counts, dict[str, Array]]:
        counts, _ = jax.lax.scan(step, counts, part)
        moves = _probabilities(counts.moves)
        estimate = counts.present[0] * moves[0] + counts.present[1] * moves[1]
        error = jnp.square(estimate - layouts[part["environment"][-1]]).sum()
        return counts, {"squared_error": error, "present": counts.present}

    counts, reported = jax.lax.scan(segment, _first_guess(settings, noise), steps)
    moves, switches = _probabilities(counts.moves), _probabilities(counts.switches)
    # The hidden states have no names of their own. They take those of the nearer layouts, in hindsight.
    crossed = jnp.square(moves[::-1] - layouts).sum() < jnp.square(moves - layouts).sum()
    order = jnp.where(crossed, jnp.array([1, 0]), jnp.array([0, 1]))
    return {
        "squared_error": reported["squared_error"],
        "in_first": reported["present"][:, order[0]],
        "learnt": moves[order],
        "switching": switches[order, order[::-1]],
    }


@jax.jit
def _learn_all(settings: Settings, *sequences: Any) -> dict[str, Array]:
    """Seeds advance together, and settings in turn, so that the counts stay in the processor's cache."""
    return jax.lax.map(lambda one: jax.vmap(partial(_learn, one))(*sequences), settings)


def online_em(task: xr.Dataset, settings: pd.DataFrame, every: int = 1) -> xr.Dataset:
    """Learn each seed of `sp.tasks.maze` under each row of `settings`, with the columns of `Settings`.

    Returns:
        Once in `every` steps, the `squared_error` of the two learnt matrices, weighted by the inferred
        environment, against the one in force; and `in_first`, the inferred probability of environment 0.
        At the end, the `learnt` matrices and probabilities of `switching`. The error is the same whichever
        hidden state stands for which environment; for the rest they are matched at the end.
    """
    seeds, length = task.seed.values, task.sizes["trial"] // every * every
    numbered = task.assign(number=xr.ones_like(task.x).cumsum("trial").variable)
    steps = {
        name: numbered[name].values[:, :length].reshape(len(seeds), -1, every)
        for name in ("x", "room", "environment", "number")
    }
    # This random stream is separate from those that drew the task.
    noise = np.stack([np.random.default_rng([1, seed]).normal(size=task.layouts.shape[1:]) for seed in seeds])
    values = Settings(*(settings[name].to_numpy(float) for name in Settings._fields))
    with jax.enable_x64(True):
        learnt = jax.device_get(_learn_all(values, noise, task.layouts.values, steps))
    dims = {"learnt": task.layouts.dims[1:], "switching": ("layout",)}
    return xr.Dataset(
        {name: (("setting", "seed", *dims.get(name, ["trial"])), array) for name, array in learnt.items()},
        {"seed": seeds, "trial": task.trial.values[every - 1 : length : every]},
    )
