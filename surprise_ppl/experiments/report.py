"""A sweep's report: leaderboards of its jobs, saved as one HTML page and a table, and printed.

Jobs share a leaderboard only if they score the same thing on the same trials. The page has no script and
nothing to fetch, and all of its text is escaped by `_tag`.
"""

import base64
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl import __version__, plot
from surprise_ppl.data import read_netcdf
from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.writing import guard_formulas
from surprise_ppl.drivers.scan import COUNTED, MSE
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.folders import SCORES, SUMMARY
from surprise_ppl.experiments.results import Edition, Failure, SweepFolder
from surprise_ppl.experiments.scores import LOG_SCORE, pooled
from surprise_ppl.plot.scores import Curve
from surprise_ppl.replications.claims import margin_of

REPORT = "report.html"
_MOST_BOARDS_PRINTED = 4
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Sweep report</title>"""
_KINDS = dict.fromkeys(["RMSE", "log score", "score", "behind by"], "number") | {"by": "short"}
_READING = (
    "A lower RMSE and a higher log score are better. Scores share a table only if they are of the same "
    "quantity on the same trials, so compare none between tables.",
    "± and the bands are 95% t intervals over seeds, or over a table's outermost groups, such as subjects. "
    "The gap to the leader is paired. One sequence gives no interval.",
    "Each best setting is chosen on the trials that score it, which flatters jobs that try many. "
    "* marks the lowest or highest value tried, beyond which a better one may lie.",
    "Where a job sweeps several parameters, each curve holds the others at their best.",
)


def write_report(sweep: SweepFolder, edition: Edition, failures: Mapping[str, Failure]) -> None:
    """Write the report into the edition's folder, with a copy at the top of the sweep's."""
    scored = [
        Scored(job.name, job.labels, read_netcdf(sweep.of(job) / SCORES))
        for job in edition.jobs
        if sweep.has(job) and (sweep.of(job) / SCORES).exists()
    ]
    boards = boards_of(scored)
    states = pd.DataFrame(
        {"job": job.name, "folder": f"jobs/{job.folder}" if sweep.has(job) else "not finished"}
        for job in edition.jobs
    )
    causes = {name: failure.message for name, failure in failures.items()}
    with terminal.working("Report"):
        texts = {REPORT: page(edition.command, states, boards, causes), SUMMARY: _summary(scored)}
    for name, text in texts.items():
        for folder in (edition.path, sweep.path):
            _write(folder / name, text)

    for board in boards[:_MOST_BOARDS_PRINTED]:
        terminal.say(f"\n{board.dataset}\n{board.title}")
        table = board.table()
        terminal.show_table(table.loc[:, (table != "").any()], REPORT)
    if any("*" in entry.setting for board in boards[:_MOST_BOARDS_PRINTED] for entry in board.entries):
        terminal.say("* the lowest or highest value tried")
    if (more := len(boards) - _MOST_BOARDS_PRINTED) > 0:
        terminal.say(f"{REPORT} has {more} more.")
    if tracebacks := [
        f"{name}\n{failure.traceback}" for name, failure in failures.items() if failure.traceback
    ]:
        _write(edition.path / "tracebacks.txt", "\n".join(tracebacks))
        terminal.say(f"Tracebacks are in {edition.path / 'tracebacks.txt'}")
    terminal.show_files(sweep.path, [*texts, "jobs/"])


def _summary(scored: list[Scored]) -> str:
    """Tabulate what was swept and then the scores, with a row for each job and swept setting."""
    tables = [pooled(job.scores, job.swept) for job in scored]
    settings = [
        table[job.swept].assign(**{**job.labels, "job": job.name})
        for job, table in zip(scored, tables, strict=True)
    ]
    if not scored:
        return "job\n"
    first = dict.fromkeys(["job", *(key for job in scored for key in job.labels)])
    swept = pd.concat(settings, ignore_index=True)
    scores = pd.concat(
        [t.drop(columns=job.swept) for job, t in zip(scored, tables, strict=True)], ignore_index=True
    )
    whole = pd.concat([swept[list(first | dict.fromkeys(swept))], scores], axis=1)
    return guard_formulas(whole).to_csv(sep="\t", index=False, na_rep="n/a", lineterminator="\n")


def _write(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class Scored:
    """A finished job, with the names that the report gives to its data, observer and rule."""

    name: str
    labels: Mapping[str, Any]
    scores: xr.Dataset

    @property
    def swept(self) -> list[str]:
        return self.scores.attrs["swept"]

    @property
    def dataset(self) -> str:
        name = self.scores.attrs["data_name"]
        return _qualified(name, [label for label in self._labels_of("dataset") if label not in name])

    @property
    def observer(self) -> str:
        return _qualified(self.scores.attrs["model"], self._labels_of("observer"))

    @property
    def rule(self) -> str:
        """The rule's name, with the swept settings that are neither the observer's nor the data's."""
        others = [
            f"{key}={value}"
            for key, value in self.labels.items()
            if key.partition(".")[0] not in ("observer", "dataset", "rule")
        ]
        name = self.scores.attrs["rule"].partition("(")[0]
        return _qualified(name, others)

    @property
    def held(self) -> list[str]:
        """The rule's parameters that have one value, such as "m=0.1"."""
        return re.findall(r"\w+=[-+.\w]+", self.scores.attrs["rule"])

    @property
    def legend(self) -> str:
        return ", ".join([self.observer, self.rule, *self.held])

    def _labels_of(self, group: str) -> list[str]:
        prefix = f"{group}."
        return [f"{key.removeprefix(prefix)}={v}" for key, v in self.labels.items() if key.startswith(prefix)]


