"""The models that `model=` can name."""

import importlib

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
