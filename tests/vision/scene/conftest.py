import numpy as np
import pytest
from safetensors.numpy import save_file

from surprise_ppl.errors import InputError
from surprise_ppl.vision.scene import Dinov2
from surprise_ppl.vision.scene.features import load_weights


@pytest.fixture(scope="session")
def tiny_weights():
    """A DINOv2 of two blocks and two heads, with random weights."""
    width, hidden = 128, 32
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.register_tokens": (1, 2, width),
        "embeddings.position_embeddings": (1, 1 + 6 * 6, width),
    }
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14), "layernorm": (width,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        shapes |= {f"{block}.layer_scale{k}.lambda1": (width,) for k in (1, 2)}
        layers |= {f"{block}.norm{k}": (width,) for k in (1, 2)}
        layers |= {f"{block}.mlp.fc1": (hidden, width), f"{block}.mlp.fc2": (width, hidden)}
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{part}"] = (width, width)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, 1 if len(shape) in (1, 3) else np.prod(shape[1:]) ** -0.5, shape).astype(
            "float32"
        )
        for name, shape in shapes.items()
    }


@pytest.fixture(scope="session")
def tiny_folder(tiny_weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    save_file(tiny_weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def pretrained():
    try:
        return load_weights(Dinov2().weights)
    except InputError as error:
        pytest.skip(str(error))
