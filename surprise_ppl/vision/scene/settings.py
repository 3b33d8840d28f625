"""Checking the numbers that configure the scene model."""

from numbers import Real

from surprise_ppl.errors import InputError


def check_ranges(owner: object, **ranges: tuple[float, float]) -> None:
    """Each named attribute must be a number in its closed range."""
    for name, (low, high) in ranges.items():
        value = getattr(owner, name)
        if not (isinstance(value, Real) and low <= float(value) <= high):
            raise InputError(
                f"{type(owner).__name__}'s {name} must be a number from {low:g} to {high:g}, not {value!r}."
            )
