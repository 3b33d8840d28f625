"""Finding a belief's exact density at any point, by going back through the trials behind it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.interface import Demands
from surprise_ppl.engines.nodes.space import Space, floored
from surprise_ppl.model.trial import Trial

_CHUNK_NUMBERS = 2**13  # evaluated at once, so that they stay in the cache
_LONGEST_CHUNK = 32

type Pointwise = Callable[[Array], Array]
type Apply = Callable[[Pointwise], Any]  # gives a function's values at the points, and perhaps its slopes


def with_slope(pointwise: Pointwise, position: Array) -> tuple[Array, Array]:
    """A function of each point alone, and its gradient at each."""
    value, pull_back = jax.vjp(pointwise, position)
    return value, pull_back(jnp.ones_like(value))[0]


def room_for_data(settings: Trial, demands: Demands, capacity: int) -> dict[str, Array]:
    return {name: jnp.zeros((capacity, *settings.arguments[name].shape[:-1])) for name in demands.data}


def written(column: Array, entry: Any, place: Array) -> Array:
    entry = jnp.broadcast_to(entry, column.shape[1:]).astype(column.dtype)
    return lax.dynamic_update_index_in_dim(column, entry, place, 0)


def with_trial(data: Mapping[str, Array], trial: Trial, place: Array) -> dict[str, Array]:
    return {name: written(column, trial.arguments[name][..., 0], place) for name, column in data.items()}


@dataclass(frozen=True)
class Replay:
    """A subclass says how a chunk of trials changes its running state.

    With `pooled`, positions whose last axis is not the islands' get the islands' mean weights.
    """

    space: Space
    settings: Trial
    history: Any
    negligible: float

    def _start(self, apply: Apply, pooled: bool) -> Any:
        raise NotImplementedError

    def _with_chunk(self, state: Any, index: Array, apply: Apply, pooled: bool) -> Any:
        """`index` runs back in time, and is negative before the first trial."""
        raise NotImplementedError

    def _matters(self, state: Any, end: Array) -> Array:
        """Whether the trials before `end` could still change the result."""
        raise NotImplementedError

    def _result(self, state: Any, apply: Apply) -> Any:
        raise NotImplementedError

    def _log_prior(self, position: Array) -> Array:
        return floored(self.space.log_prior(self.settings, position))

    def _log_likelihoods(self, index: Array) -> Pointwise:
        rows = {name: column[jnp.maximum(index, 0)] for name, column in self.history.data.items()}
        trials = self.settings.replaced({name: jnp.moveaxis(values, 0, -1) for name, values in rows.items()})
        return lambda position: floored(self.space.log_likelihood(trials, position))

    def _chunk_size(self, position: Array) -> int:
        observed = sum(math.prod(site.batch_shape) for site in self.space.program.observed)
        return max(1, min(_LONGEST_CHUNK, _CHUNK_NUMBERS // (position[0].size * observed)))

    def _fold(self, position: Array, pooled: bool, apply: Apply) -> Any:
        size = self._chunk_size(position)
        _, state = lax.while_loop(
            lambda at: (at[0] > 0) & self._matters(at[1], at[0]),
            lambda at: (at[0] - size, self._with_chunk(at[1], at[0] - 1 - jnp.arange(size), apply, pooled)),
            (self.history.length, self._start(apply, pooled)),
        )
        return self._result(state, apply)

    def log_belief(self, position: Array, pooled: bool = False) -> Array:
        return floored(self._fold(position, pooled, lambda pointwise: pointwise(position)))

    def log_belief_and_slope(self, position: Array) -> tuple[Array, Array]:
        """With pooled weights. The loop's length is not static, so the slope is taken inside it."""
        return self._fold(position, True, lambda pointwise: with_slope(pointwise, position))

    def differentiable_log_belief(self, position: Array) -> Array:
        """The same as a scan over the whole capacity, which reverse-mode differentiation needs."""
        size, length = max(self._chunk_size(position), 8), self.history.length

        def apply(pointwise: Pointwise) -> Array:
            return pointwise(position)

        @jax.checkpoint
        def add_chunk(state: Any, end: Array) -> tuple[Any, None]:
            # A weight of 0 can still have a gradient, so the latest trials always count.
            return lax.cond(
                ((end > 0) & self._matters(state, end)) | (end == length),
                lambda: self._with_chunk(state, end - 1 - jnp.arange(size), apply, pooled=False),
                lambda: state,
            ), None

        ends = length - size * jnp.arange(math.ceil(len(self.history.level) / size), dtype=jnp.int32)
        return self._result(lax.scan(add_chunk, self._start(apply, False), ends)[0], apply)
