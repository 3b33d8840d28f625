"""The trials behind a belief that is one tempered posterior.

    log belief = prior_power·log π₀ + Σₛ wₛ·(powerₛ·log Lₛ − levelₛ),   wₛ = pending·∏ keptᵣ over r > s

Under a rule that forgets, wₛ decays, and the sum stops where it becomes negligible.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import Blend, Demands
from surprise_ppl.engines.nodes.replay import Apply, Replay, room_for_data, with_trial, written
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.arrays import total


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
        data, zeros = room_for_data(settings, demands, capacity), jnp.zeros((capacity, islands))
        return cls(data, zeros, zeros, zeros, jnp.zeros((), jnp.int32), jnp.ones(islands), jnp.ones(islands))

    @property
    def is_normalised(self) -> Array:
        """Whether the density is as a trial left it, with a total of 1."""
        return (self.length > 0) & (self.pending == 1)

    def faded(self, retention: Array) -> Self:
        return self._replace(
            prior_power=retention * self.prior_power + 1 - retention, pending=retention * self.pending
        )

    def extended(self, trial: Trial, blend: Blend, level: Array, reference_is_prior: bool) -> History:
        """An unobserved trial is written past the end, where it does not count."""
        observed = trial.observed[0]
        prior_power = blend.belief * self.prior_power + blend.prior + reference_is_prior * blend.reference
        return History(
            data=with_trial(self.data, trial, self.length),
            kept=written(self.kept, blend.belief * self.pending, self.length),
            power=written(self.power, blend.likelihood, self.length),
            level=written(self.level, level, self.length),
            length=self.length + observed,
            prior_power=jnp.where(observed, prior_power, self.prior_power),
            pending=jnp.where(observed, 1, self.pending),
        )


class TemperedReplay(Replay):
    """The state is the weight of the next trial back, and the sum so far."""

    def _start(self, apply: Apply, pooled: bool) -> Any:
        power = self.history.prior_power.mean() if pooled else self.history.prior_power
        return self.history.pending, apply(lambda position: power * self._log_prior(position))

    def _with_chunk(self, state: Any, index: Array, apply: Apply, pooled: bool) -> Any:
        (weight, result), present = state, (index >= 0)[:, None]
        kept, power, level = (column[jnp.maximum(index, 0)] for column in self.history[1:4])
        running = weight * jnp.concatenate([jnp.ones_like(kept[:1]), jnp.cumprod(kept * present, axis=0)])
        weights, level = running[:-1] * present * power, (running[:-1] * present * level).sum(axis=0)
        if pooled:
            weights, level = weights.mean(axis=-1, keepdims=True), level.mean()
        log_likelihoods = self._log_likelihoods(index)

        def summed(position: Array) -> Array:
            spread = weights.reshape(len(index), *[1] * (position.ndim - 2), -1)
            return total(spread * log_likelihoods(position)) - level

        return running[-1], jax.tree.map(jnp.add, result, apply(summed))

    def _matters(self, state: Any, end: Array) -> Array:
        return state[0].max() > self.negligible

    def _result(self, state: Any, apply: Apply) -> Any:
        return state[1]
