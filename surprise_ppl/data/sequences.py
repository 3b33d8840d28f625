"""Checks that a sequence holds one person's trials and nothing else, such as totals or fixations.

The table's shape is the evidence, and names add to it. Where it stays open, the user is asked.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from surprise_ppl.data import cells
from surprise_ppl.data.names import PADDING, SOURCE_FILE, SOURCE_ROW, TRIAL, fold
from surprise_ppl.errors import InputError

# These patterns match the folded names of columns.
_NUMBERED = "s?[.-]?(id|pid|idx|index|n|nr|no|num|number|count|code|name|label)?"
_PERSON = re.compile(
    "(subject|subj|sub|sbj|participante?|partecipante|proband|patient|ppt|pp|vp|vpn|worker|user|sujet|sujeto"
    f"|versuchsperson|teilnehmer|proefpersoon|被试){_NUMBERED}|(prolific)?pid"
)
_PERSON_OR_STIMULUS = re.compile(f"(person|observer|player|animal|mouse|rat|monkey){_NUMBERED}")
_ANY_ID = re.compile(".*id|code|name")
_TRIAL = re.compile(f"(data)?(trial|trl|essai|ensayo){_NUMBERED}")
_PART = re.compile(
    f"(data)?((block|bloc|bloque|phase|stage|round|day|year|part|segment|rep|repetition){_NUMBERED}"
    f"|(run|session|sess|ses|sitzung)(?!id){_NUMBERED}|(is)?(practice|training)|.*[.]this(rep)?n)"
)
_DESIGN = re.compile(
    ".*(bloc|phase|cond|type|task|state|stim|context|regime|level|volatil|noise|true|hidden|practice|cue"
    "|target|correct|best|side|outcome|reward|tone|image|item|valid).*"
)
_ROW_NUMBER = re.compile(r"column\d+|unnamed.*|(the)?index|row.*")
_KIND_OF_ROW = re.compile("(trial|event|row|screen)?(type|kind)|event|screen|task")
# These match the labels in cells.
_PERSON_LABEL = r"(?i)(s|p|pp|vp|sub|subj|subject|participant)[-_ ]?\d+"
_EVENT = r"(?i)(fix|iti\b|isi\b|blank|cue|instruct|rest\b|break\b|pause|response|press|button|feedback|\+$)"
_MISSED = r"(?i)miss|time.?out|omi[st]|catch|late\b|slow|^no"
_SUMMARY = (
    r"(?i)^((grand |sub-?)?totale?s?|sum|summe|somme|suma|gesamt|mean|mittelwert|durchschnitt|moyenne|media"
    r"|promedio|average|avg|median|sd|std|sem|maximum|minimum)\b"
)

# The fewest rows that make a stretch of one value, or of rising values, look like a sequence.
_STRETCH = 5
_MOST_RARE_LABELS = 20
# How likely a trial may be to equal a statistic by chance, for its row to count as a summary.
_CHANCE_IF_MARKED, _CHANCE_IF_UNUSUAL, _CHANCE_IF_PLAIN = 0.2, 0.01, 1e-4


def names_people(name: object) -> bool:
    return bool(_PERSON.fullmatch(fold(name)))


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
        chosen: whether the user chose `groups`. Then a sign counts only if it names a column to add.
        index: a DataFrame's own index, which restarts where frames were concatenated.
    """
    if any(map(names_people, groups)):
        return
    skipped = {*groups, SOURCE_ROW, SOURCE_FILE, outcome}
    names = [name for name in frame if name not in skipped and _is_flat(frame[name])]
    if outcome not in frame and len(names) == 1:
        return  # The one column is the outcome.
    if chosen and not all(_PART.fullmatch(fold(name)) or _DESIGN.fullmatch(fold(name)) for name in groups):
        # One of the groups may be the people, under any name.
        names = [name for name in names if names_people(name)]
    table = frame[names]
    if index is not None and index.name is None and index.dtype.kind == "i" and not chosen:
        table = table.assign(**{"the index": index})
    if table.empty:
        return
    observed = frame[outcome].notna() if outcome in frame else pd.Series(False, frame.index)
    for _, rows in table.groupby([frame[name] for name in groups], observed=True) if groups else [(0, table)]:
        if signs := list(_signs_of_pooling(rows, inputs, observed[rows.index].to_numpy(), chosen)):
            sign, column = min(signs, key=lambda one: one[1] is None)
            raise InputError(
                f"{source} may pool several people in one sequence: {sign}. To start each from the prior, "
                f"give read_trials groups={[*groups, column or 'COLUMN']!r}"
                + ("" if column else ", after adding a column that tells them apart")
                + ". To keep one sequence, give groups=[]."
            )


