"""Surprise maps of video, and their scores against gaze."""

import importlib
from typing import Any

# Each name is imported on first use, from its module under this package.
_HOMES = {
    "GazeWarning": "gaze.units",
    "IttiBaldi": "models.itti_baldi",
    "Layout": "models.base",
    "MODELS": "models.registry",
    "MapModel": "models.base",
    "OtherObservers": "gaze.ceiling",
    "Outlier": "models.itti_baldi",
    "Scene": "scene",
    "contact_sheet": "viewing",
    "demo_clip": "demo",
    "detect_saccades": "gaze.saccades",
    "load_maps": "storing",
    "score_gaze": "gaze.scoring",
    "surprise_maps": "maps",
    "time_course": "course",
    "write_overlay": "viewing",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
