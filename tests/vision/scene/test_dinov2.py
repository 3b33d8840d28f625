"""The network against a plain NumPy forward pass and its publisher's implementation, and its weights."""

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import XetDownloadError
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import softmax
from scipy.stats import norm

import surprise_ppl as sp
from surprise_ppl.errors import InputError
from surprise_ppl.vision.scene import Scene
from surprise_ppl.vision.scene.features import Transformer
from tests.vision.films import noise


def plain_forward(weights, picture):
    w = {name: value.astype(float) for name, value in weights.items()}
    rows, columns = len(picture) // 14, picture.shape[1] // 14
    pixels = (picture / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def layer_norm(name, x):
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return standard * w[f"{name}.weight"] + w[f"{name}.bias"]

    positions = weights["embeddings.position_embeddings"][0]
    planes = [Image.fromarray(plane.reshape(6, 6).copy()) for plane in positions[1:].T]
    stretched = np.stack([plane.resize((columns, rows), Image.BICUBIC) for plane in planes], axis=-1)
    tokens = [w["embeddings.cls_token"][0, 0] + positions[0], *w["embeddings.register_tokens"][0]]
    kernel, bias = (w[f"embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias"))
    for y, x in np.ndindex(rows, columns):
        patch = pixels[14 * y : 14 * y + 14, 14 * x : 14 * x + 14]
        tokens.append(np.einsum("ocyx,yxc->o", kernel, patch) + bias + stretched[y, x])
    x = np.array(tokens)
    for block in ("encoder.layer.0", "encoder.layer.1"):
        inputs = layer_norm(f"{block}.norm1", x)
        parts = [linear(f"{block}.attention.attention.{part}", inputs) for part in ("query", "key", "value")]
        heads = zip(*(np.hsplit(part, 2) for part in parts), strict=True)
        attended = np.hstack([softmax(q @ k.T / 8, axis=1) @ v for q, k, v in heads])
        x = x + w[f"{block}.layer_scale1.lambda1"] * linear(f"{block}.attention.output.dense", attended)
        hidden = linear(f"{block}.mlp.fc1", layer_norm(f"{block}.norm2", x))
        x = x + w[f"{block}.layer_scale2.lambda1"] * linear(f"{block}.mlp.fc2", hidden * norm.cdf(hidden))
    return layer_norm("layernorm", x)[3:].reshape(rows, columns, -1)


def test_the_network_matches_a_plain_forward_pass(tiny_weights):
    picture = noise(1, 4 * 14, 7 * 14)[0]
    ours = Transformer(tiny_weights, 7, 4)(picture)
    np.testing.assert_allclose(ours, plain_forward(tiny_weights, picture), atol=2e-4)


@pytest.mark.slow
def test_the_pretrained_network_matches_its_publishers(pretrained):
    y, x = np.mgrid[:84, :140]
    disc = (x - 60) ** 2 + (y - 40) ** 2 < 400
    picture = np.stack([(3 * x + y) % 256, (x * y // 7) % 256, 255 * disc], axis=-1).astype(np.uint8)
    # From Hugging Face Transformers 5.17.0 on PyTorch 2.13.0.
    theirs = [
        [-2.026, -2.2896, -0.3136, -1.1711],
        [-1, -0.696, -0.0004, 0.145],
        [-1.2583, 0.1712, -1.6106, 0.1184],
    ]
    ours = Transformer(pretrained, 10, 6)(picture)
    np.testing.assert_allclose(ours[[0, 2, 5], [0, 4, 9], :4], theirs, atol=2e-4)


def test_being_offline_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"not on this computer.*weights=FOLDER.*scene_filters"):
        sp.vision.surprise_maps(noise(1), "scene")


@pytest.mark.parametrize(
    "failure", [XetDownloadError("timed out"), RuntimeError("timed out"), OSError("timed out")]
)
def test_a_fixed_commit_is_fetched_and_any_failure_explained(monkeypatch, failure):
    def download(name, file, revision):
        assert revision == "0d9846e56b43a21fa46d7f3f5070f0506a5795a9"
        raise failure

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=r"did not supply them \(\w+: timed out\).*weights=FOLDER"):
        sp.vision.surprise_maps(noise(1), "scene")


def test_wrong_weights_are_explained(tiny_weights, tiny_folder, tmp_path):
    def refused(message):
        with pytest.raises(InputError, match=message):
            sp.vision.surprise_maps(noise(1), Scene(weights=tmp_path))

    file = tmp_path / "model.safetensors"
    refused("There are no weights at")
    file.write_bytes((tiny_folder / file.name).read_bytes()[:-100])
    refused("cannot be read as weights")
    save_file({"conv1.weight": np.zeros(3)}, file)
    refused("does not hold a small, base or large DINOv2")
