"""The observer's outputs interpolated in one parameter, for engines too slow to run at every step of a fit.

Each sequence's range is split into panels, and in each the outputs are a parabola through three knots. As in
adaptive Simpson quadrature, a panel is tested against the engine at its quarter points and then halved. Only
panels that hold a draw are tested, so the work goes where the posterior lies, and a jump in the likelihood is
narrowed down until no draw is near it. Knots are placed on the arcsinh of the standardised parameter.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.drivers.devices import require_memory
from surprise_ppl.errors import InputError
from surprise_ppl.fitting.behaviour import Behaviour
from surprise_ppl.fitting.likelihood import Likelihood
from surprise_ppl.fitting.observer import Scan
from surprise_ppl.sampling.threads import Progress, compiled, in_threads, jitted, silent

TOLERANCE = 0.1  # This bounds the error in a subject's log-likelihood at a draw, in nats.
_PANEL_TOLERANCE = 0.02  # Beside a jump, the error can be three times that at the quarter points.
_FIRST_KNOTS = np.linspace(-3.0, 3.0, 25)  # These span ten sds of the prior to each side.
_MARGIN = 0.25  # The table reaches at least this far beyond every draw.
_MOST_KNOTS = 4096
_CHECKED_DRAWS = 6
_WIDEST_BATCH = 64

type Outputs = dict[str, np.ndarray]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """The interpolant, which is flat beyond its ends. Its arrays are padded to avoid recompiling."""

    knots: Any  # (sequences, knots), with the last repeated
    rows: Any  # each knot's row of `values`
    values: Mapping[str, Any]  # (rows, trials, …)
    periods: tuple[tuple[str, float], ...] = jax.tree.static()

    def outputs(self, standard: Array) -> dict[str, Array]:
        position = jnp.clip(jnp.arcsinh(standard[:1].T), self.knots[:, :1], self.knots[:, -1:])
        panel = jnp.maximum((self.knots[:, ::2] < position).sum(axis=1, keepdims=True) - 1, 0)
        knots, rows = (jnp.take_along_axis(a, 2 * panel + jnp.arange(3), 1) for a in (self.knots, self.rows))
        offset = (position[:, 0] - knots[:, 1]) / (knots[:, 2] - knots[:, 1])
        return _parabolas({name: v[rows.T] for name, v in self.values.items()}, offset, self.periods)

    def near_an_end(self, standard: Array) -> Array:
        position = jnp.arcsinh(standard[0])
        return (position < self.knots[:, 0] + _MARGIN) | (position > self.knots[:, -1] - _MARGIN)


@jax.jit(static_argnums=2)
def _parabolas(panels: Mapping[str, Array], offset: Any, periods: Any) -> dict[str, Array]:
    """Evaluate panels, which are (3 knots, sequences, trials, …), at offsets from −1 to 1 across them."""

    def parabola(values: Array, period: float | None) -> Array:
        t = jnp.expand_dims(offset, range(1, values.ndim - 1))
        # Where the engine failed at some of the knots, another stands in until the panel is halved.
        finite = jnp.where(jnp.isfinite(values), values, jnp.nan)
        values = jnp.where(jnp.isnan(finite), jnp.fmax(jnp.fmax(*finite[:2]), finite[2]), values)
        if period:
            nearest = jnp.where(t < -0.5, values[0], jnp.where(t > 0.5, values[2], values[1]))
            values -= period * jnp.round((values - nearest) / period)
        left, middle, right = values
        return middle + t * ((right - left) / 2 + t * ((right + left) / 2 - middle))

    return {name: parabola(values, dict(periods).get(name)) for name, values in panels.items()}


class TableBuilder:
    """The knots found so far, and their refinement. Draws are standardised, (draw, parameter, sequence)."""

    def __init__(self, behaviour: Behaviour, likelihood: Likelihood, progress: Progress) -> None:
        self._likelihood, self._progress, self._compiled = (
            likelihood,
            progress,
            dict[Any, Callable[..., Any]](),
        )
        self._layout, self._scored, self._scan = behaviour.layout, behaviour.scored, behaviour.scan
        self._periods, count = tuple(behaviour.observer.info.periods.items()), len(self._scored)
        self._batch_size = min(2 * count, _WIDEST_BATCH) if self._scan.is_fast else 1
        self._values = list[Outputs]()  # Each holds the outputs of one sequence at one knot.
        self._knots = [_FIRST_KNOTS] * count
        sequences = np.repeat(np.arange(count), len(_FIRST_KNOTS))
        first = self._run(sequences, np.concatenate(self._knots), stage="Tabulating")
        self._rows = list(self._store(first).reshape(count, -1))
        self._passed = [np.zeros(len(_FIRST_KNOTS) // 2, bool) for _ in range(count)]
        subject_of = self._layout.subject_of
        self._tolerances = _PANEL_TOLERANCE / np.sqrt(np.bincount(subject_of)[subject_of])
        self._noise = np.zeros(count)

    def table(self) -> Table:
        length = 1 + _next_power_of_two(max(128, *map(len, self._knots)))
        count = _next_power_of_two(max(64 * len(self._knots), len(self._values)))
        size = 2 * count * sum(values.nbytes for values in self._values[0].values())
        require_memory(size, "The table of the observer's outputs", "Give tabulate=False.")
        knots, rows = (
            np.array([np.pad(array, (0, length - len(array)), "edge") for array in arrays])
            for arrays in (self._knots, self._rows)
        )
        values = self._stored(np.minimum(np.arange(count), len(self._values) - 1))
        return jax.device_put(Table(knots, rows, values, self._periods))

    def noise(self) -> np.ndarray:
        """Return the engine's Monte Carlo error in each subject's log-likelihood, which no table can beat."""
        return np.sqrt(self._layout.by_subject(self._noise[:, None] ** 2))

    def refine(self, draws: np.ndarray) -> None:
        """Halve panels until each one that holds a draw has passed its test."""
        positions, pending = np.arcsinh(draws[:, 0]), np.flatnonzero(self._scored.any(axis=(1, 2))).tolist()
        filler, total = jax.device_get(jitted(Table.outputs)(self.table(), draws[0, :1])), len(pending)
        if self._scan.is_stochastic:
            self._noise = self._measure_noise(np.median(draws, axis=0))
        for sequence in pending:
            self._extend(sequence, positions[:, sequence])
        while found := {s: test for s in pending if (test := self._untested(s, positions[:, s]))}:
            self._progress("Refining the table", total - len(found), total)
            pending, (panels, chosen) = list(found), np.transpose(list(found.values()))
            standard = draws[0].copy()
            standard[:, pending] = draws[chosen, :, pending].T
            self._halve(np.array(pending), panels, standard, filler)
        self._progress("Refining the table", total, total)

    def verify(self, draws: np.ndarray, peak: np.ndarray) -> np.ndarray:
        """Refine until direct runs agree, and return each subject's greatest error.

        The engine is run at the peak, at the median of the draws, and at some of the draws.
        """
        fitted, layout = np.stack([peak, np.median(draws, axis=0)]), self._layout
        checked = np.concatenate([fitted, draws[np.linspace(0, len(draws) - 1, _CHECKED_DRAWS).astype(int)]])
        exact = [self._run(np.arange(len(self._knots)), np.arcsinh(at[0]), retry=True) for at in checked]
        while True:
            self.refine(np.concatenate([fitted, draws]))
            table = self.table()
            gaps = [
                layout.by_subject(self._gaps(standard, outputs, jitted(Table.outputs)(table, standard[:1])))
                for standard, outputs in zip(checked, exact, strict=True)
            ]
            errors = np.abs(gaps).max(axis=0)
            if not (rough := errors > np.maximum(TOLERANCE, self.noise())).any():
                return errors
            for sequence in np.flatnonzero(rough[layout.subject_of]):
                self._passed[sequence][:] = False

    def _untested(self, sequence: int, positions: np.ndarray) -> tuple[int, int] | None:
        """Find a panel that holds a draw and has not yet passed. Return it with that draw."""
        panels = np.maximum(np.searchsorted(self._knots[sequence][::2], positions) - 1, 0)
        draws = np.flatnonzero(~self._passed[sequence][panels])
        return (int(panels[draws[0]]), int(draws[0])) if len(draws) else None

    def _halve(
        self, sequences: np.ndarray, panels: np.ndarray, standard: np.ndarray, filler: Outputs
    ) -> None:
        """Test and halve one panel of each of these sequences. The rest take their outputs from `filler`."""
        knots, rows = (
            np.array([arrays[s][2 * p : 2 * p + 3] for s, p in zip(sequences, panels, strict=True)]).T
            for arrays in (self._knots, self._rows)
        )
        quarters = (knots[:-1] + knots[1:]) / 2
        new = self._store(self._run(np.tile(sequences, 2), quarters.ravel(), retry=True)).reshape(2, -1)

        def filled(rows: np.ndarray) -> Outputs:
            outputs = {name: values.copy() for name, values in filler.items()}
            for name, values in self._stored(rows).items():
                outputs[name][sequences] = values
            return outputs

        old = jax.tree.map(lambda *values: np.stack(values), *map(filled, rows))
        guesses = [
            _parabolas(old, np.full(len(self._knots), offset), self._periods) for offset in (-0.5, 0.5)
        ]
        errors = [_error(self._gaps(standard, filled(r), g)) for r, g in zip(new, guesses, strict=True)]
        passed = np.max(errors, axis=0) <= np.maximum(self._tolerances, self._noise)
        for sequence, panel, *added in zip(sequences, panels, quarters.T, new.T, strict=True):
            for arrays, values in zip((self._knots, self._rows), added, strict=True):
                arrays[sequence] = np.insert(arrays[sequence], [2 * panel + 1, 2 * panel + 2], values)
            self._passed[sequence] = np.insert(self._passed[sequence], panel, False)
            self._passed[sequence][panel : panel + 2] = passed[sequence]
            if len(self._knots[sequence]) > _MOST_KNOTS:
                raise InputError(
                    f"The log-likelihood of {self._layout.named(self._layout.subject_of[[sequence]])} jumps "
                    f"too often as the parameter changes for a table of {_MOST_KNOTS:,} values to follow it. "
                    "Give tabulate=False, or a readout that changes smoothly, such as the mean."
                )

    def _extend(self, sequence: int, positions: np.ndarray) -> None:
        """Add a panel at each end that some draw lies near or beyond."""
        for sign, end in ((-1, self._knots[sequence][0]), (1, self._knots[sequence][-1])):
            if (excess := (sign * (positions - end)).max()) > -_MARGIN:
                knots = end + sign * (excess + 2 * _MARGIN) * np.array([0.5, 1])[::sign]
                rows = self._store(self._run(np.full(2, sequence), knots, retry=True))
                for arrays, new in ((self._knots, knots), (self._rows, rows), (self._passed, [False])):
                    arrays[sequence] = np.concatenate([arrays[sequence], new][::sign])

    def _measure_noise(self, standard: np.ndarray) -> np.ndarray:
        """Measure how far each sequence's log-likelihood may differ between runs with different seeds."""
        runs = [self._run(np.arange(len(self._knots)), np.arcsinh(standard[0]), reseed=n) for n in range(4)]
        return 3 * np.mean([_error(self._gaps(standard, run, runs[0])) for run in runs[1:]], axis=0)

    def _gaps(self, standard: np.ndarray, first: Outputs, second: Outputs) -> np.ndarray:
        """Return the difference in each response's log-likelihood. It is infinite if only one is finite."""
        logs = np.array(
            [jitted(Likelihood.pointwise)(self._likelihood, standard, o) for o in (first, second)]
        )
        valid = np.isfinite(logs) & self._scored
        logs = np.where(valid, logs, 0)
        return np.where(valid[0] == valid[1], logs[0] - logs[1], np.inf).reshape(len(self._scored), -1)

    def _store(self, outputs: Outputs) -> np.ndarray:
        start = len(self._values)
        self._values += [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        return np.arange(start, len(self._values))

    def _stored(self, rows: np.ndarray) -> Outputs:
        return {name: np.array([self._values[row][name] for row in rows]) for name in self._values[0]}

    def _run(
        self,
        sequences: np.ndarray,
        positions: np.ndarray,
        retry: bool = False,
        reseed: int = 0,
        stage: str = "",
        scan: Scan | None = None,
    ) -> Outputs:
        """Run the engine on each sequence at its position. With `retry`, failures get a stronger engine."""
        scan, count, size = scan or self._scan, len(sequences), self._batch_size
        batches = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
        items = [(sequences[batch], np.sinh(positions[batch]), np.uint32(reseed)) for batch in batches]
        if (key := jax.tree.structure(scan)) not in self._compiled:
            self._compiled[key] = compiled(_run_some, scan, items[0])
        runs = in_threads(self._compiled[key], items, stage, self._progress if stage else silent)
        outputs = {name: np.concatenate([run[name] for run in runs])[:count] for name in runs[0]}
        missing = [np.isnan(v).reshape(*v.shape[:2], -1).any(axis=-1) for v in outputs.values()]
        failed = (np.any(missing, axis=0) & self._scored[sequences].all(axis=-1)).any(axis=1)
        if retry and failed.any() and (stronger := scan.stronger()):
            for name, values in self._run(sequences[failed], positions[failed], scan=stronger).items():
                outputs[name][failed] = values
        return outputs


def _run_some(scan: Scan, item: tuple[Array, Array, Array]) -> dict[str, Array]:
    sequences, standard, reseed = item
    return scan.select(sequences, reseed).outputs(standard[None])


def _error(gaps: np.ndarray) -> np.ndarray:
    """Return each sequence's error, by a measure that is not 0 where its responses' errors cancel."""
    return np.hypot(gaps.sum(axis=1), np.linalg.norm(gaps, axis=1))


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
