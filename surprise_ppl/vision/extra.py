"""The libraries that come with the `vision` extra."""

import importlib
from types import ModuleType

from surprise_ppl.errors import InputError


class MissingExtraError(InputError, ModuleNotFoundError):
    """Something that the user can put right by installing the extra."""


def require(library: str) -> ModuleType:
    """The library, or else an error that says how to install it."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {library.partition('.')[0]!r}, from the vision extra. Install it with "
            "`pip install 'surprise-ppl[vision]'`, or with `uv sync --extra vision` in a checkout."
        ) from error
