"""The design of a fit: which subject each sequence belongs to, and which coefficients apply to it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode, fold
from surprise_ppl.data.names import PADDING, TRIAL
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.responses.base import PREVIOUS, RESPONSE, Levels

type Pooling = Literal["hierarchical", "none", "complete"]
type Effects = Mapping[str, str | Sequence[str]]

SUBJECT = "subject"
WITHIN_A_SUBJECT = ("run", "session", "block")
_POOLINGS = ("hierarchical", "none", "complete")
_MOST_LEVELS = 16


def with_subjects(dataset: xr.Dataset, by: str | None) -> xr.Dataset:
    """Make sure that the data have the dimension `by`. Without it, or with None, they are one subject's."""
    if RESPONSE not in dataset.variables:
        dataset = dataset.rename({name: RESPONSE for name in dataset.data_vars if fold(name) == RESPONSE})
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
        dims = dataset[RESPONSE].dims if RESPONSE in dataset else ()
        if by != SUBJECT or set(dims) - {TRIAL, *WITHIN_A_SUBJECT}:
            raise InputError(
                f"The data have no dimension {by!r}. Name the one that tells subjects apart as `by`, or give "
                f"by=None for one subject. {suggest(by, [dim for dim in dataset.dims if dim != TRIAL])}"
            )
    return dataset.drop_vars(name, errors="ignore").expand_dims({name: np.asarray(labels)})


def with_every_sequence(dataset: xr.Dataset, by: str) -> xr.Dataset:
    """Give the padding every dimension of the responses, so that shared stimuli make separate sequences."""
    names = [name for name in (PADDING, RESPONSE) if name in dataset.variables]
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


