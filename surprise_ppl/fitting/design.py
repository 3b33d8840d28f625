"""Which coefficients each subject has, and how pooling and effects tie them together."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode, fold
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.sheet import SUBJECT, WITHIN_A_SUBJECT, Sheet

type Pooling = Literal["hierarchical", "none", "complete"]
type Effects = Mapping[str, str | Sequence[str]]
_POOLINGS = ("hierarchical", "none", "complete")
_MOST_LEVELS = 16


class Factor(NamedTuple):
    """A column that sorts sequences into levels. The first level is the baseline."""

    name: str
    levels: list[Any]
    of_sequence: np.ndarray
    of_subject: np.ndarray | None  # None if it varies within a subject


class Term(NamedTuple):
    """A parameter's baseline, or the step from it to one level of a factor."""

    parameter: str
    factor: Factor | None = None
    level: int = 0


class Design(NamedTuple):
    pooling: Mapping[str, Pooling]  # by parameter
    rows: list[Term]  # the coefficients that each subject has
    between: list[Term]  # the effects of groups of subjects

    @classmethod
    def of(
        cls,
        names: Collection[str],
        pooling: Pooling | Mapping[str, Pooling],
        effects: Effects | None,
        sheet: Sheet,
    ) -> Design:
        chosen: Any = pooling if isinstance(pooling, Mapping) else dict.fromkeys(names, pooling)
        require_fitted(chosen, names, "pooling")
        require_fitted(effects or {}, names, "effects")
        poolings = {name: chosen.get(name, "hierarchical") for name in names}
        for name, kind in poolings.items():
            ARGUMENT.one_of(_POOLINGS, pooling=kind)
            if kind == "hierarchical" and len(sheet.subjects) == 1:
                poolings[name] = "none"
        design = cls(poolings, [Term(name) for name in names], [])
        for name, columns in (effects or {}).items():
            factors = [
                _factor(sheet, c) for c in dict.fromkeys([columns] if isinstance(columns, str) else columns)
            ]
            _require_separable(factors, sheet)
            for factor in factors:
                terms = [Term(name, factor, level) for level in range(1, len(factor.levels))]
                if factor.of_subject is not None and poolings[name] == "none":
                    raise InputError(
                        f"{factor.name!r} differs only between subjects, so its effect on {name} needs "
                        '"hierarchical" or "complete" pooling.'
                    )
                (design.rows if factor.of_subject is None else design.between).extend(terms)
        return design

    def rows_with(self, *poolings: Pooling) -> list[int]:
        return [row for row, term in enumerate(self.rows) if self.pooling[term.parameter] in poolings]

    @property
    def shared(self) -> list[Term]:
        """The terms that have one value for the whole population."""
        return [*(self.rows[row] for row in self.rows_with("hierarchical", "complete")), *self.between]


def require_fitted(chosen: Any, names: Collection[str], setting: str) -> None:
    if not isinstance(chosen, Mapping):
        raise InputError(f"`{setting}` must be a mapping from parameters' names, not {chosen!r}.")
    for name in chosen.keys() - set(names):
        raise InputError(f"`{setting}` has {name!r}, which is not fitted. {suggest(name, names)}")


def _factor(sheet: Sheet, name: str) -> Factor:
    column = sheet.column(name, "`effects` names")
    codes, labels = encode(column)
    cells = pd.DataFrame(np.where(sheet.padding, np.nan, sheet.cells(xr.Variable(column.dims, codes))))
    values, present = cells.min(axis=1).to_numpy(), ~sheet.padding.all(axis=1)
    for faulty, cause in (
        (cells.max(axis=1).to_numpy() > values, "changes within a sequence"),
        (np.isnan(values) & present, "is missing"),
    ):
        if faulty.any():
            raise InputError(
                f"An effect needs one level for each sequence, but {name!r} {cause} for "
                f"{sheet.named(np.unique(sheet.subject_of[faulty]))}."
            )
    distinct = np.unique(values[present])
    if not (labels or column.name in sheet.sizes or _are_levels(values[present], sheet.subject_of[present])):
        raise InputError(
            f"`effects` compares levels, but {name!r} holds amounts, from {distinct[0]:g} to "
            f"{distinct[-1]:g}, and each would become a level of its own. If they do name groups or "
            f"conditions, make them text, or give sp.read_trials categories={{{name!r}: [...]}}. Otherwise "
            "sort them into labelled groups, or fit without the effect and regress the `estimates` on them."
        )
    if not 2 <= len(distinct) <= _MOST_LEVELS:
        raise InputError(
            f"An effect needs from 2 to {_MOST_LEVELS} levels, but {name!r} has {len(distinct)}."
        )
    if labels:
        levels = [labels[int(code)] for code in distinct]
    else:
        levels = (distinct.astype(int) if (distinct % 1 == 0).all() else distinct).tolist()
    of_sequence = np.where(present, np.searchsorted(distinct, values), np.nan)
    by_subject = pd.Series(of_sequence).groupby(sheet.subject_of)
    of_subject = by_subject.min().to_numpy(int) if (by_subject.nunique() == 1).all() else None
    return Factor(name, levels, np.nan_to_num(of_sequence).astype(int), of_subject)


def _are_levels(values: np.ndarray, subjects: np.ndarray) -> bool:
    """Whether numbers name levels: there are two, they count from 0 or 1, or most subjects have each."""
    distinct = np.unique(values)
    if len(distinct) <= 2 or (distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()):
        return True
    return bool((pd.Series(subjects).groupby(values).nunique() > len(np.unique(subjects)) / 2).all())


def require_separate_runs(sheet: Sheet, stimuli: Collection[np.ndarray], design: Design) -> None:
    """A subject's sequences share parameters as runs do. That is wrong for channels of one recording.

    Channels are told from runs by having the same `stimuli`, which are (sequence, trial, …).
    """
    shape = tuple(sheet.sizes.values())
    absent = sheet.padding.all(axis=1, keepdims=True)
    factors = [term.factor.of_sequence[:, None] for term in design.rows if term.factor]
    arrays = [*stimuli, *(np.where(absent, np.nan, levels) for levels in factors)]
    for axis, dim in enumerate(sheet.sizes):
        if dim == sheet.by or fold(dim) in (SUBJECT, *WITHIN_A_SUBJECT):
            continue
        lined_up = [np.moveaxis(array.reshape(*shape, -1), axis, 0) for array in arrays]
        overlap = (~np.moveaxis(sheet.padding.reshape(*shape, -1), axis, 0)).sum(axis=0).max() > 1
        if overlap and not any((np.fmax.reduce(v) > np.fmin.reduce(v)).any() for v in lined_up):
            raise InputError(
                f"The responses run over {dim!r}, along which the stimuli are the same, so they may be "
                f"channels or times of one recording, which can't share parameters. Fit one at a time, as "
                f"with data.isel({dim}=0), or let parameters differ, as with effects={{parameter: {dim!r}}}. "
                "If they are repeats of one sequence, rename the dimension to 'run', 'block' or 'session'."
            )


def _require_separable(factors: list[Factor], sheet: Sheet) -> None:
    present = ~sheet.padding.all(axis=1)
    columns = [f.of_sequence[present] == level for f in factors for level in range(1, len(f.levels))]
    if np.linalg.matrix_rank(np.array([np.ones(present.sum()), *columns])) <= len(columns):
        raise InputError(f"The effects of {listed(f.name for f in factors)} are confounded. Keep fewer.")
