"""Standard values as named parameters on their own scales."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.fitting.design import Factor, Term
from surprise_ppl.fitting.posterior import Posterior, Values
from surprise_ppl.fitting.priors import Prior
from surprise_ppl.responses.base import limits

SAMPLE_DIMS = ("chain", "draw")


def scale_of(prior: Prior) -> str:
    """The unconstrained scale's name."""
    return ("plain", "log", "logit")[int(np.isfinite(limits(prior.distribution)).sum())]


def labelled(posterior: Posterior, values: Values, chains: int) -> xr.Dataset:
    shape = (chains, len(values.hyper) // chains)
    sheet, design, variables = posterior.behaviour.sheet, posterior.design, {}
    coords = dict(zip(SAMPLE_DIMS, map(np.arange, shape), strict=True))

    def drawn(array: np.ndarray) -> xr.DataArray:
        own = {sheet.by: sheet.subjects} if array.ndim > 1 else {}
        return xr.DataArray(array.reshape(*shape, *array.shape[1:]), coords | own, (*SAMPLE_DIMS, *own))

    rows = {_key(term): drawn(values.coefficients[..., row]) for row, term in enumerate(design.rows)}
    shared = {_key(term): drawn(values.hyper[:, column]) for column, term in enumerate(design.shared)}
    spreads = {
        _key(design.rows[row]): drawn(np.asarray(prior.natural(values.hyper[:, column])))
        for column, (row, prior) in enumerate(
            zip(design.rows_with("hierarchical"), posterior.population.spreads, strict=True), len(shared)
        )
    }
    for name, prior in posterior.behaviour.priors.items():
        baseline, scale = (name, None, 0), scale_of(prior)
        factors = list(_factors(posterior, name))
        alike = design.pooling[name] == "complete" and all(f.of_subject is None for f, _ in factors)
        own = shared if alike else rows
        standard = own[baseline]
        for factor, keys in factors:
            if factor.of_subject is None:
                steps = [0 * own[baseline], *(own[key] for key in keys)]
                standard = standard + _stacked(steps, _level_dim(posterior, factor), factor.levels)
        variables[name] = _natural(prior, standard).assign_attrs(scale=scale)
        if baseline in spreads:
            variables[f"{name}_median"] = _natural(prior, shared[baseline])
            variables[f"{name}_spread"] = spreads[baseline].assign_attrs(formula=f"sd on the {scale} scale")
        for factor, keys in factors:
            stem, along = f"{name}_{factor.name}_effect", (f"{factor.name}_contrast", factor.levels[1:])
            steps = [prior.width * (shared if key in shared else rows)[key].values for key in keys]
            like = (shared if keys[0] in shared else rows)[keys[0]]
            formula = f"difference from {factor.name} {factor.levels[0]} on the {scale} scale"
            variables[stem] = _stacked([like.copy(data=s) for s in steps], *along).assign_attrs(
                formula=formula
            )
            if keys[0] in spreads:
                variables[f"{stem}_spread"] = _stacked([spreads[key] for key in keys], *along)
    return xr.Dataset(variables)


def estimates(posterior: Posterior, coefficients: np.ndarray) -> xr.Dataset:
    """The median over draws, along as few of the data's dimensions as the value depends on."""
    sheet, design, variables = posterior.behaviour.sheet, posterior.design, {}
    addresses, weights = posterior.behaviour.candidate.addresses, np.asarray(posterior.population.weights)
    for (name, prior), own in zip(posterior.behaviour.priors.items(), weights, strict=True):
        standard = np.median(np.einsum("dlr,lr->dl", coefficients[:, sheet.subject_of], own), axis=0)
        values = xr.DataArray(standard.reshape(*sheet.sizes.values()), dims=tuple(sheet.sizes))
        factors = [factor for factor, _ in _factors(posterior, name)]
        if all(factor.of_subject is not None for factor in factors):
            kept = [] if design.pooling[name] == "complete" and not factors else [sheet.by]
            values = values.isel({dim: 0 for dim in sheet.sizes if dim not in kept})
        labels = {dim: sheet.dataset[dim].values for dim in values.dims if dim in sheet.dataset.coords}
        described = {**addresses[name]._asdict(), "scale": scale_of(prior), "pooling": design.pooling[name]}
        described["limits"] = list(limits(prior.distribution))
        variables[name] = _natural(prior, values.assign_coords(labels)).assign_attrs(described)
    return xr.Dataset(variables)


def _key(term: Term) -> tuple[str, str | None, int]:
    return term.parameter, term.factor.name if term.factor else None, term.level


def _factors(posterior: Posterior, name: str) -> Iterator[tuple[Factor, list[Any]]]:
    for term in (*posterior.design.rows, *posterior.design.between):
        if term.parameter == name and term.factor and term.level == 1:
            yield (
                term.factor,
                [(name, term.factor.name, level) for level in range(1, len(term.factor.levels))],
            )


def _level_dim(posterior: Posterior, factor: Factor) -> str:
    return f"{factor.name}_level" if factor.name in posterior.behaviour.priors else factor.name


def _stacked(arrays: list[xr.DataArray], dim: str, labels: list[Any]) -> xr.DataArray:
    return xr.concat(arrays, dim).assign_coords({dim: labels}).transpose(..., dim)


def _natural(prior: Prior, standard: xr.DataArray) -> xr.DataArray:
    return standard.copy(data=np.asarray(prior.natural(standard.values)))
