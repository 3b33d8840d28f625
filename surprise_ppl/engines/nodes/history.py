"""The trials behind a belief, from which its exact density can be found at any point.

    log belief = prior_power·log π₀ + Σₛ wₛ·(powerₛ·log Lₛ − levelₛ),   wₛ = pending·∏ keptᵣ over r > s

Under a rule that forgets, wₛ decays, and the sum stops where it becomes negligible.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.interface import Blend, Demands
from surprise_ppl.engines.model.trial import Trial
from surprise_ppl.engines.nodes.space import Space, floored
from surprise_ppl.numerics.lanes import total

_CHUNK_NUMBERS = 2**13  # evaluated at once, so that they stay in the cache
_LONGEST_CHUNK = 32


class History(NamedTuple):
    """Per-trial arrays have the axes (capacity, islands), and `data` (capacity, *event)."""

    data: Mapping[str, Array]
    kept: Array
    power: Array
    level: Array  # keeps the sum near zero where the belief lies
    length: Array
    prior_power: Array
    pending: Array  # the forgetting since the last trial

    @classmethod
    def empty(cls, settings: Trial, demands: Demands, islands: int, capacity: int) -> Self:
        data = {name: jnp.zeros((capacity, *settings.arguments[name].shape[:-1])) for name in demands.data}
        zeros = jnp.zeros((capacity, islands))
        return cls(data, zeros, zeros, zeros, jnp.zeros((), jnp.int32), jnp.ones(islands), jnp.ones(islands))

    def faded(self, retention: Array) -> Self:
        return self._replace(
            prior_power=retention * self.prior_power + 1 - retention, pending=retention * self.pending
        )

    def extended(self, trial: Trial, blend: Blend, level: Array, reference_is_prior: bool) -> "History":
        """An unobserved trial is written past the end, where it does not count."""
        observed = trial.observed[0]

        def written(column: Array, entry: Any) -> Array:
            return lax.dynamic_update_index_in_dim(
                column, jnp.broadcast_to(entry, column.shape[1:]).astype(column.dtype), self.length, 0
            )

        prior_power = blend.belief * self.prior_power + blend.prior + reference_is_prior * blend.reference
        return History(
            data={name: written(column, trial.arguments[name][..., 0]) for name, column in self.data.items()},
            kept=written(self.kept, blend.belief * self.pending),
            power=written(self.power, blend.likelihood),
            level=written(self.level, level),
            length=self.length + observed,
            prior_power=jnp.where(observed, prior_power, self.prior_power),
            pending=jnp.where(observed, 1, self.pending),
        )


class Replay(NamedTuple):
    """Evaluates beliefs. Positions whose last axis is not the islands' get the islands' mean weights."""

    space: Space
    settings: Trial
    history: History
    negligible: float

    def _chunk_size(self, position: Array) -> int:
        observed = sum(math.prod(site.batch_shape) for site in self.space.program.observed)
        return max(1, min(_LONGEST_CHUNK, _CHUNK_NUMBERS // (position[0].size * observed)))

    def _chunk(
        self, end: Array, size: int, weight: Array, pooled: bool
    ) -> tuple[Callable[[Array], Array], Array]:
        """The sum over the trials just before `end`, and the weight of the one before those."""
        index = end - 1 - jnp.arange(size)
        history, present = self.history, (index >= 0)[:, None]
        data, kept, power, level = jax.tree.map(lambda column: column[jnp.maximum(index, 0)], history[:4])
        running = weight * jnp.concatenate([jnp.ones_like(kept[:1]), jnp.cumprod(kept * present, axis=0)])
        weights, level = running[:-1] * present * power, (running[:-1] * present * level).sum(axis=0)
        if pooled:
            weights, level = weights.mean(axis=-1, keepdims=True), level.mean()
        trials = self.settings.replaced({name: jnp.moveaxis(values, 0, -1) for name, values in data.items()})

        def summed(position: Array) -> Array:
            spread = weights.reshape(size, *[1] * (position.ndim - 2), -1)
            return total(spread * floored(self.space.log_likelihood(trials, position))) - level

        return summed, running[-1]

    def _fold(self, position: Array, pooled: bool, apply: Callable[[Callable[[Array], Array]], Any]) -> Any:
        size = self._chunk_size(position)

        def add_chunk(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            end, weight, result = state
            summed, weight = self._chunk(end, size, weight, pooled)
            return end - size, weight, jax.tree.map(jnp.add, result, apply(summed))

        start = self.history.length, self.history.pending, apply(lambda at: self._prior_term(at, pooled))
        return lax.while_loop(lambda state: self._matters(*state[:2]), add_chunk, start)[2]

    def _matters(self, end: Array, weight: Array) -> Array:
        return (end > 0) & (weight.max() > self.negligible)

    def _prior_term(self, position: Array, pooled: bool) -> Array:
        power = self.history.prior_power
        return (power.mean() if pooled else power) * floored(self.space.log_prior(self.settings, position))

    def log_belief(self, position: Array, pooled: bool = False) -> Array:
        return floored(self._fold(position, pooled, lambda summed: summed(position)))

    def log_belief_and_slope(self, position: Array) -> tuple[Array, Array]:
        """With pooled weights. The loop's length is not static, so the slope is taken inside it."""
        return self._fold(position, True, lambda summed: with_slope(summed, position))

    def differentiable_log_belief(self, position: Array) -> Array:
        """The same sum as a scan over the whole capacity, which reverse-mode differentiation needs."""
        size = max(self._chunk_size(position), 8)

        @jax.checkpoint
        def add_chunk(state: tuple[Array, Array], end: Array) -> tuple[tuple[Array, Array], None]:
            def add() -> tuple[Array, Array]:
                summed, weight = self._chunk(end, size, state[0], pooled=False)
                return weight, state[1] + summed(position)

            # A weight of 0 can still have a gradient, so the latest trials always count.
            return lax.cond(
                self._matters(end, state[0]) | (end == self.history.length), add, lambda: state
            ), None

        ends = self.history.length - size * jnp.arange(
            math.ceil(len(self.history.kept) / size), dtype=jnp.int32
        )
        return lax.scan(add_chunk, (self.history.pending, self._prior_term(position, False)), ends)[0][1]


def with_slope(pointwise: Callable[[Array], Array], position: Array) -> tuple[Array, Array]:
    """A function of each point alone, and its gradient at each."""
    value, pull_back = jax.vjp(pointwise, position)
    return value, pull_back(jnp.ones_like(value))[0]
