"""The design of a fit: which subject each sequence belongs to, and which coefficients apply to it."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode, fold
from surprise_ppl.data.names import PADDING, TRIAL, as_list
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.responses.base import PREVIOUS, Levels, split_lag

type Pooling = Literal["hierarchical", "none", "complete"]
type Effects = Mapping[str, str | Sequence[str]]

SUBJECT = "subject"
WITHIN_A_SUBJECT = ("run", "session", "block")
_POOLINGS = ("hierarchical", "none", "complete")
_MOST_LEVELS = 16


def with_subjects(dataset: xr.Dataset, by: str | None, responses: Collection[str]) -> xr.Dataset:
    """Make sure that the data have the dimension `by`. Without it, or with None, they are one subject's."""
    for variable in set(responses) - set(dataset.variables):
        dataset = dataset.rename({n: variable for n in dataset.data_vars if fold(n) == fold(variable)})
    if by in dataset.dims and by != TRIAL:
        return dataset if by in dataset.coords else dataset.assign_coords({by: np.arange(dataset.sizes[by])})
    name, labels = by or SUBJECT, np.zeros(1, int)
    if name in dataset.variables:
        labels = pd.Series(dataset[name].values.ravel()).dropna().unique()
        if len(labels) > 1 or name in dataset.dims:
            cure = f"sp.read_trials(..., groups=[{name!r}, ...])" if by else 'pooling="complete"'
            raise InputError(
                f"The data hold several values of {name!r}, but are not fitted by it. Use {cure}."
            )
    elif by:
        dims = [dim for variable in responses if variable in dataset for dim in dataset[variable].dims]
        if by != SUBJECT or set(dims) - {TRIAL, *WITHIN_A_SUBJECT}:
            raise InputError(
                f"The data have no dimension {by!r}. Name the one that tells subjects apart as `by`, or give "
                f"by=None for one subject. {suggest(by, [dim for dim in dataset.dims if dim != TRIAL])}"
            )
    return dataset.drop_vars(name, errors="ignore").expand_dims({name: np.asarray(labels)})


def with_every_sequence(dataset: xr.Dataset, by: str, responses: Collection[str]) -> xr.Dataset:
    """Give the padding every dimension of the responses, so that shared stimuli make separate sequences."""
    names = [name for name in (PADDING, *responses) if name in dataset.variables]
    dims = dict.fromkeys([by, *(dim for name in names for dim in dataset[name].dims if dim != TRIAL), TRIAL])
    padding = dataset.variables[PADDING] if PADDING in dataset.coords else xr.Variable((), False)
    return dataset.assign_coords({PADDING: padding.set_dims({dim: dataset.sizes[dim] for dim in dims})})


def column_named(dataset: xr.Dataset, name: str) -> str | None:
    """Find the column or dimension that `name` means. As for an observer, case and spaces don't matter."""
    names = dict.fromkeys(map(str, (*dataset.variables, *dataset.dims)))
    found = [name] if name in names else [other for other in names if fold(other) == fold(name)]
    if len(found) > 1:
        raise InputError(f"{name!r} could mean any of the columns {listed(found)}.")
    return found[0] if found else None


def levels_of(dataset: xr.Dataset, name: str, variable: str) -> Levels | None:
    """Return the labels of a column, or None if there is no such column or it holds numbers."""
    source, lag = (name, 0) if column_named(dataset, name) else split_lag(name)
    if source == PREVIOUS and not column_named(dataset, source):
        source, lag = "x", lag + 1
    if not (found := column_named(dataset, source)):
        return None
    codes, labels = encode(dataset[found])
    if labels is None:
        return None
    cells = xr.Variable(dataset[found].dims, codes)
    cells = cells.shift({TRIAL: lag}) if TRIAL in cells.dims else cells
    if variable in dataset and (answered := dataset[variable].variable.notnull()).any():
        cells = (cells + 0 * answered).where(answered)
    return Levels(labels, [label for code, label in enumerate(labels) if (cells == code).any()])