def _is_flat(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.ArrowDtype):
        return column.dtype.type not in (list, dict)
    if column.dtype.kind == "c" or isinstance(column.dtype, pd.SparseDtype):
        return False
    return column.dtype != object or all(map(pd.api.types.is_scalar, column))


def _signs_of_pooling(
    rows: pd.DataFrame, inputs: Collection[str], observed: np.ndarray, chosen: bool
) -> Iterator[tuple[str, str | None]]:
    """Each sign that the rows are of several people, with the column that would split them."""

    def named(pattern: re.Pattern[str], among: Collection[str]) -> list[str]:
        return [name for name in among if pattern.fullmatch(fold(name))]

    codes = {
        str(name): pd.factorize(column.ffill().bfill())[0]
        for name, column in rows.items()
        if column.notna().any()
        and not (column.dtype.kind == "f" and np.modf(column.dropna().to_numpy(float))[0].any())
    }
    distinct = {name: int(own.max()) + 1 for name, own in codes.items()}
    if people := named(_PERSON, codes):
        yield from ((f"it has several values of {name!r}", name) for name in people if distinct[name] > 1)
        return

    numbers = {
        str(name): pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
        for name, column in rows.items()
        if (column.dtype.kind in "iuf" and name not in inputs) or _TRIAL.fullmatch(fold(name))
    }
    rising = [name for name, own in numbers.items() if (np.diff(own) > 0).all()]
    counts = named(_TRIAL, numbers)
    starts = {name: np.diff(own, prepend=0) != 0 for name, own in codes.items()}
    # Columns in which each value has one stretch of rows.
    blocked = [name for name in codes if 1 < distinct[name] == starts[name].sum() + 1 < len(rows)]
    parts = named(_PART, blocked)
    new_part = np.any([np.zeros(len(rows), bool), *(starts[name] for name in parts)], axis=0)
    ids = [name for name in blocked if name not in {*parts, *inputs}]
    plain = [name for name in codes if name not in {*named(_DESIGN, codes), *named(_PART, codes), *inputs}]

    # A count or a clock that runs through all the rows suggests that they are one sequence.
    runs_through = len(named(_ROW_NUMBER, rising)) < len(rising)

    for name in plain:
        if name in ids:
            labelled = rows[name].dropna().drop_duplicates().astype(str).str.fullmatch(_PERSON_LABEL).all()
            as_id = _ANY_ID.fullmatch(fold(name)) and not runs_through and name not in counts
            several = labelled or as_id or _PERSON_OR_STIMULUS.fullmatch(fold(name))
        else:
            several = fold(name) == "id" and 1 < distinct[name] < len(rows) and not runs_through
        if several or (name in ids and fold(name) == "id"):
            yield f"it has several values of {name!r}", name

    for name in counts if named(_TRIAL, rising) else numbers:
        present = np.flatnonzero(~np.isnan(numbers[name]))
        values = numbers[name][present]
        falls = np.flatnonzero(np.diff(values) < 0) + 1
        part = np.cumsum(new_part)[present]
        if not (restarts := falls[part[falls] == part[falls - 1]]).size:
            continue
        after, before = present[restarts], present[restarts - 1]
        splitting = [other for other in ids if (codes[other][after] != codes[other][before]).all()]
        if chosen and not set(splitting) & set(plain):
            continue
        if _restarts(values, falls, named=name in counts, split=bool(splitting)):
            subject = name if name == "the index" else f"column {name!r}"
            sign = f"{subject} starts again, from {values[restarts[0] - 1]:g} to {values[restarts[0]]:g}"
            yield sign, min(splitting, key=distinct.__getitem__, default=None)

    # In any order of rows, people show as a column that has most trial numbers once for each of its values.
    for name in counts if observed.sum() > 3 else ():
        trials = pd.factorize(numbers[name][observed], use_na_sentinel=False)[0]
        most = np.bincount(trials).max()
        crossed = [
            other
            for other, own in codes.items()
            if 1 < len(np.unique(own[observed])) <= most and 1 < trials.max() + 1 <= 0.6 * len(trials)
            if len(np.unique(own[observed] * len(trials) + trials)) == len(trials)
        ]
        if crossed and not named(_PART, crossed) and (others := [one for one in crossed if one in plain]):
            yield f"each {name!r} has a row for each value of {others[0]!r}", others[0]

    for name in () if chosen or runs_through else (name for name in ids if name in plain):
        labels = pd.Series(rows[name].dropna().unique())
        numbered = labels.dtype.kind in "iuf" and labels.iloc[0] >= 1 and (labels.diff().iloc[1:] == 1).all()
        long = np.bincount(codes[name]).min() >= _STRETCH and rows[name].notna().all()
        if (numbered or labels.dtype.kind not in "biuf") and long and (starts[name] & ~new_part).any():
            yield f"each value of {name!r} has one stretch of rows", name


