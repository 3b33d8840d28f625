"""Checking the numbers that configure the scene model."""

from surprise_ppl.checks import Checks


def check_ranges(owner: object, **ranges: tuple[float, float]) -> None:
    """Each named attribute must be a number in its closed range."""
    checks = Checks(f"{type(owner).__name__}'s {{}}")
    for name, (low, high) in ranges.items():
        checks.within(low, high, **{name: getattr(owner, name)})
