"""The posterior of a fit: finding its peak, turning draws into named parameters, and diagnosing them."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jax import Array

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError
from surprise_ppl.fitting.behaviour import Behaviour
from surprise_ppl.fitting.design_matrix import Column, Design, Term
from surprise_ppl.fitting.interpolation import TOLERANCE, TableBuilder
from surprise_ppl.fitting.likelihood import Likelihood, by_subject
from surprise_ppl.fitting.peak import find_peak
from surprise_ppl.fitting.population import Laplace, Population, Prior
from surprise_ppl.responses.base import limits
from surprise_ppl.sampling.nuts import FEWEST_DRAWS, Draws, Effort, Start, Tuning, run_chains
from surprise_ppl.sampling.threads import Progress, compiled, in_threads, jitted, silent

SAMPLE_DIMS = ("chain", "draw")
_NEGLIGIBLE_SHIFT = 0.02  # A table is kept if refining it moves no subject's log-likelihood by more nats.
_PILOT_DRAWS, _PILOT_WIDTH = 2000, 1.5  # The table is first refined on a widened Laplace approximation.
_COMPARED_DRAWS = 500
_DRAWS_AT_ONCE = 20
_MOST_IN_FLOAT64 = 2**25
_GREATEST_R_HAT, _FEWEST_EFFECTIVE = 1.01, 400
_MULTIMODAL_R_HAT = 1.05  # Chance alone does not explain an R-hat above this.
_LEAST_INFORMATION = 0.5
_DEEPEST_TREE = 20


class Target(NamedTuple):
    """The posterior in the coordinates of its Laplace approximation, where NUTS samples it."""

    likelihood: Likelihood
    population: Population
    laplace: Laplace

    def potential(self, standard: Array) -> Array:
        _, coefficients, log_prior = self.laplace.transform(self.population, standard)
        return -log_prior - by_subject(self.likelihood, self.population, coefficients).sum()


def check_tuning(warmup: int, target_accept: float, max_tree_depth: int) -> None:
    ARGUMENT.whole(FEWEST_DRAWS, warmup=warmup)
    ARGUMENT.whole(1, _DEEPEST_TREE, max_tree_depth=max_tree_depth)
    if not (isinstance(target_accept, float) and 0 < target_accept < 1):
        raise InputError(f"`target_accept` must be between 0 and 1, not {target_accept!r}.")


def sample(
    target: Target,
    effort: Effort,
    warmup: int,
    target_accept: float,
    depth: int,
    progress: Progress,
    checkpoint: Path | None,
) -> Draws:
    """Chains start further apart than the posterior is wide, for R-hat's sake."""
    rng, tuning = effort.rng("chains"), Tuning(warmup, deepest_tree=depth, first_step=0.1, stride=10)
    starts = rng.uniform(-2, 2, (effort.chains, target.laplace.size(target.population)))
    draws = run_chains(
        target, list(map(Start, starts)), effort.draws, tuning, target_accept, rng, progress, checkpoint
    )
    depths = np.floor(np.log2(draws.stats["n_steps"])).astype(int) + 1
    return draws._replace(
        stats=draws.stats | {"tree_depth": depths, "reached_max_treedepth": depths >= depth}
    )


class Values(NamedTuple):
    """Standardised values, with draws on the first axis."""

    hyper: np.ndarray
    coefficients: np.ndarray


