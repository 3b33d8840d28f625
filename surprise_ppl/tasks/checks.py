"""Refusing the parameters of a task, or of an experiment on it, by name."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from surprise_ppl.errors import InputError


@dataclass(frozen=True)
class Checks:
    """Each method takes the parameters to check as keywords."""

    prefix: str  # what comes before a parameter's name in a message

    def require(self, holds: bool, name: str, value: Any, requirement: str) -> None:
        if not holds:
            raise InputError(f"{self.prefix}{name} must be {requirement}, not {value!r}.")

    def whole(self, least: int, most: float = math.inf, **values: Any) -> None:
        extent = f", {least} or more" if most == math.inf else f" from {least} to {most:,}"
        for name, value in values.items():
            self.require(_is_whole(value) and least <= value <= most, name, value, f"a whole number{extent}")

    def probability(self, **values: Any) -> None:
        for name, value in values.items():
            self.require(is_finite(value) and 0 <= value <= 1, name, value, "a number from 0 to 1")

    def positive(self, **values: Any) -> None:
        for name, value in values.items():
            self.require(is_finite(value) and value > 0, name, value, "a positive number")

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


def is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