def _restarts(values: np.ndarray, falls: np.ndarray, *, named: bool, split: bool) -> bool:
    """Whether the values are a count or a clock that starts again at the `falls`.

    `named` says that the column is named for trials, and `split` that another column changes at each fall.
    """
    steps = np.diff(values)
    if named:
        # Codes for the kinds of trial fall about as often as they rise.
        recurs = len(np.unique(values)) < len(values)
        return bool((steps > 0).sum() >= (1 if split else 2) * len(falls) and (split or recurs))
    lengths = np.diff([0, *falls, len(values)])
    rises = np.delete(steps, falls - 1)
    counts = (rises == 1).all() and np.isin(values[[0, *falls]], (0, 1)).all()
    # A count of the trials since a change point restarts too, but at uneven intervals.
    even = split or 2 * lengths.min() >= lengths.max()
    return bool((rises > 0).all() and lengths.min() >= (2 if counts and split else _STRETCH) and even)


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
        header = str(other.attrs.get("column", key))
        empty = between.ravel() & ~column.isin(column[~absent.ravel()]).to_numpy()
        spread = (
            pd.Series(pair.ravel()[empty]).groupby(column[empty].array, dropna=False, sort=False).nunique()
        )
        for label, count in spread.items():
            if isinstance(label, str):
                named = (
                    re.match(_EVENT, label)
                    or _KIND_OF_ROW.fullmatch(fold(header))
                    or (needs_pairs and count > 1)
                )
                event = bool(named) and not re.search(_MISSED, label)
            else:  # A row that has no trial number is no trial.
                event = bool(pd.isna(label) and _TRIAL.fullmatch(fold(header)))
            if event or count >= max(0.8 * pairs, 2):
                found.append(((event, isinstance(label, str), count), header, label))
    if found:
        _, key, label = max(found, key=lambda one: one[0])
        raise InputError(
            f"{source}: the rows whose {key!r} is {'empty' if pd.isna(label) else repr(label)} lie between "
            f"trials and never have a value of {name!r}, so they may be other events. Name the rows that "
            f"are trials with where=, or join a trial's rows with events=. {keep}"
        )
    if needs_pairs and pairs and len(np.unique(pair[between])) == pairs:
        raise InputError(
            f"{source}: no two successive rows have a value of {name!r}, so the observer can score no trial. "
            "Leave out the rows between the trials, for instance with where=."
        )


def refuse_summaries(frame: pd.DataFrame, place: str) -> None:
    """Raises an error at the first row that is probably a total, a mean or a note. The index is the line."""
    flat = [name for name in frame if _is_flat(frame[name])]
    frame = frame[[name for name in flat if frame[name].dtype.kind in "iuf" or cells.is_text(frame[name])]]
    if len(frame) < 3 or frame.empty:
        return
    summaries = _Summaries(frame)
    if (index := min(summaries.rows(), default=None)) is not None:
        text = " | ".join(filter(None, summaries.row(index)))
        raise InputError(
            f"{place} {frame.index[index]}: {text[:60]!r} looks like a total, a mean or a note, not a trial. "
            "Delete it, or say how many rows to drop from the end with footer=. footer=0 keeps every row."
        )


