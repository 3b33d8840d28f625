"""The long table behind `read_trials`, and the steps that make each of its rows a whole trial."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from surprise_ppl.data import cells
from surprise_ppl.data.cells import TEXT, Values, meaning, recoded, rows_where, spell
from surprise_ppl.data.files import MAIN_ENTITIES
from surprise_ppl.data.names import SOURCE_FILE, SOURCE_ROW, as_list, find_column, fold, free_name
from surprise_ppl.data.sequences import names_people
from surprise_ppl.data.sidecars import read_sidecars
from surprise_ppl.errors import InputError, listed, suggest

type Events = dict[str, dict[str, Any]]  # event -> column -> the pattern or patterns of its rows

FIELD = re.compile(r"\{([^{}]+)\}")
_CLOCKS = ("onset", "time")


@dataclass
class Table:
    """The rows of all the files, still as they were written, and where each cell came from."""

    source: str
    frame: pd.DataFrame
    # Each column's name in the files.
    original: dict[str, str]
    # For each file, why some columns cannot be used in it, by their names in `original`.
    faults: dict[str, dict[str, str]]
    paths: dict[str, Path]
    entities: list[str]
    # The attributes that sidecars give, by the names in `original`.
    described: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Where a column's cells are not from the line in SOURCE_ROW, their own file and lines.
    origins: dict[str, tuple[str | None, pd.Series]] = field(default_factory=dict)

    @classmethod
    def join(
        cls,
        source: str,
        tables: dict[str, tuple[pd.DataFrame, dict[str, str]]],
        paths: dict[str, Path],
        entities: pd.DataFrame,
    ) -> Self:
        """Stacks what `read_file` gave for each file, and adds what the file names say as columns."""
        frames = _spelt_alike({file: frame for file, (frame, _) in tables.items()})
        stacked = pd.concat([frame for frame in frames.values() if len(frame)] or frames.values())
        added = {
            name: column.array
            for name, column in entities.items()
            # A table's own `task` column says more than a task that every file name shares.
            if name in MAIN_ENTITIES or name not in stacked or column.nunique() > 1
        }
        used = list(added)
        if len(frames) > 1 or (paths and Path(source).expanduser().is_dir()):
            added[SOURCE_FILE] = entities.index.array
        file_of_row = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames.values()])
        added = {name: values.take(file_of_row) for name, values in added.items()}
        added[SOURCE_ROW] = stacked.index.to_numpy()

        taken = {*added, *stacked}
        reserved = {*added, SOURCE_FILE}
        original = {free_name(name, taken) if name in reserved else name: name for name in stacked}
        frame = stacked.set_axis(list(original), axis=1).reset_index(drop=True)
        frame = pd.concat([frame, pd.DataFrame(added)], axis=1)
        faults = {}
        for file, (read, doubts) in tables.items():
            own = dict(zip(read, frames[file], strict=True))
            faults[file] = {own[name]: doubt for name, doubt in doubts.items()} | {
                name: f"{paths[file]} has no column {name!r}, which other files have. Add or rename the "
                f"column, or leave the file out. It has {listed(own)}."
                for name in stacked
                if name not in {*own.values(), *added}
            }
        table = cls(source, frame, original | {name: name for name in added}, faults, paths, used)
        table._describe()
        return table

    def _describe(self) -> None:
        """Reads the files' sidecars. A column whose units differ from file to file cannot be used."""
        columns = {fold(name): name for name in self.original.values()}
        for file, path in self.paths.items():
            for key, attrs in read_sidecars(path).items():
                if (name := columns.get(fold(key))) is None:
                    continue
                known = self.described.setdefault(name, {})
                if "units" in attrs and _unit(attrs["units"]) != _unit(known.get("units", attrs["units"])):
                    self.faults[file][name] = (
                        f"The sidecar of {path} gives {name!r} in {attrs['units']!r}, and that of another "
                        f"file in {known['units']!r}. Convert the column, or correct the sidecar."
                    )
                levels = known.get("levels", {}) | attrs.get("levels", {})
                self.described[name] = attrs | known | ({"levels": levels} if levels else {})

    def add(self, name: str, values: Any, like: str | None = None) -> str:
        """Adds a column, with the faults and the description of the column `like`. Returns its name."""
        name = free_name(name, self.original) if name in self.original else name
        self.frame[name], self.original[name] = values, name
        if like is not None:
            records: list[dict[str, Any]] = [self.described, self.origins, *self.faults.values()]
            for known in records:
                known.update({name: known[key]} if (key := self.original[like]) in known else {})
        return name

    def named(self, names: Iterable[object]) -> list[str]:
        """The columns that go by any of these names."""
        wanted = set(map(fold, names))
        return [name for name, own in self.original.items() if {fold(name), fold(own)} & wanted]

    def find(self, name: object) -> str:
        """The column that a user's name means: its present name, or its name in the files."""
        return find_column(name, self.source, {column: column for column in self.original}, self.original)

    def rename(self, columns: dict[str, object]) -> None:
        """Gives columns their new names. Another column that would answer to one of them steps aside."""
        sources = {new: self.find(old) for new, old in columns.items()}
        for new, old in sources.items():
            if new in (*self.entities, SOURCE_ROW, SOURCE_FILE) and new != old:
                raise InputError(f"{self.source}: the name {new!r} is already in use. Choose another.")
        kept = {*self.entities, SOURCE_ROW, SOURCE_FILE}
        claimed = set(map(fold, sources))
        for name in self.original:
            if name in kept or name not in sources.values():
                clashes = fold(name) in claimed and name not in kept
                sources[free_name(name, {*self.original, *sources}) if clashes else name] = name
        self.frame = self.frame[list(sources.values())].set_axis(list(sources), axis=1)
        self.original = {new: self.original[old] for new, old in sources.items()}

    def fault(self, name: str, rows: np.ndarray) -> str | None:
        """Why the column cannot be used in some file that has one of these rows."""
        faults = {file: own[key] for file, own in self.faults.items() if (key := self.original[name]) in own}
        files = self.frame[SOURCE_FILE][rows].unique() if faults and SOURCE_FILE in self.frame else faults
        return next((faults[file] for file in files if file in faults), None)

    def values(self, name: str) -> Values:
        return Values(self.frame[name], f"{self.source}: column {self.original[name]!r}")

    def place(self, name: str, row: int) -> str:
        """Where the cell at this position of the frame came from."""
        file = self.frame[SOURCE_FILE].iloc[row] if SOURCE_FILE in self.frame else next(iter(self.faults))
        start = f"{self.paths[file]}, line" if self.paths else f"{self.source}, row"
        other, lines = self.origins.get(self.original[name], (None, self.frame[SOURCE_ROW]))
        line = lines.loc[self.frame.index[row]]
        line = self.frame[SOURCE_ROW].iloc[row] if pd.isna(line) else int(line)
        return f"{other or start} {line}, column {self.original[name]!r}"


