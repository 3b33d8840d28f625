"""A fit that is ready to draw from: the likelihood, the population, and the peak."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from surprise_ppl.errors import InputError
from surprise_ppl.fitting.behaviour import Behaviour
from surprise_ppl.fitting.chains import Target
from surprise_ppl.fitting.design import Design
from surprise_ppl.fitting.laplace import Laplace
from surprise_ppl.fitting.likelihood import Likelihood, Scanned
from surprise_ppl.fitting.peak import Peak, find_peak
from surprise_ppl.fitting.population import Population
from surprise_ppl.fitting.table import MOST_KNOTS, Table
from surprise_ppl.fitting.threads import Progress, compiled, in_threads, jitted, silent

TABLE_TOLERANCE = 0.2  # nats
_TABLE_CHECKS = 8
_DRAWS_AT_ONCE = 20
_MOST_IN_FLOAT64 = 2**25  # values


class Values(NamedTuple):
    """Standard values, with draws on the first axis."""

    hyper: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True)
class Posterior:
    behaviour: Behaviour
    design: Design
    population: Population
    likelihood: Likelihood
    scanned: Scanned
    peak: Peak

    @classmethod
    def of(
        cls,
        behaviour: Behaviour,
        design: Design,
        spreads: Mapping[str, Any] | None,
        counted: np.ndarray,
        tabulate: bool | None,
        progress: Progress,
    ) -> Posterior:
        population = Population.of(design, behaviour.priors, spreads, behaviour.sheet)
        likelihood, table = Likelihood.of(behaviour, counted), None
        scanned = likelihood.learning
        assert isinstance(scanned, Scanned)
        if tabulate and len(scanned.priors) != 1:
            raise InputError(
                "`tabulate` needs exactly one fitted parameter among the rule's and the observer's, "
                f"and there are {len(scanned.priors)}."
            )
        if tabulate is None:
            tabulate = len(scanned.priors) == 1 and not scanned.plan.engine.vectorised
        while True:
            if tabulate:
                table = Table.of(scanned, behaviour.observer.periods, progress, table)
                likelihood = replace(likelihood, learning=table)
            peak = find_peak(likelihood, population, behaviour.sheet, progress)
            posterior = cls(behaviour, design, population, likelihood, scanned, peak)
            if table is None or table.knots >= MOST_KNOTS:
                return posterior
            points = np.random.default_rng(0).standard_normal((_TABLE_CHECKS, posterior.size))
            if posterior.table_error(posterior.placed(points)).max() <= TABLE_TOLERANCE:
                return posterior

    @property
    def size(self) -> int:
        return self.peak.laplace.size(self.population)

    @property
    def target(self) -> Target:
        return Target(self.likelihood, *jax.device_put((self.population, self.peak.laplace)))

    def placed(self, points: np.ndarray) -> Values:
        return Values(*jax.device_get(jitted(_placed)(self.peak.laplace, self.population, points)))

    def from_prior(self, count: int, rng: np.random.Generator) -> Values:
        hyper, deviations = self.population.draw(rng, count)
        return Values(hyper, np.asarray(jitted(_coefficients)(self.population, hyper, deviations)))

    def table_error(self, values: Values) -> np.ndarray:
        """For each subject, the sd over draws of the exact log-likelihood less the tabulated one."""
        chosen = values.coefficients[np.linspace(0, len(values.hyper) - 1, _TABLE_CHECKS).astype(int)]
        points = [np.asarray(self.population.by_sequence(coefficients)) for coefficients in chosen]
        exact = in_threads(compiled(Scanned.outputs, self.scanned, points[0][:1]), [p[:1] for p in points])
        gaps = [jitted(_gap)(self.likelihood, *pair) for pair in zip(points, exact, strict=True)]
        errors = np.std([self.behaviour.sheet.by_subject(np.asarray(gap)) for gap in gaps], axis=0, ddof=1)
        return np.nan_to_num(errors, nan=np.inf)

    def at_cells(
        self,
        values: Values,
        cells: Any,
        rng: np.random.Generator | None = None,
        stage: str = "",
        progress: Progress = silent,
    ) -> np.ndarray:
        """(draws, cells): the log-likelihood or, given `rng`, new responses."""
        count = len(values.coefficients)
        keys = (rng or np.random.default_rng(0)).integers(2**62, size=count + _DRAWS_AT_ONCE)
        parts = [np.arange(start, start + _DRAWS_AT_ONCE) for start in range(0, count, _DRAWS_AT_ONCE)]
        items = [(values.coefficients.take(part, axis=0, mode="clip"), keys[part]) for part in parts]
        run = compiled(
            _at_cells, self.likelihood, self.population, jax.device_put(cells), rng is not None, items[0]
        )
        dtype = float if count * len(cells[0]) <= _MOST_IN_FLOAT64 else np.float32
        results = in_threads(lambda item: np.asarray(run(item), dtype), items, stage, progress)
        return np.concatenate(results)[:count]


def _placed(laplace: Laplace, population: Population, points: Array) -> Any:
    # One draw at a time: LAPACK would share a large batch among threads that may all be waiting for it.
    return jax.lax.map(lambda point: laplace.placed(population, point)[:2], points)


def _coefficients(population: Population, hyper: Array, deviations: Array) -> Array:
    return jax.vmap(population.coefficients)(hyper, deviations)


def _gap(likelihood: Likelihood, standard: Array, exact: Mapping[str, Array]) -> Array:
    first, second = (
        likelihood.scorer.log_density(inputs, likelihood.parameters(standard), likelihood.prepared)
        for inputs in (likelihood.completed(exact), likelihood.inputs(standard))
    )
    return jax.numpy.where(likelihood.counted, first - second, 0)


def _at_cells(likelihood: Likelihood, population: Population, cells: Any, drawn: Array, draws: Any) -> Array:
    def one(draw: Any) -> Array:
        standard, key = population.by_sequence(draw[0]), jax.random.key(draw[1])
        return likelihood.cells(standard, drawn, key)[cells]

    return jax.lax.map(one, draws)