class _Summaries:
    """Finds summary rows by their shape and their numbers, so that a label's language does not matter."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.lines, self.last = frame.index.to_numpy(), len(frame) - 1
        self.columns = [cells.as_text(column).fill_null("") for _, column in frame.items()]
        self.filled = np.array([cells.is_filled(column) for column in self.columns])
        self.numbers = np.array([cells.as_floats(column) for column in self.columns])
        self.is_number = ~np.isnan(self.numbers)
        # Rows with a gap in a column that hardly ever has one.
        self.gappy = (~self.filled[(~self.filled).sum(axis=1) <= max(1, self.last // 5)]).any(axis=0)
        steps = np.diff(self.numbers, prepend=np.nan)
        counters = [
            *np.flatnonzero(2 * (steps == 1).sum(axis=1) >= self.last).tolist(),
            *(at for at, name in enumerate(frame) if _TRIAL.fullmatch(fold(name)) and (steps[at] == 1).any()),
        ]
        self.counter = counters[0] if counters else None
        # A row that carries the count of trials on is a trial.
        self.counted = steps[counters[0]] == 1 if counters else np.zeros(self.last + 1, bool)

    def row(self, index: int) -> list[str]:
        return [column[index].as_py() for column in self.columns]

    def rows(self) -> Iterator[int]:
        yield from self._named()
        for rows, chance in self._marked():
            # Each summarises the trials above it, back to the summaries before. A first row heads its trials.
            marked = np.isin(np.arange(self.last + 1), rows)
            section = np.cumsum(np.diff(marked, prepend=marked[0]) & ~marked)
            section[: marked.argmin()] = section[marked.argmin()]
            if all(
                self._summarises(row, np.flatnonzero(~marked & (section == section[row])), chance)
                for row in rows
            ):
                yield int(rows[0])
        chance = _CHANCE_IF_UNUSUAL if self.gappy[-1] else _CHANCE_IF_PLAIN
        if self._ends_oddly() or self._summarises(self.last, np.arange(self.last), chance):
            yield self.last

    def _rare_labels(self, at: int) -> pa.Array:
        counts = self.columns[at].filter(~self.is_number[at]).value_counts()
        times = counts.field("counts").to_numpy()
        return counts.field("values").filter((times <= max(1, (self.last + 1) // 3)) | (at == self.counter))

    def _named(self) -> Iterator[int]:
        """Rows that start with a rare word such as Total, and have a gap or text in place of a number."""
        for at, column in enumerate(self.columns):
            odd = self.gappy | (2 * self.is_number[at].sum() > self.last)
            leads = np.flatnonzero(odd & ~self.is_number[at] & ~self.filled[:at].any(axis=0))
            if (leads := leads[cells.matches(column.take(leads), _SUMMARY)]).size:
                yield from leads[pc.is_in(column.take(leads), self._rare_labels(at)).to_numpy(False)].tolist()

    def _marked(self) -> Iterator[tuple[np.ndarray, float]]:
        """Sets of rows that share a rare label, or a gap in the first column or in the count of trials."""
        for at, column in enumerate(self.columns):
            rare = self._rare_labels(at)
            lengths = pc.utf8_length(rare).to_numpy()
            for label in rare[-_MOST_RARE_LABELS:].to_pylist():
                # Where most trials have their own label, only one of another length stands out.
                if 2 * len(rare) > self.last + 1 and (lengths >= len(label)).sum() > 1:
                    continue
                if label not in cells.ABSENT or at in (0, self.counter):
                    rows = np.flatnonzero(pc.equal(column, label).to_numpy(False))
                    clear = (
                        len(rows) > 1 or rows[0] > max(self.last - 3, 0.6 * self.last) or at == self.counter
                    )
                    yield rows, _CHANCE_IF_MARKED if clear else _CHANCE_IF_UNUSUAL

    def _summarises(self, row: int, others: np.ndarray, chance: float) -> bool:
        """Whether each of the row's numbers is, to its last digit, a statistic of the other rows."""
        if self.counted[row]:
            return False
        by_chance = np.inf
        for at in np.flatnonzero(self.is_number[:, row]):
            value, values = self.numbers[at, row], self.numbers[at, others[self.is_number[at, others]]]
            if len(values) < 2 or not np.ptp(values):
                continue
            with np.errstate(over="ignore", invalid="ignore"):
                mean, sd = values.mean(), values.std(ddof=1)
                errors = np.abs(value - np.array([mean, values.sum() if len(values) > 2 else np.inf]))
                exact = errors.min() <= 1e-9 * abs(value)
                error = min(errors.min(), abs(value - np.median(values)), abs(value - sd))
            digit = 10.0 ** min(int(Decimal(self.columns[at][row].as_py()).as_tuple().exponent), 0)
            if not exact and not error <= digit / 2:
                return False
            if (values == value).sum() < 2:
                decisive = exact and chance == _CHANCE_IF_MARKED
                by_chance = min(by_chance, 1) * (0 if decisive else digit / max(sd, abs(value - mean)))
        return by_chance < chance

    def _ends_oddly(self) -> bool:
        """Whether the last row is a lone note, stands apart, or has no number in the count of trials."""
        if not self.filled[:, -1].any():
            return False
        at = int(self.filled[:, -1].argmax())
        label = self.row(self.last)[at]
        if cells.is_name(label) and self.columns[at].index(label).as_py() == self.last:
            alone = self.gappy[-1] and self.filled[:, -1].sum() == 1
            if alone or re.match(_SUMMARY, label) or self.is_number[at, :-1].all():
                return True
        if self.counter is not None and not (counted := self.is_number[self.counter])[-1]:
            # A log's closing row fills only constants and clocks. A summary fills what the trials measure.
            trials = len(counted) - counted[::-1].argmax()
            measured = self.numbers[self.is_number[:, -1] & self.is_number[:, trials - 1]]
            if counted[:trials].all() and (np.diff(measured) < 0).any():
                return True
        spans = np.diff(self.lines[-3:])
        breaks = sum(cell.count("\n") for cell in self.row(self.last - 1))
        return bool(self.gappy[-1] and not self.counted[-1] and spans[1] - breaks > spans[0])
