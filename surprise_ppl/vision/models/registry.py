"""The models that `model=` can name."""

import importlib
from collections.abc import Mapping
from typing import Any

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.models.base import MapModel

# Where each class lives, under surprise_ppl.vision. A name stands for its class with default settings.
MODELS = {
    "itti_baldi": "models.itti_baldi:IttiBaldi",
    "variance": "models.patches:Variance",
    "orientation": "models.patches:Orientation",
    "entropy": "models.patches:Entropy",
    "dct": "models.patches:Dct",
    "colour": "models.channels:Colour",
    "intensity": "models.channels:Intensity",
    "flicker": "models.channels:Flicker",
    "motion": "models.channels:Motion",
    "saliency": "models.saliency:Saliency",
    "outlier": "models.itti_baldi:Outlier",
    "scene": "scene.model:Scene",
    "scene_filters": "scene.model:SceneFilters",
    "scene_shannon": "scene.model:SceneShannon",
    "scene_no_surprise": "scene.model:SceneNoSurprise",
    "frame_difference": "models.baselines:FrameDifference",
    "central_blob": "models.baselines:CentralBlob",
}


def model_class(name: str) -> type[MapModel]:
    if name not in MODELS:
        raise InputError(f"There is no map model {name!r}. {suggest(name, MODELS)}")
    module, attribute = MODELS[name].split(":")
    return getattr(importlib.import_module(f"surprise_ppl.vision.{module}"), attribute)


def resolve(model: str | MapModel) -> MapModel:
    if isinstance(model, MapModel):
        return model
    if not isinstance(model, str):
        raise InputError(f"A model is a name such as 'itti_baldi', or a MapModel object, not {model!r}.")
    return model_class(model)()


def by_label(given: Any) -> dict[str, Any]:
    """One model, a list or a dict of them, as a dict. Names are left as they are."""
    if isinstance(given, Mapping):
        models = {str(label): one for label, one in given.items()}
    else:
        several = given if isinstance(given, list | tuple) else [given]
        models = {getattr(one, "name", str(one)): one for one in several}
        if len(models) < len(several):
            raise InputError("Two of the models share a name. Give a dict, with a label for each.")
    if not models:
        raise InputError("No model was given.")
    return models
