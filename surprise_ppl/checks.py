"""Refusing a setting by its name."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from surprise_ppl.errors import InputError, suggest


@dataclass(frozen=True)
class Checks:
    """Most methods take the settings to check as keywords."""

    naming: str = "{}"  # how a message spells a setting's name

    def require(self, holds: bool, name: str, value: Any, requirement: str) -> None:
        if not holds:
            raise InputError(f"{self.naming.format(name)} must be {requirement}, not {value!r}.")

    def whole(self, least: int, most: float = math.inf, **values: Any) -> None:
        extent = f", {least} or more" if most == math.inf else f" from {least} to {most:,}"
        for name, value in values.items():
            self.require(_is_whole(value) and least <= value <= most, name, value, f"a whole number{extent}")

    def within(self, low: float, high: float, **values: Any) -> None:
        """Both ends are allowed, even an infinite one."""
        for name, value in values.items():
            holds = _is_number(value) and low <= value <= high
            self.require(holds, name, value, f"a number from {low:g} to {high:g}")

    def probability(self, **values: Any) -> None:
        self.within(0, 1, **values)

    def positive(self, **values: Any) -> None:
        for name, value in values.items():
            self.require(is_finite(value) and value > 0, name, value, "a positive number")

    def nonnegative(self, **values: Any) -> None:
        for name, value in values.items():
            self.require(is_finite(value) and value >= 0, name, value, "a number, 0 or more")

    def one_of(self, choices: Collection[str], **values: Any) -> None:
        for name, value in values.items():
            if not (isinstance(value, str) and value in choices):
                raise InputError(f"{self.naming.format(name)} can't be {value!r}. {suggest(value, choices)}")

    def each(self, check: Callable[..., None], **lists: Any) -> None:
        for name, values in lists.items():
            self.require(isinstance(values, list) and len(values) > 0, name, values, "a list")
            for value in values:
                check(**{name: value})

    def seeds(self, seed: Any) -> list[int]:
        seeds = list(seed) if isinstance(seed, Iterable) else [seed]
        valid = all(_is_whole(one) and one >= 0 for one in seeds) and 0 < len(seeds) == len(set(seeds))
        self.require(valid, "seed", seed, "a whole number, 0 or more, or a list of distinct ones")
        return seeds


ARGUMENT, JOB = Checks("`{}`"), Checks("job.{}")


def is_finite(value: Any) -> bool:
    return _is_number(value) and math.isfinite(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