class Posterior:
    """The likelihood, the population model and the peak. Verifying a table may replace the first and last."""

    def __init__(
        self,
        behaviour: Behaviour,
        design: Design,
        spreads: Mapping[str, Any] | None,
        counted: np.ndarray,
        tabulate: bool | None,
        progress: Progress,
    ) -> None:
        self.behaviour, self.design, self.layout, self._progress = (
            behaviour,
            design,
            behaviour.layout,
            progress,
        )
        self.population = Population.of(design, behaviour.priors, spreads or {}, self.layout)
        self.likelihood = Likelihood.of(behaviour, counted)
        count = behaviour.scan.fitted.slots
        if tabulate and count != 1:
            raise InputError(
                "`tabulate` needs exactly one fitted parameter among the rule's and the observer's, "
                f"and there are {count}, counting each effect that changes by trial."
            )
        if tabulate is None:
            tabulate = count == 1 and not behaviour.scan.is_fast
        self._builder = TableBuilder(behaviour, self.likelihood, progress) if tabulate else None
        if self._builder:
            self._table = self._builder.table()
            self.likelihood = replace(self.likelihood, observer=self._table)
        self._find_peak()

    def _find_peak(self) -> None:
        """With a table, refine it around the peak and search again, until neither moves the other."""
        while True:
            self.peak = find_peak(self.likelihood, self.population, self.layout, self._progress)
            if not self._builder:
                return
            points = _PILOT_WIDTH * np.random.default_rng(0).standard_normal((_PILOT_DRAWS, self.size))
            values = self.transform(points)
            self._builder.refine(self.population.by_sequence(values.coefficients))
            if not self._adopt_table(self._builder, values):
                return

    def _adopt_table(self, builder: TableBuilder, values: Values) -> bool:
        """Use the refined table, and say whether it changes the likelihood of the draws enough to matter."""
        old, old_table, self._table = self.likelihood, self._table, builder.table()
        self.likelihood = replace(old, observer=self._table)
        some = values.coefficients[np.linspace(0, len(values.hyper) - 1, _COMPARED_DRAWS).astype(int)]
        before, after = (jitted(_by_subject)(each, self.population, some) for each in (old, self.likelihood))
        shifts = np.abs(np.nan_to_num(np.asarray(after - before), posinf=1, neginf=1)).mean(axis=0)
        # A table is flat beyond its ends, so one that was too short may have held the peak back.
        peak = self.population.by_sequence(self.peak.coefficients)
        freed = old_table.near_an_end(peak) & ~self._table.near_an_end(peak)
        return bool((shifts > np.maximum(_NEGLIGIBLE_SHIFT, builder.noise())).any() or freed.any())

    def verify(self, values: Values) -> bool:
        """Make any table match the engine at these draws. Return False if they must then be drawn again."""
        if self._builder:
            draws, peak = map(self.population.by_sequence, (values.coefficients, self.peak.coefficients))
            self._table_errors = self._builder.verify(draws, peak)
            if self._adopt_table(self._builder, values):
                self._find_peak()
                return False
        return True

    @property
    def size(self) -> int:
        return self.peak.laplace.size(self.population)

    @property
    def target(self) -> Target:
        return Target(self.likelihood, *jax.device_put((self.population, self.peak.laplace)))

    def transform(self, points: np.ndarray) -> Values:
        """Convert points from the coordinates of the Laplace approximation."""
        return Values(*jax.device_get(jitted(_transform)(self.peak.laplace, self.population, points)))

    def draw_from_prior(self, count: int, rng: np.random.Generator) -> Values:
        hyper, deviations = self.population.draw(rng, count)
        return Values(hyper, np.asarray(jitted(_coefficients)(self.population, hyper, deviations)))

    def kinds(self) -> np.ndarray:
        """Return the `Kind` of each cell's likelihood at the peak."""
        given = jitted(_given)(self.likelihood, self.population.by_sequence(self.peak.coefficients))
        parts = zip(self.behaviour.parts, given, strict=True)
        return np.stack([part.scorer.kinds(part.pilot, *own) for part, own in parts], axis=-1)

    def at_cells(self, values: Values, cells: Any, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return the log-likelihood or, given `rng`, new responses, with the axes (draw, cell)."""
        count, predictive = len(values.coefficients), rng is not None
        seeds = (rng or np.random.default_rng(0)).integers(2**62, size=count + _DRAWS_AT_ONCE)
        chunks = [np.arange(start, start + _DRAWS_AT_ONCE) for start in range(0, count, _DRAWS_AT_ONCE)]
        items = [(values.coefficients.take(chunk, axis=0, mode="clip"), seeds[chunk]) for chunk in chunks]
        run = compiled(
            _at_cells, self.likelihood, self.population, jax.device_put(cells), predictive, items[0]
        )
        dtype = float if count * len(cells[0]) <= _MOST_IN_FLOAT64 else np.float32
        progress = silent if predictive else self._progress
        results = in_threads(lambda item: np.asarray(run(item), dtype), items, "Scoring", progress)
        return np.concatenate(results)[:count]

    def log_weights(self, points: np.ndarray, pointwise: np.ndarray) -> xr.Dataset:
        """Return log(posterior / Laplace approximation) at each draw, for each subject's own marginal.

        One weight for a whole draw would vary more with each subject added. So the other subjects' deviations
        are integrated out by Laplace's method: they are taken at their peak, given the draw's shared values.
        `pointwise` is the log-likelihood of the fitted responses, (draw, cell).
        """
        layout, laplace = self.layout, self.peak.laplace
        cells = layout.in_order(self.behaviour.scored)
        counted = np.asarray(self.likelihood.counted)[cells]
        starts = np.searchsorted(layout.subject_of[cells[0][counted]], np.arange(len(layout.subjects)))

        def ratios(points: np.ndarray, pointwise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            shared, own = jax.device_get(jitted(_log_prior_ratios)(laplace, self.population, points))
            own = own + np.add.reduceat(pointwise, starts, axis=1, dtype=float)
            return shared, np.nan_to_num(own, nan=-np.inf, neginf=-np.inf)

        shared, own = ratios(points, pointwise)
        weights = shared[:, None] + own
        if len(laplace.hyper) and len(starts) > 1:
            if self.size > len(laplace.hyper):
                peaks = np.where(np.arange(self.size) < len(laplace.hyper), points, 0)
                own = ratios(peaks, self.at_cells(self.transform(peaks), cells)[:, counted])[1]
            weights += np.stack([np.delete(own, at, axis=1).sum(axis=1) for at in range(len(starts))], axis=1)
        coords = {"chain": [0], "draw": np.arange(len(points)), layout.by: layout.subjects}
        return xr.Dataset({"log_weight": ((*SAMPLE_DIMS, layout.by), weights[None])}, coords)

    def named(self, values: Values, chains: int) -> xr.Dataset:
        """Return draws of each parameter on its own scale, with its median, spread and effects."""
        design, layout, variables = self.design, self.layout, {}
        shape = (chains, len(values.hyper) // chains)
        coords = dict(zip(SAMPLE_DIMS, map(np.arange, shape), strict=True))

        def labelled(array: Any) -> xr.DataArray:
            extra = {layout.by: layout.subjects} if array.ndim > 1 else {}
            data = np.asarray(array).reshape(*shape, *array.shape[1:])
            return xr.DataArray(data, coords | extra, (*SAMPLE_DIMS, *extra))

        rows = {term: labelled(values.coefficients[..., row]) for row, term in enumerate(design.rows)}
        shared = {term: labelled(values.hyper[:, column]) for column, term in enumerate(design.shared)}
        varying = zip(
            design.rows_with("hierarchical"),
            self.population.spreads,
            values.hyper.T[len(shared) :],
            strict=True,
        )
        spreads = {design.rows[row]: labelled(prior.natural(column)) for row, prior, column in varying}

        def indicator(column: Column, level: int) -> xr.DataArray:
            dim = f"{column.name}_level" if column.name in self.behaviour.priors else column.name
            return xr.DataArray(np.arange(len(column.levels)) == level, {dim: column.levels}, dim)

        for name, prior in self.behaviour.priors.items():
            baseline, own, scale = Term(name), design.terms[name], prior.scale
            within = [term for term in own if term.is_row]
            terms = shared if design.pooling[name] == "complete" and within == own else rows
            standard = terms[baseline]
            for term in within:
                if term.factors == term.columns:  # Amounts stay at their means.
                    standard = standard + terms[term] * math.prod(indicator(*part) for part in term.parts)
            variables[name] = _natural(prior, standard).assign_attrs(scale=scale)
            if baseline in spreads:
                variables[f"{name}_median"] = _natural(prior, shared[baseline])
                variables[f"{name}_spread"] = spreads[baseline].assign_attrs(
                    formula=f"sd on the {scale} scale"
                )
            for effect, group in itertools.groupby(own, lambda term: term.name):
                first, *_ = levels = list(group)
                contrasts = _by_contrast(rows | shared, levels) * prior.width / first.unit
                variables[effect] = contrasts.assign_attrs(formula=f"{_meaning(first)} on the {scale} scale")
                if len(first.columns) == 1 and not first.factors:
                    variables[effect].attrs["centre"] = first.columns[0].centre
                if first in spreads:
                    variables[f"{effect}_spread"] = _by_contrast(spreads, levels) / first.unit
        return xr.Dataset(variables)

    def log_priors(self, values: Values) -> dict[str, np.ndarray]:
        """Return each draw's log density under the priors at the top of the hierarchy, by variable."""
        design, population = self.design, self.population
        varying = [design.rows[row] for row in design.rows_with("hierarchical")]
        names = [term.name + "_median" * (term in varying and not term.parts) for term in design.shared]
        names += [f"{term.name}_spread" for term in varying]
        names += [design.rows[row].name for row in population.unpooled_rows]
        columns = [
            *values.hyper.T[..., None],
            *(values.coefficients[..., r] for r in population.unpooled_rows),
        ]
        priors = (*population.shared, *population.spreads, *population.unpooled)
        logs = dict[str, Any]()
        for name, prior, column in zip(names, priors, columns, strict=True):
            logs[name] = logs.get(name, 0) + np.asarray(jitted(_log_prior)(prior, column))
        return logs

    def estimates(self, coefficients: np.ndarray) -> xr.Dataset:
        """Return each parameter's median over draws, along only the dimensions on which it depends."""
        layout, design, addresses = self.layout, self.design, self.behaviour.candidate.addresses
        variables = {}
        for name, prior in self.behaviour.priors.items():
            rows = [row for row, term in enumerate(design.rows) if term.parameter == name]
            cells = np.broadcast_arrays(layout.subject_of[:, None], *(design.rows[row].cells for row in rows))
            standard = np.empty(cells[0].shape)
            for at, (subject, matrix) in enumerate(
                zip(layout.subject_of, np.stack(cells[1:], -1), strict=True)
            ):
                distinct, inverse = np.unique(matrix, axis=0, return_inverse=True)
                standard[at] = np.median(coefficients[:, subject, rows] @ distinct.T, axis=0)[inverse]
            values = layout.variable(standard)
            if len(rows) == 1:
                kept = [] if design.pooling[name] == "complete" and not design.terms[name] else [layout.by]
                values = values.isel({dim: 0 for dim in layout.sizes if dim not in kept}, drop=True)
            attrs = {**addresses[name]._asdict(), "scale": prior.scale, "pooling": design.pooling[name]}
            attrs["limits"] = list(limits(prior.distribution))
            variables[name] = _natural(prior, values).assign_attrs(attrs)
        return xr.Dataset(variables)

    def diagnose(self, draws: xr.Dataset, stats: xr.Dataset | None) -> tuple[xr.Dataset, list[str]]:
        """Return the diagnostics, and a warning for each that is a cause for doubt."""
        layout, pooling, names = self.layout, self.design.pooling, list(self.behaviour.priors)
        information = self.peak.information[:, : len(names)].T
        odds = (information / (1 - information)).sum(axis=1, keepdims=True)
        information = np.where(
            [[pooling[name] == "complete"] for name in names], odds / (1 + odds), information
        )
        formula = {"formula": "the share of the prior's variance that the subject's own data remove"}
        found = xr.Dataset(
            {"information": (("parameter", layout.by), information, formula)},
            {"parameter": names, layout.by: layout.subjects},
        )
        found["identified"] = found["information"] >= _LEAST_INFORMATION
        warnings = [
            f"The data of {layout.named(weak)} don't identify {name}, so the values there come mostly from "
            f"the {'population' if pooling[name] == 'hierarchical' else 'prior'}."
            for name, weak in zip(names, ~found["identified"].values, strict=True)
            if weak.any() and self.behaviour.candidate.addresses[name].owner != "response"
        ]
        if self._builder:
            found["table_error"] = layout.by, self._table_errors, {"units": "nats"}
            if (noisy := self._table_errors > TOLERANCE).any():
                warnings.append(
                    f"The particles' Monte Carlo error moves the log-likelihood of {layout.named(noisy)} by "
                    f"up to {self._table_errors.max():.2g} nats. Give the engine more particles."
                )
        if stats is None:
            if self.peak.moving.any():
                warnings.append(
                    f'No peak was reached for {layout.named(self.peak.moving)}. Use method="nuts".'
                )
            return found, warnings
        mixing = _mixing(draws).assign(
            divergences=stats["diverging"].sum(), reached_max_treedepth=stats["reached_max_treedepth"].sum()
        )
        return found.merge(mixing), [*_mixing_warnings(mixing), *warnings]


def _mixing(draws: xr.Dataset) -> xr.Dataset:
    """Return the R-hat and the effective sample sizes of each variable's worst element."""
    from arviz_stats.base import array_stats

    arrays = [variable.transpose(..., *SAMPLE_DIMS).values for variable in draws.data_vars.values()]
    figures = {
        "r_hat": [np.max(array_stats.rhat(a)) if draws.sizes["chain"] > 1 else np.nan for a in arrays],
        "ess_bulk": [np.min(array_stats.ess(a)) for a in arrays],
        "ess_tail": [np.min(array_stats.ess(a, method="tail", prob=(0.05, 0.95))) for a in arrays],
    }
    return xr.Dataset({name: ("variable", v) for name, v in figures.items()}, {"variable": list(draws)})


def _mixing_warnings(mixing: xr.Dataset) -> list[str]:
    warnings, r_hat, size = [], mixing["r_hat"].to_series(), mixing["ess_bulk"].to_series()
    if divergences := int(mixing["divergences"]):
        warnings.append(
            f"{divergences} draws diverged, so part of the posterior may be missed. Raise `target_accept`, "
            "or give firmer priors."
        )
    if deep := int(mixing["reached_max_treedepth"]):
        warnings.append(
            f"{deep} draws hit the limit of the tree depth, so the chains move slowly there. Raise "
            "`max_tree_depth`, or give firmer priors."
        )
    if r_hat.max() > _GREATEST_R_HAT:
        peaks = "The posterior may have several peaks. Give a firmer prior, or pool a parameter completely."
        cure = peaks if r_hat.max() > _MULTIMODAL_R_HAT else "Take more draws."
        warnings.append(f"The chains disagree: R-hat is {r_hat.max():.3f} for {r_hat.idxmax()}. {cure}")
    if size.min() < _FEWEST_EFFECTIVE:
        warnings.append(
            f"The effective sample size is {size.min():.0f} for {size.idxmin()}. Take more draws."
        )
    return warnings


def _by_contrast(draws: Mapping[Term, xr.DataArray], terms: list[Term]) -> xr.DataArray:
    """Stack the terms of one effect, with a dimension for each of its factors."""
    first, contrasts = draws[terms[0]], {f"{c.name}_contrast": c.levels[1:] for c in terms[0].factors}
    values = np.stack([draws[term].values for term in terms], axis=-1)
    values = values.reshape(*first.shape, *map(len, contrasts.values()))
    return xr.DataArray(values, {**first.coords, **contrasts}, (*first.dims, *contrasts))


def _meaning(term: Term) -> str:
    return " of the ".join(
        f"difference from {column.name} {column.levels[0]}" if column.levels else f"slope in {column.name}"
        for column in term.columns
    )


def _natural(prior: Prior, standard: xr.DataArray) -> xr.DataArray:
    return standard.copy(data=np.asarray(prior.natural(standard.values)))


# The functions below are at the top level so that each is compiled once for all fits of the same shape.


def _transform(laplace: Laplace, population: Population, points: Array) -> Any:
    # Draws go one at a time, since LAPACK would share a batch among threads that may all be waiting for it.
    return jax.lax.map(lambda point: laplace.transform(population, point)[:2], points)


def _log_prior_ratios(laplace: Laplace, population: Population, points: Array) -> Any:
    return jax.lax.map(lambda point: laplace.log_prior_ratios(population, point), points)


def _log_prior(prior: Prior, standard: Array) -> Array:
    return prior.distribution.log_prob(prior.natural(standard)).sum(axis=1)


def _coefficients(population: Population, hyper: Array, deviations: Array) -> Array:
    return jax.vmap(population.coefficients)(hyper, deviations)


def _given(likelihood: Likelihood, standard: Array) -> Any:
    return likelihood.given(standard)


def _by_subject(likelihood: Likelihood, population: Population, draws: Array) -> Array:
    return jax.lax.map(lambda coefficients: by_subject(likelihood, population, coefficients), draws)


def _at_cells(likelihood: Likelihood, population: Population, cells: Any, draw: Array, items: Any) -> Array:
    def one(item: Any) -> Array:
        standard, key = population.by_sequence(item[0]), jax.random.key(item[1])
        return likelihood.pointwise_or_draw(standard, draw, key)[cells]

    return jax.lax.map(one, items)
