"""Which seeds are scored, and which others choose the settings."""

from typing import NamedTuple, Self

from surprise_ppl.checks import JOB, Checks
from surprise_ppl.experiments.jobs import Workplace

_MOST_SEEDS = 1000


class Seeds(NamedTuple):
    scored: range
    tuning: range

    @classmethod
    def of(cls, workplace: Workplace, seeds: int, tuning_seeds: int, fewest: int = 2) -> Self:
        """An interval needs two scored seeds."""
        first = workplace.settings["seed"]
        holds = type(first) is int and first >= 0
        Checks().require(holds, "seed", first, "one number here, 0 or more: the first of job.seeds")
        JOB.whole(fewest, _MOST_SEEDS, seeds=seeds)
        JOB.whole(1, _MOST_SEEDS, tuning_seeds=tuning_seeds)
        return cls(range(first, first + seeds), range(first + seeds, first + seeds + tuning_seeds))

    def __str__(self) -> str:
        scored, tuning = (f"{seeds[0]} to {seeds[-1]}" for seeds in self)
        return f"Intervals are 95%, over seeds {scored}. Settings were tuned on seeds {tuning}."


def in_groups(seeds: range, trials: int, most_trials: int) -> list[range]:
    """Groups that are small enough to hold in memory."""
    size = max(most_trials // trials, 1)
    return [seeds[start : start + size] for start in range(0, len(seeds), size)]
