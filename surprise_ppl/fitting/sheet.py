"""The data as a sheet of (sequence, trial) cells, with each sequence assigned to a subject."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data import encode, fold
from surprise_ppl.data.names import PADDING, TRIAL
from surprise_ppl.drivers.datasets import as_dataset, from_mapping
from surprise_ppl.drivers.plan import Request
from surprise_ppl.engines.model.trial import PREVIOUS
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.responses.base import RESPONSE, Levels

SUBJECT = "subject"
WITHIN_A_SUBJECT = {"run", "session", "block"}


def with_subjects(request: Request, data: Any, by: str | None) -> xr.Dataset:
    """The data with the dimension `by`. Without it, or with `by=None`, they are one subject's."""
    dataset = from_mapping(data) if isinstance(data, Mapping) else as_dataset(request, data)
    dataset = as_dataset(request, dataset)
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
        like = dataset[RESPONSE].dims if RESPONSE in dataset else ()
        if by != SUBJECT or set(like) - {TRIAL, *WITHIN_A_SUBJECT}:
            raise InputError(
                f"The data have no dimension {by!r}. Name the one that tells subjects apart as `by`, or give "
                f"by=None for one subject. {suggest(by, [dim for dim in dataset.dims if dim != TRIAL])}"
            )
    return dataset.drop_vars(name, errors="ignore").expand_dims({name: np.asarray(labels)})


def with_every_sequence(dataset: xr.Dataset, by: str) -> xr.Dataset:
    """Subjects may share their stimuli. The padding's dimensions make each a sequence all the same."""
    names = [name for name in (PADDING, RESPONSE) if name in dataset.variables]
    dims = dict.fromkeys([by, *(dim for name in names for dim in dataset[name].dims if dim != TRIAL), TRIAL])
    padding = dataset.variables[PADDING] if PADDING in dataset.coords else xr.Variable((), False)
    return dataset.assign_coords({PADDING: padding.set_dims({dim: dataset.sizes[dim] for dim in dims})})


def column_named(dataset: xr.Dataset, name: str) -> str | None:
    """The column or dimension that `name` means. As for an observer, case and spaces don't matter."""
    names = dict.fromkeys(map(str, (*dataset.variables, *dataset.dims)))
    found = [name] if name in names else [other for other in names if fold(other) == fold(name)]
    if len(found) > 1:
        raise InputError(f"{name!r} could mean any of the columns {listed(found)}.")
    return found[0] if found else None


def levels_of(dataset: xr.Dataset, name: str) -> Levels | None:
    """The labels of a column, or None if there is no such column or it holds numbers."""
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
class Sheet:
    dataset: xr.Dataset
    sizes: Mapping[str, int]  # of the dimensions that make sequences
    by: str

    @property
    def subjects(self) -> np.ndarray:
        return self.dataset[self.by].values

    @cached_property
    def subject_of(self) -> np.ndarray:
        """For each sequence, its subject's position."""
        return self.cells(xr.Variable(self.by, np.arange(len(self.subjects))))[:, 0]

    @cached_property
    def padding(self) -> np.ndarray:
        return self.cells(self.dataset.variables[PADDING])

    @property
    def frame(self) -> dict[str, int]:
        return {**self.sizes, TRIAL: self.dataset.sizes[TRIAL]}

    def cells(self, variable: xr.Variable) -> np.ndarray:
        """As (sequence, trial, …)."""
        own = {dim: size for dim, size in variable.sizes.items() if dim not in self.frame}
        values = variable.to_base_variable().set_dims({**self.frame, **own}).values
        return values.reshape(math.prod(self.sizes.values()), *values.shape[len(self.sizes) :])

    def column(self, name: str, purpose: str, others: Collection[str] = ()) -> xr.DataArray:
        if (found := column_named(self.dataset, name)) is None:
            known = [*others, *self.dataset.variables]
            kind = "neither an output of the observer nor a" if others else "not a"
            raise InputError(
                f"{purpose} {name!r}, which is {kind} column of the data. {suggest(name, known)}"
            )
        return self.dataset[found]

    def in_order(self, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sequence and the trial of each flagged cell, subject by subject."""
        sequence, trial = np.nonzero(flags)
        order = np.argsort(self.subject_of[sequence], kind="stable")
        return sequence[order], trial[order]

    def by_subject(self, values: np.ndarray) -> np.ndarray:
        """The sum over each subject's cells."""
        return np.bincount(self.subject_of, values.sum(axis=1), len(self.subjects))

    def places(self, flags: np.ndarray) -> str:
        """Where the first of the flagged cells is, and how many more there are."""
        position = np.unravel_index(flags.argmax(), tuple(self.frame.values()))
        steps = [
            f"{dim} {self.dataset[dim].values[at]}" for dim, at in zip(self.frame, position, strict=True)
        ]
        more = f", and on {count:,} more trials" if (count := flags.sum() - 1) else ""
        return f"at {', '.join(steps)}{more}"

    def named(self, flags: np.ndarray) -> str:
        return f"{self.by} {listed(self.subjects[flags].tolist())}"
