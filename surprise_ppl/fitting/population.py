"""The prior over subjects, as a linear mixed model on the standard scale.

    a subject's coefficients = loadings · shared values + spreads · its own deviations

The deviations are unit Gaussians. The shared values and the spreads are together the `hyper` vector.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.errors import InputError
from surprise_ppl.fitting.design import Design, Term, require_fitted
from surprise_ppl.fitting.likelihood import STATIC
from surprise_ppl.fitting.priors import Prior
from surprise_ppl.fitting.sheet import Sheet
from surprise_ppl.responses.base import limits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Population:
    subject_of: Any  # (sequences,)
    weights: Any  # (parameters, sequences, rows)
    loadings: Any  # (subjects, rows, shared values)
    widths: Any  # of each hierarchical row's prior
    shared: tuple[Prior, ...]
    spreads: tuple[Prior, ...]  # on the unconstrained scale
    unpooled: tuple[Prior, ...]
    hierarchical_rows: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    unpooled_rows: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(
        cls, design: Design, priors: Mapping[str, Prior], spreads: Mapping[str, Any] | None, sheet: Sheet
    ) -> Population:
        rows, shared = design.rows, design.shared
        weights = np.zeros((len(priors), len(sheet.subject_of), len(rows)))
        for row, (name, factor, level) in enumerate(rows):
            weights[list(priors).index(name), :, row] = factor.of_sequence == level if factor else 1
        loadings = np.zeros((len(sheet.subjects), len(rows), len(shared)))
        for column, row in enumerate(design.rows_with("hierarchical", "complete")):
            loadings[:, row, column] = 1
        for column, (name, factor, level) in enumerate(design.between, len(shared) - len(design.between)):
            loadings[:, list(priors).index(name), column] = factor and factor.of_subject == level

        def own_prior(term: Term) -> Prior:
            prior = priors[term.parameter]
            if term.factor is None:
                return prior
            return Prior(dist.Normal(0.0, _variation(prior)), 0.0, prior.width)

        hierarchical = design.rows_with("hierarchical")
        require_fitted(spreads or {}, [rows[row].parameter for row in hierarchical], "spreads")
        return cls(
            sheet.subject_of,
            weights,
            loadings,
            np.array([priors[rows[row].parameter].width for row in hierarchical]),
            tuple(map(own_prior, shared)),
            tuple(_spread_prior(rows[row].parameter, priors, spreads or {}) for row in hierarchical),
            tuple(own_prior(rows[row]) for row in design.rows_with("none")),
            tuple(hierarchical),
            tuple(design.rows_with("none")),
        )

    @property
    def own_rows(self) -> np.ndarray:
        """The rows in which subjects deviate."""
        return np.array([*self.hierarchical_rows, *self.unpooled_rows], int)

    @property
    def hyper_size(self) -> int:
        return len(self.shared) + len(self.spreads)

    def by_sequence(self, coefficients: Any) -> Array:
        """From (subjects, rows) to (parameters, sequences)."""
        return (self.weights * coefficients[self.subject_of]).sum(axis=-1)

    def natural_spreads(self, hyper: Array) -> Array:
        values = hyper[len(self.shared) :]
        return jnp.array([prior.natural(value) for prior, value in zip(self.spreads, values, strict=True)])

    def expected(self, hyper: Array) -> tuple[Array, Array]:
        """Each subject's coefficients before it deviates, and the sd of the deviations in `own_rows`."""
        sds = jnp.concatenate([self.natural_spreads(hyper) / self.widths, jnp.ones(len(self.unpooled))])
        return (self.loadings * hyper[: len(self.shared)]).sum(axis=-1), sds

    def coefficients(self, hyper: Array, deviations: Array) -> Array:
        centres, sds = self.expected(hyper)
        return centres.at[:, self.own_rows].add(sds * deviations)

    def log_hyperprior(self, hyper: Array) -> Any:
        return sum(
            p.log_density(value) for p, value in zip((*self.shared, *self.spreads), hyper, strict=True)
        )

    def log_excess(self, coefficients: Array) -> Any:
        """For each subject, what turns its unpooled rows' unit Gaussians into their true priors."""
        values = [coefficients[:, row] for row in self.unpooled_rows]
        return sum(p.log_density(v) + v**2 / 2 for p, v in zip(self.unpooled, values, strict=True))

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Hyper vectors and deviations from the prior."""
        shape = (count, len(self.loadings))
        hyper = np.array([prior.draw(rng, (count,)) for prior in (*self.shared, *self.spreads)])
        deviations = [rng.standard_normal(shape) for _ in self.spreads]
        deviations += [prior.draw(rng, shape) for prior in self.unpooled]
        return hyper.reshape(self.hyper_size, count).T, np.reshape(deviations, (-1, *shape)).transpose(
            1, 2, 0
        )


def _variation(prior: Prior) -> float:
    """How far subjects and conditions may differ, of which a firm prior for the median says nothing."""
    return prior.width if prior.is_plain else max(prior.width, 1.0)


def _spread_prior(name: str, priors: Mapping[str, Prior], given: Mapping[str, Any]) -> Prior:
    prior = Prior.of(f"the spread of {name}", given.get(name) or dist.HalfNormal(_variation(priors[name])))
    if limits(prior.distribution)[0] < 0:
        raise InputError(
            f"The prior of the spread of {name} must be over positive numbers, as HalfNormal is."
        )
    return prior
