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
from surprise_ppl.fitting.laplace import Laplace, by_subject
from surprise_ppl.fitting.likelihood import Likelihood, Scanned
from surprise_ppl.fitting.peak import Peak, find_peak
from surprise_ppl.fitting.population import Population
from surprise_ppl.fitting.table import Tabulation
from surprise_ppl.fitting.threads import Progress, compiled, in_threads, jitted, silent

_SETTLED = 0.02  # nats by which refining the table may move a subject's log-likelihood, on average over draws
_PILOT_DRAWS, _PILOT_WIDTH = 2000, 1.5  # from the Laplace approximation, widened by this factor
_COMPARED_DRAWS = 500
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
    peak: Peak
    tabulation: Tabulation | None
    table_errors: np.ndarray | None = None  # for each subject, once they are verified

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
        likelihood = Likelihood.of(behaviour, counted)
        scanned = likelihood.learning
        assert isinstance(scanned, Scanned)
        if tabulate and len(scanned.priors) != 1:
            raise InputError(
                "`tabulate` needs exactly one fitted parameter among the rule's and the observer's, "
                f"and there are {len(scanned.priors)}."
            )
        if tabulate is None:
            tabulate = len(scanned.priors) == 1 and not scanned.plan.engine.vectorised
        tabulation = Tabulation(behaviour, likelihood, progress) if tabulate else None
        if tabulation:
            likelihood = replace(likelihood, learning=tabulation.table())
        peak = find_peak(likelihood, population, behaviour.sheet, progress)
        return cls(behaviour, design, population, likelihood, peak, tabulation)._settled(progress)

    def _settled(self, progress: Progress) -> Posterior:
        """With the table refined around the peak, and the peak found again, until neither moves the other."""
        if self.tabulation is None:
            return self
        points = _PILOT_WIDTH * np.random.default_rng(0).standard_normal((_PILOT_DRAWS, self.size))
        values = self.placed(points)
        self.tabulation.refine(self._by_sequence(values))
        posterior, moved = self._with_new_table(values)
        return posterior._with_new_peak(progress) if moved else posterior

    def _with_new_peak(self, progress: Progress) -> Posterior:
        peak = find_peak(self.likelihood, self.population, self.behaviour.sheet, progress)
        return replace(self, peak=peak)._settled(progress)

    def _with_new_table(self, values: Values) -> tuple[Posterior, bool]:
        """Also says whether the new knots changed the likelihood of these draws enough to matter."""
        assert self.tabulation
        likelihood = replace(self.likelihood, learning=self.tabulation.table())
        some = values.coefficients[np.linspace(0, len(values.hyper) - 1, _COMPARED_DRAWS).astype(int)]
        old, new = (jitted(_by_subject)(own, self.population, some) for own in (self.likelihood, likelihood))
        shifts = np.abs(np.nan_to_num(np.asarray(new - old), posinf=1, neginf=1)).mean(axis=0)
        moved = (shifts > np.maximum(_SETTLED, self.tabulation.allowance())).any()
        # A table is flat beyond its ends, so one that was too short may have held the peak back.
        peak = self.population.by_sequence(self.peak.coefficients)
        tables: Any = self.likelihood.learning, likelihood.learning
        moved |= (tables[0].near_an_end(peak) & ~tables[1].near_an_end(peak)).any()
        return replace(self, likelihood=likelihood), bool(moved)

    def _by_sequence(self, values: Values) -> np.ndarray:
        """(draws, parameters, sequences)."""
        coefficients = values.coefficients[:, self.population.subject_of]
        return np.einsum("psr,dsr->dps", self.population.weights, coefficients)

    def verified(self, values: Values, progress: Progress) -> tuple[Posterior, bool]:
        """With a table that matches the engine at these draws, and whether they are draws from it too."""
        if self.tabulation is None:
            return self, True
        peak = np.asarray(self.population.by_sequence(self.peak.coefficients))
        errors = self.tabulation.verify(self._by_sequence(values), peak)
        posterior, moved = self._with_new_table(values)
        if moved:
            return posterior._with_new_peak(progress), False
        return replace(posterior, table_errors=errors), True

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

    def kinds(self) -> np.ndarray:
        """For each cell, whether its likelihood at the peak is a density, a mass or a spike."""
        standard = self.population.by_sequence(self.peak.coefficients)
        given = jitted(_given)(self.likelihood, standard)
        return self.likelihood.scorer.kinds(self.behaviour.pilot, *given)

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


def _given(likelihood: Likelihood, standard: Array) -> Any:
    return likelihood.inputs(standard), likelihood.parameters(standard)


def _by_subject(likelihood: Likelihood, population: Population, draws: Array) -> Array:
    return jax.lax.map(lambda coefficients: by_subject(likelihood, population, coefficients), draws)


def _at_cells(likelihood: Likelihood, population: Population, cells: Any, drawn: Array, draws: Any) -> Array:
    def one(draw: Any) -> Array:
        standard, key = population.by_sequence(draw[0]), jax.random.key(draw[1])
        return likelihood.cells(standard, drawn, key)[cells]

    return jax.lax.map(one, draws)
