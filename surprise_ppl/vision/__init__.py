"""Surprise maps of video, and their scores against gaze."""

import importlib
from types import ModuleType
from typing import Any

from surprise_ppl.errors import InputError

# Each name is imported on first use, from its module under this package.
_HOMES = {
    "GazeWarning": "gaze.recordings",
    "IttiBaldi": "itti_baldi",
    "Layout": "models",
    "MODELS": "models",
    "MapModel": "models",
    "OtherObservers": "gaze.metrics",
    "Outlier": "itti_baldi",
    "Scene": "scene",
    "contact_sheet": "overlays",
    "demo_clip": "demo",
    "detect_saccades": "gaze.saccades",
    "load_maps": "maps",
    "score_gaze": "gaze.scoring",
    "surprise_maps": "maps",
    "time_course": "maps",
    "write_overlay": "overlays",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


class MissingExtraError(InputError, ModuleNotFoundError):
    """A library of the vision extra is not installed."""


def require(library: str) -> ModuleType:
    """Import the library, or raise an error that says how to install it."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {library.partition('.')[0]!r}, from the vision extra. Install it with "
            "`pip install 'surprise-ppl[vision]'`, or with `uv sync --extra vision` in a checkout."
        ) from error