def _unit(units: str) -> str:
    """Sidecars spell one unit in several ways."""
    return re.sub(r"^(m|milli)?s(ec(ond)?s?)?$", lambda unit: "ms" if unit[1] else "s", fold(units))


def _spelt_alike(frames: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """A column takes the spelling that it has in the first file that has it."""
    spellings: dict[str, str] = {}
    alike = {}
    for file, frame in frames.items():
        own = list(frame.columns)
        names = [spellings.setdefault(fold(name), name) for name in own]
        names = [name if names.count(name) == 1 else was for name, was in zip(names, own, strict=True)]
        alike[file] = frame if names == own else frame.set_axis(names, axis=1)
    return alike


def sort_events(table: Table, doubts: Mapping[str, str]) -> None:
    """Puts the rows of each BIDS events file in the order of their onsets, which BIDS does not require."""
    events = [file for file, path in table.paths.items() if path.name.endswith("events.tsv")]
    if not events or not (names := table.named(["onset"])):
        return
    name, frame = names[0], table.frame
    files = frame.get(SOURCE_FILE, pd.Series(events[0], frame.index))
    onsets = _times(table, name, files.isin(events), doubts.get(name))
    unsorted = onsets < onsets.groupby(files).cummax()
    if (unplaced := (onsets.isna() & unsorted.groupby(files).transform("any")).to_numpy()).any():
        raise InputError(
            f"{table.place(name, int(unplaced.argmax()))}: the file is not in the order of its onsets and "
            "this event has none, so its place is unknown. Give it an onset, or sort the file."
        )
    if unsorted.any():
        times = onsets.where(unsorted.groupby(files).transform("any"), 0)
        table.frame = frame.iloc[np.lexsort((times, pd.factorize(files)[0]))]


def _times(table: Table, name: str, rows: pd.Series, doubt: str | None = None) -> pd.Series:
    """A clock's column as numbers, in these rows."""
    column = table.frame[name]
    times = pd.to_numeric(column.astype(object), errors="coerce").where(rows)
    if (unread := (times.isna() & _filled(column) & rows).to_numpy()).any():
        place = table.place(name, int(unread.argmax()))
        raise InputError(doubt or f"{place}: onsets order the events, so they must be numbers.")
    return times


def _filled(column: pd.Series) -> pd.Series:
    return column.notna() & ~column.isin(cells.ABSENT) if cells.is_text(column) else column.notna()


def _sequences(table: Table, groups: Collection[str]) -> np.ndarray:
    """A number for each row's sequence. A row that leaves a group blank belongs with the row above."""
    keys = [table.frame[name].where(_filled(table.frame[name])).ffill() for name in groups]
    if not keys:
        return np.zeros(len(table.frame), int)
    return table.frame.groupby(keys, dropna=False, observed=True).ngroup().to_numpy()


def count_runs(table: Table, new_run: object, groups: Collection[str]) -> pd.Series:
    """For each row, how many rows up to it in its sequence start a run."""
    if isinstance(new_run, Mapping) and len(new_run) == 1:
        [(column, wanted)] = new_run.items()
        name = table.find(column)
        flags = rows_where(wanted, table.values(name), option="new_run")
    elif isinstance(new_run, str):
        values = table.values(name := table.find(new_run))
        flags = values.rows(values.find(True))
        unset = values.rows([at for off in (False, None, *cells.MAYBE_MISSING) for at in values.find(off)])
        if (other := ~flags & ~unset).any():
            value = spell(values.column.iloc[other.argmax()])
            raise InputError(
                f"{table.place(name, int(other.argmax()))}: a flag is 0, 1, true or false, not {value!r}. "
                f"Name the values that start a run, as in new_run={ {new_run: value}!r}, or if the column "
                "numbers the runs, add it to `groups`."
            )
    else:
        raise InputError(f"`new_run` must be a column, or one column and its values, not {new_run!r}.")
    if fault := table.fault(name, np.ones(len(flags), bool)):
        raise InputError(fault)
    return pd.Series(flags, table.frame.index).groupby(_sequences(table, groups)).cumsum()


def add_runs(table: Table, counts: pd.Series, groups: Collection[str]) -> str:
    """Numbers the runs from 1, in a new column whose name it returns."""
    taken = set(map(fold, (*table.entities, *groups)))
    name = next((name for name in ("run", "block") if name not in taken), "part")
    runs = counts.loc[table.frame.index].groupby(_sequences(table, groups)).rank(method="dense").astype(int)
    table.rename({free_name(own, table.original): own for own in table.original if fold(own) == name})
    return table.add(name, runs)


def events_of(option: object) -> Events:
    """The `events` option in full. A bare pattern is for `trial_type`, and a bare name is its own pattern."""
    named = option if isinstance(option, Mapping) else {name: name for name in as_list(option)}
    events = {
        str(name): own if isinstance(own, Mapping) else {"trial_type": own} for name, own in named.items()
    }
    if not events or not all(events.values()):
        raise InputError(
            f"`events` must give each event's rows, as in { {'cue': 'Cue *'}!r}, not {option!r}."
        )
    return {name: {str(column): patterns for column, patterns in own.items()} for name, own in events.items()}


def join_events(table: Table, events: Events, repeated: str | None, groups: Collection[str]) -> None:
    """Makes one row of each trial's events. The first event starts a trial, and other rows are dropped."""
    frame, (first, *later) = table.frame, events
    rows, captured = {}, {}
    for event, conditions in events.items():
        rows[event], captured[event] = _rows_of(table, event, conditions)
    column = table.find(next(iter(events[first])))
    if (twice := np.sum(list(rows.values()), axis=0) > 1).any():
        both = listed(event for event in events if rows[event][twice.argmax()])
        raise InputError(f"{table.place(column, int(twice.argmax()))} matches several `events`: {both}.")

    _refuse_near_misses(table, events, unmatched=~np.any(list(rows.values()), axis=0))

    part = _sequences(table, [*groups, *table.named([SOURCE_FILE])])
    if (bare := ~np.isin(part, part[rows[first]]) & np.any(list(rows.values()), axis=0)).any():
        raise InputError(
            f"{table.place(column, int(bare.argmax()))}: this file or sequence has no {first!r} to start a "
            "trial. Add its spelling to `events`, or leave the file out."
        )
    trial = pd.Series(frame.index, frame.index).where(rows[first]).groupby(part).ffill()
    starts = frame.index[rows[first]]
    sources = {
        event: _row_in_each_trial(table, event, events, rows, trial, part, repeated) for event in later
    }
    sources = {event: own.reindex(starts, fill_value=-1) for event, own in sources.items()}
    clock = next((name for clock in _CLOCKS for name in table.named([clock])), None)
    if clock and fold(table.original[clock]) == "onset":
        times = _times(table, clock, pd.Series(np.any(list(rows.values()), axis=0), frame.index))
    elif clock:
        times = pd.to_numeric(frame[clock].astype(object), errors="coerce")

    def at(event: str, values: pd.Series) -> pd.Series:
        return values.reindex(sources.get(event, starts)).set_axis(starts)

    own = [name for name in frame if name not in {*table.entities, *groups, SOURCE_FILE, SOURCE_ROW}]
    filled = {name: [e for e in events if _filled(frame[name][rows[e]]).any()] for name in own}
    table.frame = frame.loc[starts].copy()
    for event in events:
        lines = None, at(event, frame[SOURCE_ROW])
        for name, values in captured[event].items():
            if name in table.original:
                raise InputError(f"{table.source} already has a column {name!r}. Rename it in `events`.")
            table.origins[table.add(name, at(event, values))] = lines
        for name in (name for name in own if event in later and event in filled[name]):
            table.origins[table.add(f"{event}_{name}", at(event, frame[name]), like=name)] = lines
            if filled[name] == [event]:
                table.frame[name], table.origins[table.original[name]] = at(event, frame[name]), lines
        if clock and event in later:
            name = table.add(f"{event}_latency", at(event, times) - at(first, times), like=clock)
            table.described[name] = table.described.get(name, {}) | {"description": f"{event} less {first}"}


def _rows_of(table: Table, event: str, conditions: dict[str, Any]) -> tuple[np.ndarray, dict[str, pd.Series]]:
    """The rows that meet all of an event's conditions, and the text that each {field} stands for."""
    rows, captured = np.ones(len(table.frame), bool), {}
    for column, patterns in conditions.items():
        values, found = table.values(name := table.find(column)), dict[int, dict[str, str]]()
        if fault := table.fault(name, rows):
            raise InputError(fault)
        for pattern in as_list(patterns):
            exact = {at: dict[str, str]() for at in values.find(pattern)}
            if not (matched := exact or _matching(spell(pattern), values.spelt)):
                hint = suggest(pattern, filter(None, values.spelt))
                raise InputError(f"{values.place} has nothing like {pattern!r}, which `events` names. {hint}")
            found = matched | found
        rows &= values.rows(list(found))
        for key, text in pd.DataFrame(list(found.values()), list(found), dtype=TEXT).items():
            captured[str(key)] = text.reindex(values.positions).set_axis(table.frame.index)
    if not rows.any():
        raise InputError(f"{table.source}: no row meets all the conditions of the event {event!r}.")
    return rows, captured


def _matching(pattern: str, labels: list[str]) -> dict[int, dict[str, str]]:
    """The position and the fields of each label that fits a pattern, in which * and {field} are any text."""
    literals, fields = (parts := FIELD.split(pattern))[::2], parts[1::2]
    regex = re.compile(
        "(.*?)".join(".*?".join(map(re.escape, text.split("*"))) for text in literals), re.DOTALL
    )
    return {
        at: dict(zip(fields, map(str.strip, match.groups()), strict=True))
        for at, label in enumerate(labels)
        if meaning(label) is not None and (match := regex.fullmatch(label))
    }


def _refuse_near_misses(table: Table, events: Events, unmatched: np.ndarray) -> None:
    """A row that is an event but for its typing would be dropped unseen."""
    for event, conditions in events.items():
        near = unmatched.copy()
        for column, patterns in conditions.items():
            values = table.values(name := table.find(column))
            plain = list(map(cells.plainly, values.spelt))
            near &= values.rows(
                [at for own in as_list(patterns) for at in _matching(cells.plainly(spell(own)), plain)]
            )
        if near.any():
            raise InputError(
                f"{table.place(name, int(near.argmax()))}: the row differs from the event {event!r} only in "
                "case or typing. Correct it, or add its spelling to `events`."
            )


def _row_in_each_trial(
    table: Table,
    event: str,
    events: Events,
    rows: dict[str, np.ndarray],
    trial: pd.Series,
    part: np.ndarray,
    repeated: str | None,
) -> pd.Series:
    """The index of the event's row, by that of the row that starts its trial."""
    first, column = next(iter(events)), table.find(next(iter(events[event])))
    early = rows[event] & trial.isna().to_numpy()
    own = trial[rows[event] & ~early].astype(int)
    if not repeated and (again := own.duplicated()).any():
        raise InputError(
            f"{table.place(column, table.frame.index.get_loc(again.idxmax()))}: a second {event!r} with no "
            f"{first!r} since the last. Choose one with repeated='first' or repeated='last', or narrow the "
            "patterns in `events`."
        )
    lasts = pd.Series(trial.to_numpy()).groupby(part).last().dropna()
    if early.any() and np.isin(lasts.index, part[early]).all() and not lasts.isin(own).any():
        raise InputError(
            f"{table.place(column, int(early.argmax()))}: {event!r} comes before the first {first!r} and "
            "never after the last, so it seems to start each trial. Put it first in `events`."
        )
    own = own.drop_duplicates(keep="last" if repeated == "last" else "first")
    return pd.Series(own.index, own.to_numpy())


def add_lookup(table: Table, template: str, recode: Mapping[str, Any]) -> str:
    """For a template such as "{side}_image", adds each row's cell in the column that its `side` names."""
    frame, names = table.frame, pd.Series("", table.frame.index, TEXT)
    for position, part in enumerate(FIELD.split(template)):
        if position % 2:
            values = table.values(key := table.find(part))
            if fault := table.fault(key, np.ones(len(frame), bool)):
                raise InputError(fault)
            changes: object = next((own for name, own in recode.items() if key in table.named([name])), {})
            labels = recoded(values, changes)
            names += labels.where(_filled(labels))
        else:
            names += part
    picked = pd.Series(None, frame.index, object)
    for name in names.dropna().unique():
        rows = (names == name).fillna(False).to_numpy(bool)
        try:
            column = table.find(name)
        except InputError as error:
            raise InputError(
                f"{table.place(key, int(rows.argmax()))} makes {template!r} into {name!r}. {error} Map the "
                "value to a column's name, or to None, with `recode`."
            ) from None
        if fault := table.fault(column, rows):
            raise InputError(fault)
        picked[rows] = frame[column][rows].astype(object)
    return table.add(template, picked.map(spell).astype(TEXT))


def join_subjects(
    table: Table, subjects: Table, given: str | None, groups: list[str], where: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Adds each subject's columns to their rows. Returns the trials' column of ids, and the new columns."""
    people = [name for name in (*groups, *table.frame) if names_people(name)]
    theirs = [subjects.find(given)] if given else [name for name in subjects.frame if name != SOURCE_ROW]
    pairs = [(ours, name) for ours in (*people, *groups) for name in theirs if fold(name) == fold(ours)]
    pairs += [(ours, name) for ours in people or groups[:1] for name in theirs if given or names_people(name)]
    pairs.sort(key=lambda pair: not names_people(pair[0]))
    if not pairs:
        raise InputError(
            f"It is not clear which columns of {subjects.source} and {table.source} hold the subjects' ids. "
            "Put the trials' column first in `groups`, and give subjects={'path': ..., 'id': COLUMN}."
        )
    key, column = pairs[0]
    listing = subjects.frame[_filled(subjects.frame[column])].drop(columns=SOURCE_ROW).astype(object)
    listing = subjects.frame.loc[listing.map(spell).drop_duplicates().index]
    ids, values = Values(listing[column].map(_bare_id).astype(TEXT), subjects.source), table.values(key)
    wanted = [rows_where(own, values) for name, own in where.items() if key in table.named([name])]
    needed, sources = np.all([_filled(values.column), *wanted], axis=0), np.full(len(values.spelt), -1)
    for at in np.unique(values.positions[needed]):
        found = listing.index[ids.rows(ids.find(_bare_id(values.spelt[at])))]
        if len(found) != 1:
            cure = "Keep one" if len(found) else "Add one, or choose the other subjects with `where`"
            raise InputError(
                f"{subjects.source} has {len(found) or 'no'} rows for {key} {values.spelt[at]!r} in its "
                f"column {column!r}. {cure}."
            )
        sources[at] = found[0]
    joined = subjects.frame.reindex(sources[values.positions]).set_axis(table.frame.index)
    start = f"{subjects.source}, {'line' if subjects.paths else 'row'}"
    added = []
    for name in joined.columns.drop([column, SOURCE_ROW]):
        added.append(new := table.add(f"{key}_{name}" if table.named([name]) else name, joined[name]))
        table.origins[new], table.described[new] = (
            (start, joined[SOURCE_ROW]),
            subjects.described.get(name, {}),
        )
        if fault := subjects.fault(name, np.ones(len(subjects.frame), bool)):
            for faults in table.faults.values():
                faults[new] = fault
    return key, added


def _bare_id(label: object) -> str:
    return re.sub("^sub[-_]", "", spell(label))
