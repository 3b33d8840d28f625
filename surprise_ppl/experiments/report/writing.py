"""A sweep's report and its table of all jobs, saved and printed."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from surprise_ppl.data import read_netcdf
from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.writing import guard_formulas
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.report.boards import boards_of
from surprise_ppl.experiments.report.page import page
from surprise_ppl.experiments.report.scores import Scored
from surprise_ppl.experiments.results.summaries import pooled
from surprise_ppl.experiments.saving import SCORES, SUMMARY
from surprise_ppl.experiments.sweeps.folder import Edition, SweepFolder
from surprise_ppl.experiments.sweeps.job import Failure

REPORT = "report.html"
_MOST_BOARDS_PRINTED = 4


def write_report(sweep: SweepFolder, edition: Edition, failures: Mapping[str, Failure]) -> None:
    """The edition keeps the files. The sweep's folder shows a copy of the latest."""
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
    """A row for each job and swept setting: first what was swept, and then the scores."""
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
