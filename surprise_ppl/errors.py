"""The errors that a user's input can cause, and help in wording them."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_CHOICES_SHOWN = 20


class InputError(ValueError):
    """A mistake in the data, the model or the settings. The message names its cause and place."""


def suggest(name: object, choices: Iterable[object]) -> str:
    """A sentence that offers the choice nearest to a misspelt `name`, or else lists the choices."""
    known = [str(choice) for choice in choices]
    by_folded = {choice.casefold(): choice for choice in known}
    if nearest := get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from {listed(known)}." if known else "There are none."


def listed(items: Iterable[object]) -> str:
    """The items, quoted and separated by commas. A long list is cut short."""
    quoted = [repr(item) for item in items]
    hidden = len(quoted) - _MOST_CHOICES_SHOWN
    return ", ".join(quoted[:_MOST_CHOICES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