def _qualified(name: str, details: list[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name


class Metric(NamedTuple):
    variable: str
    title: str
    sign: int  # It is 1 if higher is better, and otherwise -1.


RMSE, LOG = Metric(MSE, "RMSE", -1), Metric(LOG_SCORE, "log score", 1)


@dataclass(frozen=True)
class Estimate:
    """A job's score pooled over sequences, with a 95% t interval over units such as seeds or subjects."""

    job: Scored
    values: np.ndarray  # Its axes are the swept dimensions.
    influences: np.ndarray  # It has a further axis, with each unit's share of the error.
    unit: str  # This is the outermost dimension with several sequences. Only its units are independent.
    best: tuple[int, ...]

    @classmethod
    def of(cls, job: Scored, metric: Metric) -> Self | None:
        if metric.variable not in job.scores:
            return None
        scores = job.scores[metric.variable].transpose(*job.swept, ...)
        unit = next((str(dim) for dim in scores.dims if dim not in job.swept and scores.sizes[dim] > 1), "")
        shape = (*scores.shape[: len(job.swept)], scores.sizes.get(unit, 1), -1)
        weights = job.scores[COUNTED].transpose(*scores.dims).values.reshape(shape)
        counts = weights.sum(axis=-1)
        present = counts.reshape(-1, shape[-2]).any(axis=0)
        with np.errstate(all="ignore"):
            sums = (scores.values.reshape(shape) * weights).sum(axis=-1, where=weights > 0)[..., present]
            counts = counts[..., present]
            mean = sums.sum(axis=-1, keepdims=True) / counts.sum(axis=-1, keepdims=True)
            influences = (sums - counts * mean) / counts.sum(axis=-1, keepdims=True)
            if metric is RMSE:  # The delta method carries the error through the square root.
                mean = np.sqrt(mean)
                influences /= 2 * mean
        if np.isnan(values := mean[..., 0]).all():
            return None
        best = np.unravel_index(np.nanargmax(metric.sign * values), values.shape)
        return cls(job, values, influences, unit, tuple(map(int, best)))

    @property
    def units(self) -> int:
        return self.influences.shape[-1]

    @property
    def score(self) -> float:
        return float(self.values[self.best])

    @property
    def margin(self) -> float:
        return float(margin_of(self.influences[self.best]))

    @property
    def setting(self) -> str:
        """The best setting. A value at an end of those tried is marked, since a better may lie beyond."""
        parts = list(self.job.held)
        for dim, at in zip(self.job.swept, self.best, strict=True):
            tried = self.job.scores[dim].values
            edge = len(tried) > 1 and tried[at] in (tried.min(), tried.max())
            parts.append(f"{dim}={tried[at]:.12g}{'*' * edge}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Board:
    """A leaderboard of jobs whose scores can be compared."""

    metric: Metric
    subject: str  # It says what is scored.
    entries: list[Estimate]  # The best comes first.

    @property
    def dataset(self) -> str:
        return self.entries[0].job.dataset

    @property
    def title(self) -> str:
        leader = self.entries[0]
        over = f" in {leader.units:,} {leader.unit}s" if leader.units > 1 else ""
        return f"{self.subject}, over {int(_counts(leader.job).sum()):,} trials{over}"

    def table(self) -> pd.DataFrame:
        """Tabulate the entries. The gap to the leader is paired by unit, which narrows its interval."""
        leader = self.entries[0]
        rows = []
        for entry in self.entries:
            with np.errstate(invalid="ignore"):
                paired = margin_of(entry.influences[entry.best] - leader.influences[leader.best])
            gap = self.metric.sign * (leader.score - entry.score)
            rows.append(
                {
                    "observer": entry.job.observer,
                    "rule": entry.job.rule,
                    "best setting": entry.setting,
                    self.metric.title: with_margin(entry.score, entry.margin),
                    "behind by": "" if entry is leader else with_margin(abs(gap), float(paired)),
                }
            )
        return pd.DataFrame(rows)


def boards_of(jobs: Iterable[Scored]) -> list[Board]:
    by_data: dict[str, dict[tuple[Metric, str, str], list[Estimate]]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        attrs = job.scores.attrs
        subjects = {
            RMSE: "RMSE of the belief's mean",
            LOG: f"Mean log predictive {attrs['scored']} ({attrs['units']})",
        }
        for metric, subject in subjects.items():
            if estimate := Estimate.of(job, metric):
                by_data[attrs["data"]][metric, subject, str(_counts(job).astype(int).tolist())].append(
                    estimate
                )
    return [
        Board(metric, subject, sorted(entries, key=lambda entry: -metric.sign * entry.score))
        for groups in by_data.values()
        for (metric, subject, _), entries in groups.items()
    ]


def best_settings(boards: Iterable[Board]) -> pd.DataFrame:
    """Tabulate the rule and setting that do best by each score, for each data set and observer."""
    rows = []
    for board in boards:
        best: dict[str, Estimate] = {}
        for entry in board.entries:
            best.setdefault(entry.job.observer, entry)
        rows += [
            {
                "data": board.dataset,
                "observer": observer,
                "by": board.metric.title,
                "rule": entry.job.rule,
                "best setting": entry.setting,
                "score": with_margin(entry.score, entry.margin),
            }
            for observer, entry in best.items()
        ]
    return pd.DataFrame(rows).sort_values(["data", "observer"], kind="stable")


def with_margin(value: float, margin: float) -> str:
    """Format "value ± margin", rounded to the margin's second digit."""
    if not (np.isfinite(value) and 0 < margin < np.inf):
        return f"{value:.5g}"
    decimals = 1 - int(np.floor(np.log10(margin)))
    return (
        f"{value:.{decimals}f} ± {margin:.{decimals}f}"
        if 0 <= decimals < 8
        else f"{value:.5g} ± {margin:.2g}"
    )


def _counts(job: Scored) -> np.ndarray:
    """Return each sequence's number of observed trials, which no parameter changes."""
    return job.scores[COUNTED].isel(dict.fromkeys(job.swept, 0)).values


def page(command: str, states: pd.DataFrame, boards: Sequence[Board], failures: Mapping[str, str]) -> str:
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    body = "\n".join(_body(command, states, boards, failures))
    return f"{_HEAD}\n<style>\n{style}</style></head>\n<body>\n{body}\n</body></html>\n"


def _body(
    command: str, states: pd.DataFrame, boards: Sequence[Board], failures: Mapping[str, str]
) -> Iterator[str]:
    yield _tag("h1", "Sweep report")
    yield _tag("pre", command)
    if failures:
        yield _tag("h2", f"{len(failures)} of {len(states)} jobs failed", "failed")
        yield _table(pd.DataFrame({"job": list(failures), "cause": list(failures.values())}))
    if boards:
        yield _tag("h2", "Best setting for each data set and observer")
        yield _table(best_settings(boards))
    names = sorted({entry.job.legend for board in boards for entry in board.entries})
    for dataset, own in groupby(boards, lambda board: board.dataset):
        yield _tag("h2", dataset)
        for board in own:
            yield from (_tag("h3", board.title), _table(board.table()), _chart(board, names))
    if boards:
        yield _tag("h2", "Reading the scores")
        yield f"<ul>{''.join(_tag('li', line) for line in _READING)}</ul>"
    yield from (_tag("h2", "Jobs"), _table(states), _tag("footer", f"surprise-ppl {__version__}"))


def _tag(name: str, text: object, kind: str = "") -> str:
    return f"<{name}{f' class="{kind}"' * bool(kind)}>{escape(str(text))}</{name}>"


def _table(rows: pd.DataFrame) -> str:
    rows = rows.loc[:, (rows != "").any()]
    kinds = [_KINDS.get(str(name), "") for name in rows]

    def row(cell: str, values: Sequence[object]) -> str:
        return f"<tr>{''.join(_tag(cell, *pair) for pair in zip(values, kinds, strict=True))}</tr>"

    body = "\n".join(row("td", values) for values in rows.itertuples(index=False))
    head = row("th", list(rows))
    return f'<div class="wide"><table><thead>{head}</thead>\n<tbody>{body}</tbody></table></div>'


def _chart(board: Board, names: list[str]) -> str:
    if not any(entry.job.swept for entry in board.entries):
        return ""
    curves = [
        Curve(
            entry.job.legend,
            {dim: entry.job.scores[dim].values for dim in entry.job.swept},
            entry.values,
            margin_of(entry.influences),
            entry.best,
        )
        for entry in board.entries
    ]
    drawn = io.BytesIO()
    plot.plot_scores(curves, board.metric.title, names, path=drawn)
    source = base64.b64encode(drawn.getvalue()).decode()
    description = f"{board.metric.title} against each swept parameter"
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{source}">'
