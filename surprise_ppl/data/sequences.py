"""Checking that the rows of a sequence are one person's trials, by the shape of the table.

A name is only ever added evidence. Where the shape leaves it open, the user is asked.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.names import PADDING, SOURCE_FILE, SOURCE_ROW, TRIAL, fold
from surprise_ppl.errors import InputError

_NUMBERED = "s?[.-]?(id|pid|idx|index|n|nr|no|num|number|count|code|name|label)?"
_PERSON = re.compile(
    f"(subject|subj|sub|sbj|participant|proband|patient|ppt|pp|vp|worker){_NUMBERED}|(prolific)?pid"
)
_PERSON_LABEL = r"(?i)(s|p|pp|vp|sub|subj|subject|participant)[-_ ]?\d+"
_TRIAL = re.compile(f"(data)?(trial|trl){_NUMBERED}")
_PART = re.compile(f"(data)?(block|run|session|sess|ses|phase|stage|round|day|part){_NUMBERED}")
_DESIGN = re.compile(
    ".*(block|phase|cond|type|task|state|stim|context|regime|level|volatil|noise|true|hidden|practice).*"
)
_EVENT = r"(?i)(fix|iti\b|isi\b|blank|cue|instruct|rest\b|break\b|pause|response|press|button|feedback|\+$)"
# The fewest rows that make a stretch of one value, or of rising values, look like a sequence.
_STRETCH = 5


def require_one_person(
    frame: pd.DataFrame,
    groups: Sequence[str],
    source: str,
    *,
    outcome: str,
    inputs: Collection[str],
    chosen: bool,
    index: pd.Index | None = None,
) -> None:
    """Raises an error if a sequence seems to pool several people.

    Args:
        groups: the columns that split the rows into sequences.
        outcome: the column that is observed, if the frame has it.
        inputs: the columns that feed the model, whose shape says nothing.
        chosen: whether the user chose `groups`. Then only a column that is named for people counts.
        index: a DataFrame's own index, which restarts where frames were concatenated.
    """
    if any(_PERSON.fullmatch(fold(name)) for name in groups):
        return
    skipped = {*groups, SOURCE_ROW, SOURCE_FILE, outcome}
    names = [name for name in frame if name not in skipped and _is_flat(frame[name])]
    table = frame[[name for name in names if not chosen or _PERSON.fullmatch(fold(name))]]
    if table.empty and index is None:
        return
    if index is not None and index.name is None and index.dtype.kind == "i" and not chosen:
        table = table.assign(**{"the index": index})
    observed = frame[outcome].notna() if outcome in frame else pd.Series(False, frame.index)
    for _, rows in table.groupby([frame[name] for name in groups], observed=True) if groups else [(0, table)]:
        for sign, column in _signs_of_pooling(rows, inputs, observed[rows.index].to_numpy()):
            split = [*groups, column] if column else [*groups, "COLUMN"]
            raise InputError(
                f"{source} may pool several people in one sequence: {sign}. To start each from the prior, "
                f"give read_trials groups={split!r}"
                + ("" if column else ", after adding a column that tells them apart")
                + ". To keep one sequence, give groups=[]."
            )


def _is_flat(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.ArrowDtype):
        return column.dtype.type not in (list, dict)
    return column.dtype != object or all(map(pd.api.types.is_scalar, column))


def _has_fractions(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and bool((column.dropna() % 1).any())


def _signs_of_pooling(
    rows: pd.DataFrame, inputs: Collection[str], observed: np.ndarray
) -> Iterator[tuple[str, str | None]]:
    """Each sign that the rows are of several people, with the column that would split them."""
    codes = {str(name): pd.factorize(column.ffill().bfill())[0] for name, column in rows.items()}
    distinct = {name: int(own.max()) + 1 for name, own in codes.items()}
    people = [name for name in codes if _PERSON.fullmatch(fold(name)) and distinct[name]]
    for name in codes:
        if distinct[name] > 1 and (name in people or (fold(name) == "id" and distinct[name] < len(rows))):
            yield f"it has several values of {name!r}", name
    if people:
        return

    starts = {name: np.diff(own, prepend=0) != 0 for name, own in codes.items()}
    # Columns in which each value has one stretch of rows.
    blocked = [name for name in codes if 1 < distinct[name] == starts[name].sum() + 1 < len(rows)]
    parts = [name for name in blocked if _PART.fullmatch(fold(name))]
    new_part = np.any([np.zeros(len(rows), bool), *(starts[name] for name in parts)], axis=0)
    ids = [name for name in blocked if name not in {*parts, *inputs} and not _has_fractions(rows[name])]
    numbers = {
        name: pd.to_numeric(rows[name].astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
        if rows[name].dtype.kind not in "iuf"
        else rows[name].to_numpy(float, na_value=np.nan)
        for name in codes
        if _TRIAL.fullmatch(fold(name)) or (rows[name].dtype.kind in "iuf" and name not in inputs)
    }
    counts = [name for name in numbers if _TRIAL.fullmatch(fold(name))]
    runs_through = any((np.diff(numbers[name]) > 0).all() for name in counts)

    for name in counts if runs_through else numbers:
        present = np.flatnonzero(~np.isnan(numbers[name]))
        values = numbers[name][present]
        falls = np.flatnonzero(np.diff(values) < 0) + 1
        part = np.cumsum(new_part)[present]
        if not (restarts := falls[part[falls] == part[falls - 1]]).size:
            continue
        at = np.cumsum([starts[other] for other in ids], axis=-1) if ids else np.empty((0, len(rows)))
        splitting = [
            other
            for other, own in zip(ids, at, strict=True)
            if (own[present[restarts]] != own[present[restarts - 1]]).all()
        ]
        if _restarts(values, falls, named=name in counts, split=bool(splitting)):
            subject = name if name == "the index" else f"column {name!r}"
            sign = f"{subject} starts again, from {values[restarts[0] - 1]:g} to {values[restarts[0]]:g}"
            yield sign, min(splitting, key=distinct.__getitem__, default=None)

    for name in counts if observed.sum() > 3 else ():
        # The people of a table that is sorted by trial take turns.
        trials = numbers[name][observed]
        if (np.diff(trials) >= 0).all() and 1 < len(np.unique(trials)) <= 0.6 * len(trials):
            for other, own in codes.items():
                turns = 1 < len(np.unique(own[observed])) <= np.unique_counts(trials).counts.max()
                if (
                    turns
                    and other not in inputs
                    and not pd.DataFrame([trials, own[observed]]).T.duplicated().any()
                ):
                    yield f"each {name!r} has a row for each value of {other!r}", other

    for name in ids:
        labels = pd.Series(rows[name].dropna().unique())
        if labels.dtype.kind in "iuf":
            like_ids = labels.iloc[0] >= 1 and (labels.diff().iloc[1:] == 1).all()
        elif labels.astype(str).str.fullmatch(_PERSON_LABEL).all() and not _DESIGN.fullmatch(fold(name)):
            yield f"it has several values of {name!r}", name
            continue
        else:
            like_ids = labels.dtype.kind != "b"
        long = np.bincount(codes[name]).min() >= _STRETCH and rows[name].notna().all()
        follows_parts = not (starts[name] & ~new_part).any()
        if like_ids and long and not (runs_through or follows_parts or _DESIGN.fullmatch(fold(name))):
            yield f"each value of {name!r} has one stretch of rows", name


def _restarts(values: np.ndarray, falls: np.ndarray, *, named: bool, split: bool) -> bool:
    """Whether the values are a count or a clock that starts again at the `falls`.

    `named` says that the column is named for trials, and `split` that another column changes at each fall.
    """
    steps = np.diff(values)
    if named:
        return bool((steps > 0).sum() >= len(falls) and (split or len(np.unique(values)) < len(values)))
    lengths = np.diff([0, *falls, len(values)])
    rises = np.delete(steps, falls - 1)
    counts = (rises == 1).all() and np.isin(values[[0, *falls]], (0, 1)).all()
    shortest = (2 if split else 3) if counts else _STRETCH
    # A count of the trials since a change point restarts too, but at uneven intervals.
    even = split or 2 * lengths.min() >= lengths.max()
    return bool((rises > 0).all() and lengths.min() >= shortest and even)


def require_only_trials(dataset: xr.Dataset, outcome: str, *, needs_pairs: bool) -> None:
    """Raises an error if rows without an outcome seem to be other events, such as fixations, not trials.

    `needs_pairs` says that the observer scores a trial only if the one before it was observed.
    """
    variable = dataset[outcome].variable
    if variable.dims[-1:] != (TRIAL,) or not (absent := pd.isna(variable.values)).any():
        return
    seen = np.cumsum(~absent, axis=-1)
    between = absent & (seen > 0) & (seen < seen[..., -1:])
    # The pairs of successive outcomes are numbered, and each row between a pair has its number.
    pair, pairs = np.cumsum(~absent).reshape(absent.shape), np.maximum(seen[..., -1] - 1, 0).sum()
    source, name = dataset.attrs.get("source", "The table"), variable.attrs.get("column", outcome)
    keep = "If they are trials on which nothing was observed, give read_trials blank_rows='missing'."
    found = []
    for key, other in dataset.variables.items() if between.any() else ():
        if other.dims != variable.dims or key in (outcome, PADDING, SOURCE_FILE):
            continue
        column = pd.Series(other.values.ravel())
        if not _is_flat(column):
            continue
        empty = between.ravel() & ~column.isin(column[~absent.ravel()]).to_numpy()
        spread = (
            pd.Series(pair.ravel()[empty]).groupby(column[empty].array, dropna=False, sort=False).nunique()
        )
        for label, count in spread.items():
            event = isinstance(label, str) and bool(re.match(_EVENT, label))
            if event or count >= max(0.8 * pairs, 2):
                found.append(((event, isinstance(label, str), count), other.attrs.get("column", key), label))
    if found:
        _, key, label = max(found, key=lambda one: one[0])
        raise InputError(
            f"{source}: the rows whose {key!r} is {'empty' if pd.isna(label) else repr(label)} lie between "
            f"trials and never have a value of {name!r}, so they may be other events. Name the rows that "
            f"are trials with where=. {keep}"
        )
    if needs_pairs and pairs and len(np.unique(pair[between])) == pairs:
        raise InputError(
            f"{source}: no two successive rows have a value of {name!r}, so the observer can score no trial. "
            "Leave out the rows between the trials, for instance with where=."
        )