@dataclass(frozen=True)
class Layout:
    """The data as a (sequence, trial) table of cells, in which each sequence belongs to a subject."""

    dataset: xr.Dataset
    sizes: Mapping[str, int]  # the dimensions over which sequences run
    by: str

    @property
    def subjects(self) -> np.ndarray:
        return self.dataset[self.by].values

    @cached_property
    def subject_of(self) -> np.ndarray:
        """The position of each sequence's subject."""
        return self.cells(xr.Variable(self.by, np.arange(len(self.subjects))))[:, 0]

    @cached_property
    def padding(self) -> np.ndarray:
        return self.cells(self.dataset.variables[PADDING])

    @property
    def dims(self) -> dict[str, int]:
        return {**self.sizes, TRIAL: self.dataset.sizes[TRIAL]}

    def cells(self, variable: xr.Variable) -> np.ndarray:
        """Broadcast and reshape a variable to (sequence, trial, …)."""
        extra = {dim: size for dim, size in variable.sizes.items() if dim not in self.dims}
        values = variable.to_base_variable().set_dims({**self.dims, **extra}).values
        return values.reshape(math.prod(self.sizes.values()), *values.shape[len(self.sizes) :])

    def encoded(self, column: xr.DataArray) -> tuple[np.ndarray, list[Any] | None]:
        """Return a column's cells as numbers, and any labels that those numbers stand for."""
        codes, labels = encode(column)
        return self.cells(xr.Variable(column.dims, codes)).astype(float), labels

    def column(self, name: str, purpose: str, outputs: Collection[str] = ()) -> xr.DataArray:
        if (found := column_named(self.dataset, name)) is None:
            kind = "neither an output of the observer nor a" if outputs else "not a"
            hint = suggest(name, [*outputs, *self.dataset.variables])
            raise InputError(f"{purpose} {name!r}, which is {kind} column of the data. {hint}")
        return self.dataset[found]

    def variable(self, cells: np.ndarray) -> xr.DataArray:
        """Label values that are (sequence, 1), or (sequence, trial)."""
        sizes = self.dims if cells.shape[1] > 1 else self.sizes
        labels = {dim: self.dataset[dim].values for dim in sizes if dim in self.dataset.coords}
        return xr.DataArray(cells.reshape(*sizes.values()), labels, tuple(sizes))

    def in_order(self, flags: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the sequence, the trial and any further index of each flagged cell, subject by subject."""
        indices = np.nonzero(flags)
        order = np.argsort(self.subject_of[indices[0]], kind="stable")
        return tuple(index[order] for index in indices)

    def by_subject(self, values: np.ndarray) -> np.ndarray:
        """Sum over each subject's cells."""
        return np.bincount(self.subject_of, values.reshape(len(values), -1).sum(axis=1), len(self.subjects))

    def named(self, chosen: np.ndarray) -> str:
        """Name some subjects for a message, given their flags or positions."""
        return f"{self.by} {listed(self.subjects[chosen].tolist())}"


@dataclass(frozen=True, eq=False)
class Column:
    """A column that shifts a parameter: a factor, whose first level is the baseline, or an amount."""

    name: str
    levels: list[Any]  # An amount has none.
    cells: np.ndarray  # (sequence, 1 or trial): the level's position, or (amount − centre) / sd
    of_subject: np.ndarray | None  # It is None if the value varies within a subject.
    centre: float
    sd: float

    @classmethod
    def of(cls, layout: Layout, name: str, is_factor: bool, needed: np.ndarray) -> Column:
        """`needed` flags the trials that must have a value. Any other keeps the one before it."""
        column = layout.column(name, "The design names")
        codes, labels = layout.encoded(column)
        if codes.ndim > 2:
            raise InputError(f"{name!r} must hold one value for each trial, if it is to shift a parameter.")
        if labels and not is_factor:
            raise InputError(f"`covariates` takes amounts, but {name!r} holds labels. Put it in `effects`.")
        table = pd.DataFrame(np.where(layout.padding | np.isinf(codes), np.nan, codes))
        cells = table.to_numpy()
        if not (table.max(axis=1) > table.min(axis=1)).any():
            cells, needed = table.min(axis=1).to_numpy()[:, None], ~layout.padding.all(axis=1, keepdims=True)
        if (missing := layout.by_subject(np.isnan(cells) & needed) > 0).any():
            raise InputError(
                f"{name!r} is missing for {layout.named(missing)}, so a parameter can't depend on it. Fill "
                "it in, or leave out what lacks it."
            )
        known = ~np.isnan(cells)
        values, subjects = cells[known], layout.subject_of[np.nonzero(known)[0]]
        by_subject = pd.Series(values).groupby(subjects)
        is_between = (by_subject.nunique() == 1).sum() == len(layout.subjects)
        levels, centre, sd, coded = list[Any](), 0.0, 1.0, np.full(cells.shape, np.nan)
        if is_factor:
            if not (labels or column.name in layout.sizes or _are_codes(values, subjects)):
                raise InputError(
                    f"`effects` compares levels, but {name!r} holds amounts, from {values.min():g} to "
                    f"{values.max():g}. For a slope, put it in `covariates`. If they do name groups or "
                    f"conditions, make them text, or give sp.read_trials categories={{{name!r}: [...]}}."
                )
            distinct, coded[known] = np.unique(values, return_inverse=True)
            if not 2 <= len(distinct) <= _MOST_LEVELS:
                raise InputError(
                    f"An effect needs from 2 to {_MOST_LEVELS} levels, but {name!r} has {len(distinct)}."
                )
            levels = (distinct.astype(int) if (distinct % 1 == 0).all() else distinct).tolist()
            levels = [labels[code] for code in levels] if labels else levels
        else:
            if not np.ptp(values):
                raise InputError(f"The covariate {name!r} is {values[0]:g} throughout, so it has no slope.")
            sample = by_subject.min().to_numpy() if is_between else values
            centre, sd = float(sample.mean()), float(sample.std())
            coded = (cells - centre) / sd
        of_subject = pd.Series(coded[known]).groupby(subjects).min().to_numpy() if is_between else None
        filled = pd.DataFrame(coded).ffill(axis=1).bfill(axis=1).fillna(0).to_numpy()
        return cls(name, levels, filled, of_subject, centre, sd)

    def regressor(self, values: np.ndarray, level: int) -> np.ndarray:
        return (values == level).astype(float) if self.levels else values


def _are_codes(values: np.ndarray, subjects: np.ndarray) -> bool:
    """Numbers name levels if there are only two, if they count from 0 or 1, or if most subjects have each."""
    distinct = np.unique(values)
    if len(distinct) <= 2 or (distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()):
        return True
    return bool((pd.Series(subjects).groupby(values).nunique() > len(np.unique(subjects)) / 2).all())


class Term(NamedTuple):
    """A parameter's baseline, or its coefficient for a product of amounts and of factors' levels."""

    parameter: str
    parts: tuple[tuple[Column, int], ...] = ()

    @property
    def columns(self) -> list[Column]:
        return [column for column, _ in self.parts]

    @property
    def factors(self) -> list[Column]:
        return [column for column in self.columns if column.levels]

    @property
    def name(self) -> str:
        """The variable of the fit that holds it, beside the terms of the other levels."""
        kind = "effect" if self.factors == self.columns else "slope"
        return "_".join(
            [self.parameter, *(column.name for column in self.columns), *[kind] * bool(self.parts)]
        )

    @property
    def levels(self) -> list[Any]:
        return [column.levels[level] for column, level in self.parts if column.levels]

    @property
    def unit(self) -> float:
        """One unit of the regressor, in those of its columns."""
        return math.prod(column.sd for column in self.columns)

    @property
    def within(self) -> frozenset[tuple[Column, int]]:
        """The parts that vary within subjects."""
        return frozenset(part for part in self.parts if part[0].of_subject is None)

    @property
    def is_row(self) -> bool:
        """Whether each subject has this coefficient. Otherwise it is a difference between subjects."""
        return len(self.within) == len(self.parts)

    @property
    def by_trial(self) -> bool:
        return any(column.cells.shape[1] > 1 for column in self.columns)

    @property
    def cells(self) -> np.ndarray:
        """The regressor, which broadcasts to (sequence, trial)."""
        return math.prod((c.regressor(c.cells, level) for c, level in self.parts), start=np.ones((1, 1)))

    @property
    def of_subject(self) -> Any:
        """The product of the parts that differ only between subjects."""
        return math.prod(c.regressor(c.of_subject, at) for c, at in self.parts if c.of_subject is not None)


def terms_of(
    parameter: str, effects: Effects, covariates: Effects, layout: Layout, needed: np.ndarray
) -> list[Term]:
    """Return the terms beside a parameter's baseline. An interaction, "a:b", brings its parts with it."""
    columns, products = dict[Any, Column](), dict[frozenset[Column], tuple[Column, ...]]()
    for setting, given in (("effects", effects), ("covariates", covariates)):
        for text in as_list(given.get(parameter, ())):
            if not isinstance(text, str):
                raise InputError(f"`{setting}` must map parameters to the names of columns, not to {text!r}.")
            names = [text] if column_named(layout.dataset, text) else re.split(r"\s*[:*]\s*", text)
            own = {}
            for name in names:
                found = layout.column(name, f"`{setting}` names")
                is_factor = setting == "effects" or (len(names) > 1 and encode(found)[1] is not None)
                if found.name not in columns:
                    columns[found.name] = Column.of(layout, name, is_factor, needed)
                elif len(names) == 1 and is_factor != bool(columns[found.name].levels):
                    raise InputError(f"{name!r} can't be both a factor and a covariate of {parameter}.")
                own[found.name] = columns[found.name]
            for size in range(1, len(own) + 1):
                for product in itertools.combinations(own.values(), size):
                    products.setdefault(frozenset(product), product)
    terms = [
        Term(parameter, tuple(zip(product, levels, strict=True)))
        for product in products.values()
        for levels in itertools.product(*(range(1, len(column.levels) or 2) for column in product))
    ]
    if terms and np.linalg.matrix_rank(matrix_of([Term(parameter), *terms], ~layout.padding)) <= len(terms):
        confounded = listed(":".join(column.name for column in product) for product in products.values())
        raise InputError(f"The effects of {confounded} are confounded. Keep fewer.")
    return terms


def matrix_of(terms: Sequence[Term], chosen: np.ndarray) -> np.ndarray:
    """Return the design matrix of the chosen cells, (cell, term)."""
    return np.stack([np.broadcast_to(term.cells, chosen.shape)[chosen] for term in terms], axis=1)


class Design(NamedTuple):
    """The terms of the linear model for each parameter, in treatment coding."""

    pooling: Mapping[str, Pooling]  # by parameter
    terms: Mapping[str, list[Term]]  # by parameter, without its baseline
    rows: list[Term]  # the coefficients that each subject has
    between: list[Term]  # the differences in those between subjects

    @classmethod
    def of(
        cls, terms: Mapping[str, list[Term]], pooling: Pooling | Mapping[str, Pooling], layout: Layout
    ) -> Design:
        chosen: Any = pooling if isinstance(pooling, Mapping) else dict.fromkeys(terms, pooling)
        require_fitted(chosen, terms, "pooling")
        poolings = {name: chosen.get(name, "hierarchical") for name in terms}
        for name, kind in poolings.items():
            ARGUMENT.one_of(_POOLINGS, pooling=kind)
            if kind == "hierarchical" and len(layout.subjects) == 1:
                poolings[name] = "none"
        design = cls(poolings, terms, [Term(name) for name in terms], [])
        for term in itertools.chain(*terms.values()):
            if not term.is_row and poolings[term.parameter] == "none":
                raise InputError(
                    f"{term.columns[0].name!r} differs only between subjects, so its effect on "
                    f'{term.parameter} needs "hierarchical" or "complete" pooling.'
                )
            (design.rows if term.is_row else design.between).append(term)
        return design

    def row_of(self, term: Term) -> int:
        """The row to which a shared term adds."""
        return [(row.parameter, row.within) for row in self.rows].index((term.parameter, term.within))

    @property
    def by_trial(self) -> dict[str, list[Term]]:
        """Each parameter's rows that change from trial to trial."""
        return {name: [t for t in own if t.is_row and t.by_trial] for name, own in self.terms.items()}

    def rows_with(self, *poolings: Pooling) -> list[int]:
        return [row for row, term in enumerate(self.rows) if self.pooling[term.parameter] in poolings]

    @property
    def shared(self) -> list[Term]:
        """The terms that have one value for the whole population."""
        return [*(self.rows[row] for row in self.rows_with("hierarchical", "complete")), *self.between]

    def refuse_channels(self, layout: Layout, stimuli: Collection[np.ndarray]) -> None:
        """A subject's sequences share parameters, which is right for runs and wrong for channels.

        Unlike runs, the channels of a recording all have the same `stimuli`, each (sequence, trial, …).
        """
        shape, absent = tuple(layout.sizes.values()), layout.padding.all(axis=1, keepdims=True)
        levels = [np.where(absent, np.nan, term.cells) for term in self.rows if term.parts]
        for axis, dim in enumerate(layout.sizes):
            if dim == layout.by or fold(dim) in (SUBJECT, *WITHIN_A_SUBJECT):
                continue
            arrays = (
                np.moveaxis(a.reshape(*shape, -1), axis, 0) for a in (~layout.padding, *stimuli, *levels)
            )
            overlap = next(arrays).sum(axis=0).max() > 1
            if overlap and not any((np.fmax.reduce(a) > np.fmin.reduce(a)).any() for a in arrays):
                raise InputError(
                    f"The responses run over {dim!r}, along which the stimuli are the same, so they may be "
                    "channels or times of one recording, which can't share parameters. Fit one at a time, as "
                    f"with data.isel({dim}=0), or let parameters differ, as with effects={{parameter: "
                    f"{dim!r}}}. If they are repeats of one sequence, rename the dimension to 'run', 'block' "
                    "or 'session'."
                )


def require_fitted(chosen: Any, names: Collection[str], setting: str) -> None:
    if not isinstance(chosen, Mapping):
        raise InputError(f"`{setting}` must be a mapping from parameters' names, not {chosen!r}.")
    for name in chosen.keys() - set(names):
        raise InputError(f"`{setting}` has {name!r}, which is not fitted. {suggest(name, names)}")