def levels_of(dataset: xr.Dataset, name: str) -> Levels | None:
    """Return the labels of a column, or None if there is no such column or it holds numbers."""
    if found := column_named(dataset, name):
        column = dataset[found]
    elif name == PREVIOUS and (found := column_named(dataset, "x")):
        column = dataset[found].shift({TRIAL: 1})
    else:
        return None
    codes, labels = encode(column)
    if labels is None:
        return None
    cells = xr.Variable(column.dims, codes)
    if RESPONSE in dataset and (answered := dataset[RESPONSE].variable.notnull()).any():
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

    def in_order(self, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sequence and the trial of each flagged cell, subject by subject."""
        sequence, trial = np.nonzero(flags)
        order = np.argsort(self.subject_of[sequence], kind="stable")
        return sequence[order], trial[order]

    def by_subject(self, values: np.ndarray) -> np.ndarray:
        """Sum over each subject's cells."""
        return np.bincount(self.subject_of, values.sum(axis=1), len(self.subjects))

    def named(self, chosen: np.ndarray) -> str:
        """Name some subjects for a message, given their flags or positions."""
        return f"{self.by} {listed(self.subjects[chosen].tolist())}"


@dataclass(frozen=True, eq=False)
class Factor:
    """A column that sorts sequences into levels. The first level is the baseline."""

    name: str
    levels: list[Any]
    of_sequence: np.ndarray
    of_subject: np.ndarray | None  # It is None if the level varies within a subject.

    @classmethod
    def of(cls, layout: Layout, name: str) -> Factor:
        column = layout.column(name, "`effects` names")
        codes, labels = layout.encoded(column)
        cells = pd.DataFrame(np.where(layout.padding, np.nan, codes))
        values, present = cells.min(axis=1).to_numpy(), ~layout.padding.all(axis=1)
        for faulty, cause in (
            (cells.max(axis=1).to_numpy() > values, "changes within a sequence"),
            (np.isnan(values) & present, "is missing"),
        ):
            if faulty.any():
                raise InputError(
                    f"An effect needs one level for each sequence, but {name!r} {cause} for "
                    f"{layout.named(np.unique(layout.subject_of[faulty]))}."
                )
        distinct = np.unique(values[present])
        if not (
            labels or column.name in layout.sizes or _are_codes(values[present], layout.subject_of[present])
        ):
            raise InputError(
                f"`effects` compares levels, but {name!r} holds amounts, from {distinct[0]:g} to "
                f"{distinct[-1]:g}, and each would become a level of its own. If they do name groups or "
                f"conditions, make them text, or give sp.read_trials categories={{{name!r}: [...]}}. "
                "Otherwise sort them into labelled groups, or fit without the effect and regress the "
                "`estimates` on them."
            )
        if not 2 <= len(distinct) <= _MOST_LEVELS:
            raise InputError(
                f"An effect needs from 2 to {_MOST_LEVELS} levels, but {name!r} has {len(distinct)}."
            )
        levels = (distinct.astype(int) if (distinct % 1 == 0).all() else distinct).tolist()
        of_sequence = np.where(present, np.searchsorted(distinct, values), np.nan)
        by_subject = pd.Series(of_sequence).groupby(layout.subject_of)
        return cls(
            name,
            [labels[code] for code in levels] if labels else levels,
            np.nan_to_num(of_sequence).astype(int),
            by_subject.min().to_numpy(int) if (by_subject.nunique() == 1).all() else None,
        )

    def terms(self, parameter: str) -> list[Term]:
        return [Term(parameter, self, level) for level in range(1, len(self.levels))]


def _are_codes(values: np.ndarray, subjects: np.ndarray) -> bool:
    """Numbers name levels if there are only two, if they count from 0 or 1, or if most subjects have each."""
    distinct = np.unique(values)
    if len(distinct) <= 2 or (distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()):
        return True
    return bool((pd.Series(subjects).groupby(values).nunique() > len(np.unique(subjects)) / 2).all())


class Term(NamedTuple):
    """A parameter's baseline, or its contrast between the baseline and one level of a factor."""

    parameter: str
    factor: Factor | None = None
    level: int = 0


class Design(NamedTuple):
    """The terms of the linear model for each parameter, in treatment coding."""

    pooling: Mapping[str, Pooling]  # by parameter
    factors: Mapping[str, list[Factor]]  # by parameter
    rows: list[Term]  # the coefficients that each subject has
    between: list[Term]  # the contrasts between groups of subjects

    @classmethod
    def of(
        cls,
        names: Collection[str],
        pooling: Pooling | Mapping[str, Pooling],
        effects: Effects | None,
        layout: Layout,
    ) -> Design:
        chosen: Any = pooling if isinstance(pooling, Mapping) else dict.fromkeys(names, pooling)
        require_fitted(chosen, names, "pooling")
        require_fitted(effects or {}, names, "effects")
        poolings = {name: chosen.get(name, "hierarchical") for name in names}
        for name, kind in poolings.items():
            ARGUMENT.one_of(_POOLINGS, pooling=kind)
            if kind == "hierarchical" and len(layout.subjects) == 1:
                poolings[name] = "none"
        design = cls(poolings, {name: [] for name in names}, [Term(name) for name in names], [])
        for name, columns in (effects or {}).items():
            for column in dict.fromkeys([columns] if isinstance(columns, str) else columns):
                design.factors[name].append(Factor.of(layout, column))
            _require_full_rank(design.factors[name], layout)
            for factor in design.factors[name]:
                if factor.of_subject is not None and poolings[name] == "none":
                    raise InputError(
                        f"{factor.name!r} differs only between subjects, so its effect on {name} needs "
                        '"hierarchical" or "complete" pooling.'
                    )
                (design.rows if factor.of_subject is None else design.between).extend(factor.terms(name))
        return design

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
        levels = [np.where(absent, np.nan, t.factor.of_sequence[:, None]) for t in self.rows if t.factor]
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


def _require_full_rank(factors: list[Factor], layout: Layout) -> None:
    present = ~layout.padding.all(axis=1)
    columns = [f.of_sequence[present] == level for f in factors for level in range(1, len(f.levels))]
    if np.linalg.matrix_rank(np.array([np.ones(present.sum()), *columns])) <= len(columns):
        raise InputError(f"The effects of {listed(f.name for f in factors)} are confounded. Keep fewer.")
