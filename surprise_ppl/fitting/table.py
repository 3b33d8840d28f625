"""The observer's outputs interpolated in one parameter, for engines too slow to run at every step.

Each sequence has its own panels, and in each the outputs are a parabola through three knots. As in adaptive
Simpson quadrature, a panel is tested against the engine at its quarter points and then halved there. Only
panels that hold a draw are tested, so the work goes where the posterior lies, and a jump in the likelihood is
narrowed down until no draw is near it. Knots are placed on the arcsinh of the parameter's standard value.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.drivers.batching.sinks import require_memory
from surprise_ppl.errors import InputError
from surprise_ppl.fitting.behaviour import Behaviour
from surprise_ppl.fitting.likelihood import STATIC, Likelihood, Scanned, where_usable
from surprise_ppl.fitting.threads import Progress, compiled, in_threads, jitted, silent

TOLERANCE = 0.1  # nats, for a subject's log-likelihood at a draw
_PANEL_TOLERANCE = 0.02  # nats; beside a jump the error can be three times that at the quarter points
_FIRST_KNOTS = np.linspace(-3.0, 3.0, 25)  # ten sds of the prior to each side
_MARGIN = 0.25  # The table reaches at least this far beyond every draw.
_MOST_KNOTS = 4096  # of one sequence
_CHECKS = 6  # draws at which the finished table is compared with the engine
_WIDEST_BATCH = 64

type Outputs = dict[str, np.ndarray]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """It is flat beyond its ends. Arrays are padded, so that a few more knots compile nothing."""

    knots: Any  # (sequences, knots), with the last repeated
    rows: Any  # of `values`, for each knot
    values: Mapping[str, Any]  # (rows, trials, …)
    periods: tuple[tuple[str, float], ...] = dataclasses.field(metadata=STATIC)

    def outputs(self, standard: Array) -> dict[str, Array]:
        position = jnp.clip(jnp.arcsinh(standard[:1].T), self.knots[:, :1], self.knots[:, -1:])
        panel = jnp.maximum((self.knots[:, ::2] < position).sum(axis=1, keepdims=True) - 1, 0)
        knots, rows = (jnp.take_along_axis(a, 2 * panel + jnp.arange(3), 1) for a in (self.knots, self.rows))
        offset = (position[:, 0] - knots[:, 1]) / (knots[:, 2] - knots[:, 1])
        return _interpolated({name: v[rows.T] for name, v in self.values.items()}, offset, self.periods)

    def near_an_end(self, standard: Array) -> Array:
        position = jnp.arcsinh(standard[0])
        return (position < self.knots[:, 0] + _MARGIN) | (position > self.knots[:, -1] - _MARGIN)


def _interpolated(panels: Mapping[str, Array], offset: Array, periods: Any) -> dict[str, Array]:
    """Panels are (3 knots, sequences, trials, …), and `offset` runs from −1 to 1 across each."""

    def parabola(values: Array, period: float | None) -> Array:
        t = jnp.expand_dims(offset, range(1, values.ndim - 1))
        # Where the engine failed at some of the knots, another stands in until the panel is halved.
        working = jnp.where(jnp.isfinite(values), values, jnp.nan)
        values = jnp.where(jnp.isnan(working), jnp.fmax(jnp.fmax(*working[:2]), working[2]), values)
        nearest = jnp.where(t < -0.5, values[0], jnp.where(t > 0.5, values[2], values[1]))
        if period:
            values -= period * jnp.round((values - nearest) / period)
        left, middle, right = values
        return middle + t * ((right - left) / 2 + t * ((right + left) / 2 - middle))

    return {name: parabola(values, dict(periods).get(name)) for name, values in panels.items()}


class Tabulation:
    """The knots found so far, and the means to add more. Draws are (draws, parameters, sequences)."""

    def __init__(self, behaviour: Behaviour, likelihood: Likelihood, progress: Progress) -> None:
        assert isinstance(likelihood.learning, Scanned)
        self._behaviour, self._likelihood, self._progress = behaviour, likelihood, progress
        self._scanned, self._runners = likelihood.learning, dict[Any, Callable[[Any], Any]]()
        self._periods = tuple(behaviour.observer.periods.items())
        count = len(behaviour.scored)
        self._width = min(2 * count, _WIDEST_BATCH) if self._scanned.plan.engine.vectorised else 1
        self._values = list[Outputs]()  # of one sequence at one knot
        self._knots = [_FIRST_KNOTS] * count
        sequences = np.repeat(np.arange(count), len(_FIRST_KNOTS))
        first = self._run(sequences, np.concatenate(self._knots), stage="Tabulating")
        self._rows = list(self._stored(first).reshape(count, -1))
        self._trusted = [np.zeros(len(_FIRST_KNOTS) // 2, bool) for _ in range(count)]
        subject_of = behaviour.sheet.subject_of
        self._tolerances = _PANEL_TOLERANCE / np.sqrt(np.bincount(subject_of)[subject_of])
        self._noise = np.zeros(count)

    def table(self) -> Table:
        knots = 1 + _rounded_up(max(128, *map(len, self._knots)))
        rows = _rounded_up(max(64 * len(self._knots), len(self._values)))
        size = 2 * rows * sum(values.nbytes for values in self._values[0].values())
        require_memory(size, "The table of the observer's outputs", "Give tabulate=False.")
        padded = [
            np.array([np.pad(own, (0, knots - len(own)), "edge") for own in part])
            for part in (self._knots, self._rows)
        ]
        values = self._at_rows(np.minimum(np.arange(rows), len(self._values) - 1))
        return jax.device_put(Table(padded[0], padded[1], values, self._periods))

    def allowance(self) -> np.ndarray:
        """For each subject, the error that the engine's own Monte Carlo noise would hide."""
        return np.sqrt(self._behaviour.sheet.by_subject(self._noise[:, None] ** 2))

    def refine(self, draws: np.ndarray) -> None:
        """Halves panels until each that holds a draw has passed its test."""
        positions, wanted = np.arcsinh(draws[:, 0]), np.flatnonzero(self._behaviour.scored.any(axis=1))
        others = jax.device_get(jitted(Table.outputs)(self.table(), draws[0, :1]))
        if self._scanned.plan.engine.islands:
            self._noise = self._monte_carlo_noise(np.median(draws, axis=0))
        for sequence in wanted:
            self._extend(sequence, positions[:, sequence])
        total = len(wanted)
        while True:
            found = {s: test for s in wanted if (test := self._untested(s, positions[:, s])) is not None}
            self._progress("Refining the table", total - len(found), total)
            if not found:
                return
            wanted, (panels, chosen) = np.array(list(found)), np.transpose(list(found.values()))
            standard = draws[0].copy()
            standard[:, wanted] = draws[chosen, :, wanted].T
            self._halve(wanted, panels, standard, others)

    def verify(self, draws: np.ndarray, peak: np.ndarray) -> np.ndarray:
        """Refine until direct runs agree, and return each subject's greatest error.

        The engine is run at the peak, at the median of the draws, and at some of the draws.
        """
        sheet, sequences = self._behaviour.sheet, np.arange(len(self._knots))
        fitted = np.stack([peak, np.median(draws, axis=0)])
        checked = np.concatenate([fitted, draws[np.linspace(0, len(draws) - 1, _CHECKS).astype(int)]])
        draws = np.concatenate([fitted, draws])
        exact = [self._run(sequences, np.arcsinh(standard[0]), retry=True) for standard in checked]
        while True:
            self.refine(draws)
            table = self.table()
            gaps = [
                sheet.by_subject(self._gaps(standard, own, jitted(Table.outputs)(table, standard[:1])))
                for standard, own in zip(checked, exact, strict=True)
            ]
            errors = np.abs(gaps).max(axis=0)
            rough = errors > np.maximum(TOLERANCE, self.allowance())
            if not rough.any():
                return errors
            for sequence in np.flatnonzero(rough[sheet.subject_of]):
                self._trusted[sequence][:] = False

    def _untested(self, sequence: Any, positions: np.ndarray) -> tuple[Any, Any] | None:
        """A panel that holds a draw and is not yet trusted, with that draw."""
        panels = np.maximum(np.searchsorted(self._knots[sequence][::2], positions) - 1, 0)
        doubtful = np.flatnonzero(~self._trusted[sequence][panels])
        return (panels[doubtful[0]], doubtful[0]) if len(doubtful) else None

    def _halve(
        self, sequences: np.ndarray, panels: np.ndarray, standard: np.ndarray, others: Outputs
    ) -> None:
        """One panel of each of these sequences. `others` stand in for the outputs of the rest."""
        knots, rows = (
            np.array([part[s][2 * p : 2 * p + 3] for s, p in zip(sequences, panels, strict=True)]).T
            for part in (self._knots, self._rows)
        )
        quarters = (knots[:-1] + knots[1:]) / 2
        new = self._stored(self._run(np.tile(sequences, 2), quarters.ravel(), retry=True)).reshape(2, -1)

        def among_others(rows: np.ndarray) -> Outputs:
            outputs = {name: values.copy() for name, values in others.items()}
            for name, values in self._at_rows(rows).items():
                outputs[name][sequences] = values
            return outputs

        parts = jax.tree.map(lambda *values: np.stack(values), *map(among_others, rows))
        errors = []
        for offset, own in zip((-0.5, 0.5), new, strict=True):
            guess = _guess(parts, np.full(len(self._knots), offset), self._periods)
            errors.append(_size(self._gaps(standard, among_others(own), guess)))
        passed = np.max(errors, axis=0) <= np.maximum(self._tolerances, self._noise)
        for sequence, panel, *added in zip(sequences, panels, quarters.T, new.T, strict=True):
            for part, values in zip((self._knots, self._rows), added, strict=True):
                part[sequence] = np.insert(part[sequence], [2 * panel + 1, 2 * panel + 2], values)
            self._trusted[sequence] = np.insert(self._trusted[sequence], panel, False)
            self._trusted[sequence][panel : panel + 2] = passed[sequence]
            if len(self._knots[sequence]) > _MOST_KNOTS:
                sheet = self._behaviour.sheet
                raise InputError(
                    f"The log-likelihood of {sheet.named(sheet.subject_of[[sequence]])} jumps too often as "
                    f"the parameter changes for a table of {_MOST_KNOTS:,} values to follow it. Give "
                    "tabulate=False, or a readout that changes smoothly, such as the mean."
                )

    def _extend(self, sequence: Any, positions: np.ndarray) -> None:
        """Adds a panel at each end that some draw lies near or beyond."""
        for sign, end in ((-1, 0), (1, -1)):
            if (excess := (sign * (positions - self._knots[sequence][end])).max()) > -_MARGIN:
                knots = (
                    self._knots[sequence][end] + sign * (excess + 2 * _MARGIN) * np.array([0.5, 1])[::sign]
                )
                rows = self._stored(self._run(np.full(2, sequence), knots, retry=True))
                for part, new in ((self._knots, knots), (self._rows, rows), (self._trusted, [False])):
                    part[sequence] = np.concatenate([part[sequence], new][::sign])

    def _monte_carlo_noise(self, standard: np.ndarray) -> np.ndarray:
        """How far each sequence's log-likelihood may differ between two runs of an engine that samples."""
        sequences = np.arange(len(self._knots))
        runs = [self._run(sequences, np.arcsinh(standard[0]), reseed=number) for number in range(4)]
        return 3 * np.mean([_size(self._gaps(standard, run, runs[0])) for run in runs[1:]], axis=0)

    def _gaps(self, standard: np.ndarray, first: Outputs, second: Outputs) -> np.ndarray:
        """The difference in each response's log-likelihood. It is infinite if only one of them has any."""
        logs = np.array([jitted(_log_density)(self._likelihood, standard, own) for own in (first, second)])
        valid = np.isfinite(logs) & self._behaviour.scored
        logs = np.where(valid, logs, 0)
        return np.where(valid[0] == valid[1], logs[0] - logs[1], np.inf)

    def _stored(self, outputs: Outputs) -> np.ndarray:
        start = len(self._values)
        self._values += [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        return np.arange(start, len(self._values))

    def _at_rows(self, rows: np.ndarray) -> Outputs:
        return {name: np.array([self._values[row][name] for row in rows]) for name in self._values[0]}

    def _run(
        self,
        sequences: np.ndarray,
        positions: np.ndarray,
        retry: bool = False,
        reseed: int = 0,
        stage: str = "",
        scanned: Scanned | None = None,
    ) -> Outputs:
        """The engine's outputs for each sequence at its position. `retry` tries a finer grid on failures."""
        scanned, count = scanned or self._scanned, len(sequences)
        batches = np.minimum(np.arange(count + -count % self._width), count - 1).reshape(-1, self._width)
        items = [(sequences[batch], np.sinh(positions[batch]), np.uint32(reseed)) for batch in batches]
        if scanned.plan not in self._runners:
            self._runners[scanned.plan] = compiled(_of_sequences, scanned, items[0])
        runs = in_threads(self._runners[scanned.plan], items, stage, self._progress if stage else silent)
        outputs = {name: np.concatenate([run[name] for run in runs])[:count] for name in runs[0]}
        failed = np.zeros(count, bool)
        for values in outputs.values():
            broken = np.isnan(values).reshape(*values.shape[:2], -1).any(axis=-1)
            failed |= (broken & self._behaviour.scored[sequences]).any(axis=1)
        engine = scanned.plan.engine
        if retry and failed.any() and isinstance(stronger := engine.stronger(), type(engine)):
            finer = dataclasses.replace(scanned, plan=dataclasses.replace(scanned.plan, engine=stronger))
            for name, values in self._run(sequences[failed], positions[failed], scanned=finer).items():
                outputs[name][failed] = values
        return outputs


_guess = jax.jit(_interpolated, static_argnums=2)


def _of_sequences(scanned: Scanned, item: tuple[Array, Array, Array]) -> dict[str, Array]:
    (sequences, standard, reseed), setup = item, scanned.setup
    arguments, rule, trials = jax.tree.map(
        lambda leaf: leaf[..., sequences], (setup.arguments, setup.rule, scanned.trials)
    )
    setup = setup._replace(arguments=arguments, rule=rule, seed=setup.seed + reseed)
    return dataclasses.replace(scanned, setup=setup, trials=trials).outputs(standard[None])


def _log_density(likelihood: Likelihood, standard: Array, outputs: Mapping[str, Array]) -> Array:
    inputs = likelihood.completed(where_usable(outputs, likelihood.typical, likelihood.usable))
    return likelihood.scorer.log_density(inputs, likelihood.parameters(standard), likelihood.prepared)


def _size(gaps: np.ndarray) -> np.ndarray:
    """Each sequence's error, which is not 0 where the errors of its responses happen to cancel."""
    return np.hypot(gaps.sum(axis=1), np.linalg.norm(gaps, axis=1))


def _rounded_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length()
