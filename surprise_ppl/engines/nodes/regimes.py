"""The trials behind a belief in a world that may change: a sum over the time of the last change.

    belief = π₀ · Σₛ renewedₛ · ∏ stayedᵣ over r > s · ∏ Lᵣ/exp(levelᵣ) over r ≥ s

The sum stops where all earlier times together could add nothing, which is soon after the last change.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import Demands
from surprise_ppl.engines.nodes.replay import Apply, Replay, room_for_data, with_trial, written
from surprise_ppl.engines.nodes.space import is_ruled_out, log_zero
from surprise_ppl.model.trial import Trial

_LONGEST_CHUNK = 8  # its trials are written out one by one


class Shares(NamedTuple):
    """Of the belief that the last observed trial left, and of the prior."""

    stayed: Array
    renewed: Array

    def after(self, hazard: Array) -> Shares:
        return Shares((1 - hazard) * self.stayed, self.renewed + hazard * self.stayed)

    def log_mixture(self, log_stayed: Array, log_renewed: Array) -> Array:
        return jnp.logaddexp(_log(self.stayed) + log_stayed, _log(self.renewed) + log_renewed)


class Regimes(NamedTuple):
    """Per-trial arrays have the axes (capacity, islands), and `data` (capacity, *event)."""

    data: Mapping[str, Array]
    shares: Shares
    level: Array
    peak: Array  # the greatest log ratio of belief to prior after the trial
    length: Array
    pending: Shares  # after the hazards since the last observed trial
    settled: Shares  # the same, before the latest hazard

    @classmethod
    def empty(cls, settings: Trial, demands: Demands, islands: int, capacity: int) -> Self:
        data, zeros = room_for_data(settings, demands, capacity), jnp.zeros((capacity, islands))
        whole = Shares(jnp.ones(islands), jnp.zeros(islands))
        return cls(data, Shares(zeros, zeros), zeros, zeros, jnp.zeros((), jnp.int32), whole, whole)

    @property
    def is_normalised(self) -> Array:
        return self.length > 0

    def mixed(self, hazard: Array) -> Self:
        return self._replace(pending=self.pending.after(hazard), settled=self.pending)

    def extended(self, trial: Trial, shares: Shares, level: Array, peak: Array) -> Regimes:
        """An unobserved trial is written past the end, where it does not count."""
        observed, place = trial.observed[0], self.length
        # Before the first trial the belief is the prior.
        first = Shares(0 * shares.stayed, shares.stayed + shares.renewed)
        return self._replace(
            data=with_trial(self.data, trial, place),
            shares=jax.tree.map(
                lambda column, one, later: written(column, jnp.where(place == 0, one, later), place),
                self.shares,
                first,
                shares,
            ),
            level=written(self.level, level, place),
            peak=written(self.peak, peak, place),
            length=place + observed,
            pending=Shares(
                *(jnp.where(observed, new, old) for new, old in zip((1, 0), self.pending, strict=True))
            ),
        )


@dataclass(frozen=True)
class RegimeReplay(Replay):
    """The state is two log ratios to the prior: the product over the trials passed, and the sum so far."""

    shares: Shares | None = None  # by default, the belief is the one that the last observed trial left

    def _start(self, apply: Apply, pooled: bool) -> Any:
        stayed, renewed = self.shares or Shares(jnp.ones(1), jnp.zeros(1))
        renewed += stayed * (self.history.length == 0)
        stayed *= self.history.length > 0

        def constant(share: Array) -> Any:
            value = _log(share.mean() if pooled else share)
            return apply(lambda position: value + jnp.zeros_like(position[0]))

        return constant(stayed), constant(renewed)

    def _with_chunk(self, state: Any, index: Array, apply: Apply, pooled: bool) -> Any:
        (product, result), history = state, self.history
        columns = _log(history.shares.stayed), _log(history.shares.renewed), history.level
        log_likelihoods = self._log_likelihoods(index)

        def chunk(position: Array) -> tuple[Array, Array]:
            def recalled(column: Array) -> Array:
                rows = column[jnp.maximum(index, 0)]
                rows = rows.mean(axis=-1) if pooled else rows
                return rows.reshape(len(index), *[1] * (position.ndim - 2), -1)

            running = jnp.zeros_like(position[0])
            terms = []
            # The first trial's share of staying is zero, so that the rows before it add nothing.
            for fit, stayed, renewed, level in zip(
                log_likelihoods(position), *map(recalled, columns), strict=True
            ):
                running += fit - level
                terms.append(running + renewed)
                running += stayed
            return running, jax.nn.logsumexp(jnp.stack(terms), axis=0)

        steps, terms = (apply(lambda position, part=part: chunk(position)[part]) for part in (0, 1))  # type: ignore[misc]
        return _plus(product, steps), _log_sum(result, _plus(product, terms))

    def _chunk_size(self, position: Array) -> int:
        return min(super()._chunk_size(position), _LONGEST_CHUNK)

    def _matters(self, state: Any, end: Array) -> Array:
        product, result = (jax.tree.leaves(part)[0] for part in state)
        most = product + self.history.peak[end - 1].max()
        return ((most > result + math.log(self.negligible)) & ~is_ruled_out(product)).any()

    def _result(self, state: Any, apply: Apply) -> Any:
        return _plus(state[1], apply(self._log_prior))


def _log(share: Array) -> Array:
    return jnp.where(share > 0, jnp.log(jnp.where(share > 0, share, 1)), log_zero(share))


def _plus[Tree](first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.add, first, second)


def _log_sum(first: Any, second: Any) -> Any:
    """Of two values, or of two values with their slopes."""
    if not isinstance(first, tuple):
        return jnp.logaddexp(first, second)
    share = jax.nn.sigmoid(first[0] - second[0])
    slopes = (jnp.where(part > 0, part * of[1], 0) for part, of in ((share, first), (1 - share, second)))
    return jnp.logaddexp(first[0], second[0]), sum(slopes)
