"""The libraries that come with the `vision` extra."""

import importlib
from types import ModuleType


def require(library: str) -> ModuleType:
    """The library, or else an error that says how to install it."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs the package {library!r}, which comes with the vision extra. Install it with "
            "`pip install 'surprise-ppl[vision]'`, or with `uv sync --extra vision` in a checkout.",
            name=library,
        ) from error
