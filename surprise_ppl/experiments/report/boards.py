"""Leaderboards. Jobs share one only if their scores are of the same thing, on the same trials."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from surprise_ppl.drivers.totals import COUNTED
from surprise_ppl.experiments.report.estimates import LOG, RMSE, Estimate, Metric, margin_of
from surprise_ppl.experiments.report.scores import Scored


@dataclass(frozen=True)
class Board:
    metric: Metric
    subject: str  # what is scored
    entries: list[Estimate]  # the best first

    @property
    def dataset(self) -> str:
        return self.entries[0].job.dataset

    @property
    def title(self) -> str:
        leader = self.entries[0]
        over = f" in {leader.units:,} {leader.unit}s" if leader.units > 1 else ""
        return f"{self.subject}, over {int(_counts(leader.job).sum()):,} trials{over}"

    def table(self) -> pd.DataFrame:
        """The gap to the leader is paired, unit by unit, and so is often far surer than the scores."""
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
    """For each data set and observer, the rule and the setting that do best by each score."""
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
    """To the margin's second digit."""
    if not (np.isfinite(value) and 0 < margin < np.inf):
        return f"{value:.5g}"
    decimals = 1 - int(np.floor(np.log10(margin)))
    return (
        f"{value:.{decimals}f} ± {margin:.{decimals}f}"
        if 0 <= decimals < 8
        else f"{value:.5g} ± {margin:.2g}"
    )


def _counts(job: Scored) -> np.ndarray:
    """Each sequence's observed trials, which no parameter changes."""
    return job.scores[COUNTED].isel(dict.fromkeys(job.swept, 0)).values
