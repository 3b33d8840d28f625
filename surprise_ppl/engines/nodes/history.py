"""The trials behind a belief, and replaying them to find its exact density at any point.

Per-trial arrays have the axes (capacity, islands), and a history's `data` have (capacity, *event).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.interface import Blend, Needs
from surprise_ppl.engines.nodes.space import Space, floored, is_ruled_out, log_zero
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.arrays import linear_combination, select, total

_CHUNK_NUMBERS = 2**13  # So many are evaluated at once, so that they stay in the cache.
_LONGEST_CHUNK = 32

type Pointwise = Callable[[Array], Array]
type Apply = Callable[[Pointwise], Any]  # gives a function's values at the points, and perhaps its slopes


def with_slope(pointwise: Pointwise, position: Array) -> tuple[Array, Array]:
    """A function of each point alone, and its gradient at each."""
    value, pull_back = jax.vjp(pointwise, position)
    return value, pull_back(jnp.ones_like(value))[0]


def room_for_data(settings: Trial, needs: Needs, capacity: int) -> dict[str, Array]:
    return {name: jnp.zeros((capacity, *settings.arguments[name].shape[:-1])) for name in needs.data}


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

    def _result(self, state: Any, apply: Apply, pooled: bool) -> Any:
        raise NotImplementedError

    def _log_prior(self, position: Array) -> Array:
        return floored(self.space.log_prior(self.settings, position))

    def _log_likelihoods(self, index: Array) -> Pointwise:
        rows = {name: column[jnp.maximum(index, 0)] for name, column in self.history.data.items()}
        trials = self.settings.replaced({name: jnp.moveaxis(values, 0, -1) for name, values in rows.items()})
        return lambda position: floored(self.space.log_likelihood(trials, position))

    def _chunk_size(self, position: Array) -> int:
        observed = sum(math.prod(site.batch_shape) for site in self.space.program.observed) * self.space.cases
        return max(1, min(_LONGEST_CHUNK, _CHUNK_NUMBERS // (position[0].size * observed)))

    def _fold(self, position: Array, pooled: bool, apply: Apply) -> Any:
        size = self._chunk_size(position)
        _, state = lax.while_loop(
            lambda at: (at[0] > 0) & self._matters(at[1], at[0]),
            lambda at: (at[0] - size, self._with_chunk(at[1], at[0] - 1 - jnp.arange(size), apply, pooled)),
            (self.history.length, self._start(apply, pooled)),
        )
        return self._result(state, apply, pooled)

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
        return self._result(lax.scan(add_chunk, self._start(apply, False), ends)[0], apply, False)


class History(NamedTuple):
    """The trials behind a belief that is one tempered posterior.

        log belief = prior_power·log π₀ + Σₛ wₛ·(powerₛ·log Lₛ − levelₛ),   wₛ = pending·∏ keptᵣ over r > s

    Under a rule that forgets, wₛ decays, and the sum stops where it becomes negligible.
    """

    data: Mapping[str, Array]
    kept: Array
    power: Array
    level: Array  # It keeps the sum near zero where the belief lies.
    length: Array
    prior_power: Array
    pending: Array  # the forgetting since the last trial

    @classmethod
    def empty(cls, settings: Trial, needs: Needs, islands: int, capacity: int) -> Self:
        data, zeros = room_for_data(settings, needs, capacity), jnp.zeros((capacity, islands))
        return cls(data, zeros, zeros, zeros, jnp.zeros((), jnp.int32), jnp.ones(islands), jnp.ones(islands))

    @property
    def is_normalised(self) -> Array:
        """Whether the density is as a trial left it, with a total of 1."""
        return (self.length > 0) & (self.pending == 1)

    def faded(self, retention: Array) -> Self:
        return self._replace(
            prior_power=retention * self.prior_power + 1 - retention, pending=retention * self.pending
        )

    def extended(self, trial: Trial, level: Array, blend: Blend) -> History:
        """An unobserved trial is written past the end, where it does not count."""
        observed = trial.observed[0]
        prior_power = blend.belief * self.prior_power + blend.prior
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

    def _result(self, state: Any, apply: Apply, pooled: bool) -> Any:
        return state[1]


_LONGEST_UNROLLED = 8  # Trials in a chunk that is written out step by step.


class Shares(NamedTuple):
    """Of the belief that the last observed trial left, and of the prior."""

    stayed: Array
    renewed: Array

    def after(self, hazard: Array) -> Shares:
        return Shares((1 - hazard) * self.stayed, self.renewed + hazard * self.stayed)

    def log_mixture(self, log_stayed: Array, log_renewed: Array) -> Array:
        return jnp.logaddexp(_log(self.stayed) + log_stayed, _log(self.renewed) + log_renewed)


class Regimes(NamedTuple):
    """The trials behind a belief in a world that may change: a sum over the time of the last change.

        belief = π₀ · Σₛ renewedₛ · ∏ stayedᵣ over r > s · ∏ Lᵣ/exp(levelᵣ) over r ≥ s

    The sum stops where all earlier times together could add nothing, which is soon after the last change.
    """

    data: Mapping[str, Array]
    shares: Shares
    level: Array
    peak: Array  # the greatest log ratio of belief to prior after the trial
    length: Array
    pending: Shares  # after the hazards since the last observed trial
    settled: Shares  # the same, before the latest hazard

    @classmethod
    def empty(cls, settings: Trial, needs: Needs, islands: int, capacity: int) -> Self:
        data, zeros = room_for_data(settings, needs, capacity), jnp.zeros((capacity, islands))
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

    shares: Shares | None = None  # By default the belief is the one that the last observed trial left.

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
        return min(super()._chunk_size(position), _LONGEST_UNROLLED)

    def _matters(self, state: Any, end: Array) -> Array:
        product, result = (jax.tree.leaves(part)[0] for part in state)
        most = product + self.history.peak[end - 1].max()
        return ((most > result + math.log(self.negligible)) & ~is_ruled_out(product)).any()

    def _result(self, state: Any, apply: Apply, pooled: bool) -> Any:
        return _plus(state[1], apply(self._log_prior))


class _Row(NamedTuple):
    retention: Array
    stayed: Array
    renewed: Array
    belief: Array
    prior: Array
    likelihood: Array
    level: Array


class Steps(NamedTuple):
    """The trials behind a belief under a rule that has a hazard, and also a leak or other powers.

    No sum over past trials gives such a belief, so a replay takes every step again, from the prior on.
    """

    data: Mapping[str, Array]
    rows: _Row  # Each has the axes (capacity, islands).
    length: Array
    retention: Array  # This and `pending` are what has happened since the last trial.
    pending: Shares
    settled: Shares

    @classmethod
    def empty(cls, settings: Trial, needs: Needs, islands: int, capacity: int) -> Self:
        rows = _Row._make(jnp.zeros((capacity, islands)) for _ in _Row._fields)
        whole, none = Shares(jnp.ones(islands), jnp.zeros(islands)), jnp.zeros((), jnp.int32)
        return cls(room_for_data(settings, needs, capacity), rows, none, jnp.ones(islands), whole, whole)

    @property
    def level(self) -> Array:
        return self.rows.level

    @property
    def is_normalised(self) -> Array:
        return (self.length > 0) & (self.retention == 1)

    def faded(self, retention: Array) -> Self:
        return self._replace(retention=retention * self.retention)

    def mixed(self, hazard: Array) -> Self:
        return self._replace(pending=self.pending.after(hazard))

    def extended(self, trial: Trial, shares: Shares, level: Array, blend: Blend) -> Steps:
        row = _Row._make((self.retention, *shares, *blend[:3], level))
        rows = jax.tree.map(lambda column, entry: written(column, entry, self.length), self.rows, row)
        data = with_trial(self.data, trial, self.length)
        return Steps(data, rows, self.length + 1, jnp.ones_like(self.retention), self.settled, self.settled)


@dataclass(frozen=True)
class StepReplay(Replay):
    """The state is the log belief. The index counts back from the end, so it is turned round."""

    shares: Shares | None = None  # By default the pending hazard is left out.

    def _start(self, apply: Apply, pooled: bool) -> Any:
        return apply(self._log_prior)

    def _before_trial(
        self, belief: Any, retention: Array, stayed: Array, renewed: Array, apply: Apply
    ) -> Any:
        rest = apply(lambda position: (1 - retention) * self._log_prior(position) + _log(stayed))
        fresh = apply(lambda position: self._log_prior(position) + _log(renewed))
        return _log_sum(_plus(linear_combination((retention, belief)), rest), fresh)

    def _with_chunk(self, state: Any, index: Array, apply: Apply, pooled: bool) -> Any:
        def step(belief: Any, back: Array) -> tuple[Any, None]:
            place = self.history.length - 1 - jnp.maximum(back, 0)
            row = _Row._make(
                column[place].mean() if pooled else column[place] for column in self.history.rows
            )
            before = self._before_trial(belief, row.retention, row.stayed, row.renewed, apply)
            fit = self._log_likelihoods(place[None])
            rest = apply(lambda at: row.prior * self._log_prior(at) + row.likelihood * fit(at)[0] - row.level)
            return select(back >= 0, _plus(linear_combination((row.belief, before)), rest), belief), None

        return lax.scan(step, state, index)[0]

    def _matters(self, state: Any, end: Array) -> Array:
        return jnp.asarray(True)

    def _result(self, state: Any, apply: Apply, pooled: bool) -> Any:
        parts = self.history.retention, *(self.shares or self.history.settled)
        retention, stayed, renewed = (part.mean() if pooled else part for part in parts)
        return self._before_trial(state, retention, stayed, renewed, apply)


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
