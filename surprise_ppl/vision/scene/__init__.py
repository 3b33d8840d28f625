"""Surprise under a belief about the whole scene. Its features and its observers can be replaced."""

from surprise_ppl.vision.scene.features import Dinov2, Features, Filters, Shared
from surprise_ppl.vision.scene.model import Scene, SceneFilters, SceneNoSurprise, SceneShannon
from surprise_ppl.vision.scene.observers import ChangeBelief, NoBelief, Observer, SceneBelief, SmileBelief

__all__ = [
    "ChangeBelief",
    "Dinov2",
    "Features",
    "Filters",
    "NoBelief",
    "Observer",
    "Scene",
    "SceneBelief",
    "SceneFilters",
    "SceneNoSurprise",
    "SceneShannon",
    "Shared",
    "SmileBelief",
]
