"""A network's weights, from the model hub or from the user's folder."""

from os import PathLike
from pathlib import Path

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.vision.extra import require

_FILE = "model.safetensors"
# A model's main branch can change, so these models are fetched at the commits that were tested.
_COMMITS = {
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}
_SIGNS_OF_DINOV2 = (
    "embeddings.patch_embeddings.projection.weight",
    "encoder.layer.0.layer_scale1.lambda1",
    "encoder.layer.0.mlp.fc1.weight",
    "layernorm.weight",
)


def load_weights(source: str | PathLike[str]) -> dict[str, np.ndarray]:
    """`source` is a folder that holds model.safetensors, that file itself, or a name on the hub."""
    file = _located(source)
    try:
        weights = require("safetensors.numpy").load_file(file)
    except (require("safetensors").SafetensorError, OSError) as error:
        raise InputError(f"{file} cannot be read as weights ({error}). Download it again.") from error
    if missing := [name for name in _SIGNS_OF_DINOV2 if name not in weights]:
        raise InputError(
            f"{source} does not hold a small, base or large DINOv2 in the layout of Hugging Face "
            f"Transformers: it has no {missing[0]!r}."
        )
    return weights


def _located(source: str | PathLike[str]) -> Path:
    path = Path(source).expanduser()
    is_name = isinstance(source, str) and source.count("/") == 1 and source[0].isalnum()
    if is_name and not path.exists():
        return _downloaded(str(source))
    file = path if path.is_file() else path / _FILE
    if not file.is_file():
        raise InputError(f"There are no weights at {file}. Name a folder that holds {_FILE}.")
    return file


def _downloaded(name: str) -> Path:
    hub = require("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, _FILE, revision=_COMMITS.get(name)))
    except Exception as error:  # The hub's client, its two transports and the disk share no base class.
        reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        raise InputError(
            f"The weights {name!r} are not on this computer, and the Hugging Face hub did not supply them "
            f"({reason}). Check the name, the connection and the space on disk. Offline, copy that model's "
            f"{_FILE} into a folder and use Scene(weights=FOLDER) or job.options.weights=FOLDER, or use "
            "the model 'scene_filters', which needs no weights."
        ) from error
