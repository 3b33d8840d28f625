"""A score pooled over sequences, with a 95% t interval over seeds or subjects."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from surprise_ppl.drivers.totals import COUNTED, MSE
from surprise_ppl.experiments.report.scores import Scored
from surprise_ppl.experiments.results.summaries import LOG_SCORE


class Metric(NamedTuple):
    variable: str
    title: str
    sign: int  # 1 if higher is better


RMSE, LOG = Metric(MSE, "RMSE", -1), Metric(LOG_SCORE, "log score", 1)


@dataclass(frozen=True)
class Estimate:
    job: Scored
    values: np.ndarray  # over the swept dimensions
    influences: np.ndarray  # the same, and then each unit's share of the error
    unit: str  # the outermost dimension with several sequences; those within a unit are not independent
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
            if metric is RMSE:  # by the delta method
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
        """The best one. A value at an end of those tried is marked, since a better may lie beyond."""
        parts = list(self.job.held)
        for dim, at in zip(self.job.swept, self.best, strict=True):
            tried = self.job.scores[dim].values
            edge = len(tried) > 1 and tried[at] in (tried.min(), tried.max())
            parts.append(f"{dim}={tried[at]:.12g}{'*' * edge}")
        return ", ".join(parts)


def margin_of(influences: np.ndarray) -> np.ndarray:
    """Half the interval's width, or NaN with a single unit."""
    if (units := influences.shape[-1]) < 2:
        return np.full(influences.shape[:-1], np.nan)
    return stdtrit(units - 1, 0.975) * np.sqrt(units / (units - 1) * np.square(influences).sum(axis=-1))
