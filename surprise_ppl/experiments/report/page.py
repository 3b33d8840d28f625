"""The report as one HTML file, with no script and nothing to fetch. All text goes through `_tag`."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import groupby
from pathlib import Path

import pandas as pd

from surprise_ppl import __version__, plot
from surprise_ppl.experiments.report.boards import Board, best_settings
from surprise_ppl.experiments.report.estimates import margin_of
from surprise_ppl.plot.scores import Curve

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


def page(command: str, states: pd.DataFrame, boards: Sequence[Board], failures: Mapping[str, str]) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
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
