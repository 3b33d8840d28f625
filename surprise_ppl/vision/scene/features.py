"""Features, which describe each patch of a picture by a vector: filters, or the DINOv2 transformer.

DINOv2 is by Oquab et al. (2023), with optional registers (Darcet et al. 2024). Its weights come from the
model hub or from a folder, and keep the names that they have in the publisher's files.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.errors import InputError
from surprise_ppl.vision import require
from surprise_ppl.vision.models import Layout, blurred
from surprise_ppl.vision.scene.observers import check_ranges
from surprise_ppl.vision.video import CHUNK_FRAMES, Size

# From a (height, width, 3) uint8 RGB picture to (rows, columns, dimensions) vectors that tile it.
type Describer = Callable[[np.ndarray], np.ndarray]

_PATCHES = (16, 4096)
_FAINT = 1.0  # grey levels of contrast at which a patch's vector is shrunk halfway to the average
_FILTER_GAIN = 15.0  # lifts the filters' weakest directions to the size of the observer's ridge
_OCTAVES = 3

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

type Weights = Mapping[str, Array]

PATCH = 14  # pixels on a side
_HEAD_WIDTH = 64
_PIXEL_MEAN, _PIXEL_SD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Features(ABC):
    """A way to describe patches, holding settings only. Each dimension should have an sd near 1."""

    margin = 0  # rings of patches that the picture's edge disturbs

    @abstractmethod
    def start(self, layout: Layout) -> Describer:
        """Return the function that describes this video's pictures."""


@dataclass(frozen=True)
class Dinov2(Features):
    """The patch tokens of a pretrained DINOv2.

    Args:
        weights: a name on the Hugging Face hub, or a folder that holds model.safetensors.
        patches: about how many cover the picture. Time grows a little faster than their number.
    """

    weights: str | PathLike[str] = "facebook/dinov2-with-registers-small"
    patches: int = 450
    margin = 1

    def __post_init__(self) -> None:
        check_ranges(self, patches=_PATCHES)
        if not isinstance(self.weights, str | PathLike):
            raise InputError(f"weights must be a name on the model hub or a folder, not {self.weights!r}.")

    def start(self, layout: Layout) -> Describer:
        columns, rows = grid = _patch_grid(layout, self.patches)
        weights = load_weights(self.weights)
        network = Transformer(weights, columns, rows)
        scale = np.sqrt(np.mean(np.square(weights["layernorm.weight"], dtype=np.float32)))

        def describe(picture: np.ndarray) -> np.ndarray:
            picture = shrunk(picture, (PATCH * columns, PATCH * rows))
            return _without_blanks(network(picture) / scale, _contrast(picture, grid))

        return describe


@dataclass(frozen=True)
class Filters(Features):
    """Each patch's mean colour, and its oriented and chromatic contrast at three scales. No weights."""

    patches: int = 450
    margin = 1

    def __post_init__(self) -> None:
        check_ranges(self, patches=_PATCHES)

    def start(self, layout: Layout) -> Describer:
        cv2 = require("cv2")
        columns, rows = grid = _patch_grid(layout, self.patches)

        def describe(picture: np.ndarray) -> np.ndarray:
            lab = cv2.cvtColor(shrunk(picture, (16 * columns, 16 * rows)), cv2.COLOR_RGB2Lab).astype(
                np.float32
            )
            parts = [shrunk(lab, grid) / 32]
            for _ in range(_OCTAVES):
                parts += [np.log1p(shrunk(energy, grid)) for energy in _edge_energies(lab)]
                lab = shrunk(lab, (lab.shape[1] // 2, lab.shape[0] // 2))
            return _FILTER_GAIN * np.concatenate(parts, axis=-1)

        return describe


class Shared(Features):
    """Features that several models use in one call of `surprise_maps`, computed once for them all."""

    def __init__(self, features: Features) -> None:
        self._features, self.margin = features, features.margin
        self._describer = lru_cache(1)(self._remembering)

    def __repr__(self) -> str:
        return f"Shared({self._features!r})"

    def start(self, layout: Layout) -> Describer:
        return self._describer(layout)

    def _remembering(self, layout: Layout) -> Describer:
        describe = self._features.start(layout)

        @lru_cache(CHUNK_FRAMES)
        def remembered(pixels: bytes, shape: tuple[int, ...]) -> np.ndarray:
            return describe(np.frombuffer(pixels, np.uint8).reshape(shape))

        return lambda picture: remembered(picture.tobytes(), picture.shape)


def _patch_grid(layout: Layout, patches: int) -> Size:
    """The (columns, rows) of a grid of nearly square patches, with at least three on a side."""
    short, long = sorted((layout.width, layout.height))
    across = max(round(math.sqrt(patches * short / long)), 3)
    along = min(round(across * long / short), math.ceil(1.25 * patches / across))
    return (along, across) if layout.width >= layout.height else (across, along)


def _contrast(picture: np.ndarray, grid: Size) -> np.ndarray:
    pixels = picture.astype(np.float32)
    detail = pixels - require("cv2").blur(pixels, (PATCH + 1, PATCH + 1))
    return np.sqrt(shrunk(detail**2, grid).mean(axis=-1, keepdims=True))


def _without_blanks(vectors: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Shrink the vectors of blank patches to the average, since they encode little but position."""
    trust = contrast / (contrast + _FAINT)
    average = np.average(vectors, axis=(0, 1), weights=trust[..., 0] + 1e-6)
    return average + trust * (vectors - average)


def _edge_energies(lab: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edge energy of lightness at four angles, and that of the two colour axes."""
    across, down = (require("cv2").Sobel(lab, -1, dx, 1 - dx, scale=1 / 8) for dx in (1, 0))
    x, y = across[..., 0], down[..., 0]
    oriented = np.stack([x, y, (x + y) / 2**0.5, (x - y) / 2**0.5], axis=-1)
    return np.abs(oriented), np.hypot(across[..., 1:], down[..., 1:])


def shrunk(picture: np.ndarray, size: Size) -> np.ndarray:
    """Resize a picture so that each new pixel is the mean of the area that it covers."""
    cv2 = require("cv2")
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def with_inner_edges(values: np.ndarray, margin: int) -> np.ndarray:
    """Replace the outer `margin` rings of values with the values just inside them."""
    inner = values[margin : values.shape[0] - margin, margin : values.shape[1] - margin]
    return np.pad(inner, margin, "edge")


def displaced(values: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Sample the values at each place plus its (x, y) shift, repeating the edge beyond the picture."""
    cv2 = require("cv2")
    mode = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(values, shift, None, mode, borderMode=cv2.BORDER_REPLICATE)


def pooled(maps: np.ndarray, field: float, aspect: float) -> np.ndarray:
    """Blur the last two axes by a round Gaussian whose σ is `field` times √(the picture's area)."""
    rows, columns = maps.shape[-2:]
    sigma = field * rows * aspect**0.5, field * columns / aspect**0.5
    return blurred(maps, sigma)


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


class Transformer:
    """The network, for pictures of a given number of patches."""

    def __init__(self, weights: Mapping[str, np.ndarray], columns: int, rows: int) -> None:
        depth = sum(name.endswith("norm1.weight") for name in weights)
        self._embedding = _embedding_for_grid(_with_prefix("embeddings.", weights), columns, rows)
        self._blocks = [_with_prefix(f"encoder.layer.{index}.", weights) for index in range(depth)]
        self._last = _with_prefix("layernorm.", weights)
        self._shape = rows, columns

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        """Turn a (14·rows, 14·columns, 3) picture with values to 255 into (rows, columns, width) vectors."""
        tokens = _embedded(self._embedding, picture)
        for block in self._blocks:  # a scan would copy each block's weights
            tokens = _block(block, tokens)
        patches = np.asarray(_output(self._last, tokens))[-self._shape[0] * self._shape[1] :]
        return patches.reshape(*self._shape, -1)


def _with_prefix(prefix: str, weights: Mapping[str, np.ndarray]) -> dict[str, Array]:
    """Select the weights under a prefix. Matrices become (inputs, outputs), and vectors become rows."""
    return {
        name.removeprefix(prefix): jax.device_put(
            np.atleast_2d(value.T if value.ndim == 2 else value).astype(np.float32, order="C")
        )
        for name, value in weights.items()
        if name.startswith(prefix)
    }


@jax.jit(static_argnums=(1, 2))
def _embedding_for_grid(weights: Weights, columns: int, rows: int) -> Weights:
    """The embedding's weights, with the learnt positions interpolated to this grid of patches."""
    positions = weights["position_embeddings"][0]
    side, width = round((len(positions) - 1) ** 0.5), positions.shape[1]
    registers = [weights["register_tokens"][0]] if "register_tokens" in weights else []
    square = positions[1:].reshape(side, side, width)
    # Only the models with registers were trained with antialiasing.
    stretched = jax.image.resize(square, (rows, columns, width), "cubic-pytorch", antialias=bool(registers))
    return {
        "leading": jnp.concatenate([weights["cls_token"][0] + positions[:1], *registers]),
        "patch.weight": weights["patch_embeddings.projection.weight"]
        .transpose(2, 3, 1, 0)
        .reshape(-1, width),
        "patch.bias": weights["patch_embeddings.projection.bias"] + stretched.reshape(-1, width),
    }


@jax.jit
def _embedded(weights: Weights, picture: Array) -> Array:
    mean, sd = (np.array([[values]], np.float32) for values in (_PIXEL_MEAN, _PIXEL_SD))
    pixels = (picture.astype(jnp.float32) / 255 - mean) / sd
    patches = pixels.reshape(len(picture) // PATCH, PATCH, -1, PATCH, 3).swapaxes(1, 2)
    tokens = _linear(weights, "patch", patches.reshape(-1, PATCH * PATCH * 3))
    return jnp.concatenate([weights["leading"], tokens])


def _linear(weights: Weights, name: str, tokens: Array) -> Array:
    return tokens @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _normalised(tokens: Array, gain: Array, bias: Array) -> Array:
    centred = tokens - tokens.mean(axis=1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(axis=1, keepdims=True) + 1e-6) * gain + bias


def _attended(weights: Weights, tokens: Array) -> Array:
    query, key, value = (
        _linear(weights, f"attention.attention.{part}", tokens).reshape(len(tokens), -1, _HEAD_WIDTH)
        for part in ("query", "key", "value")
    )
    attention = jax.nn.softmax((query * _HEAD_WIDTH**-0.5).swapaxes(0, 1) @ key.transpose(1, 2, 0))
    heads = (attention @ value.swapaxes(0, 1)).swapaxes(0, 1)
    return _linear(weights, "attention.output.dense", heads.reshape(tokens.shape))


@jax.jit
def _block(weights: Weights, tokens: Array) -> Array:
    attended = _attended(weights, _normalised(tokens, weights["norm1.weight"], weights["norm1.bias"]))
    tokens += weights["layer_scale1.lambda1"] * attended
    hidden = _linear(weights, "mlp.fc1", _normalised(tokens, weights["norm2.weight"], weights["norm2.bias"]))
    hidden *= 0.5 + 0.5 * jax.lax.erf(hidden * 0.5**0.5)  # GELU
    return tokens + weights["layer_scale2.lambda1"] * _linear(weights, "mlp.fc2", hidden)


@jax.jit
def _output(weights: Weights, tokens: Array) -> Array:
    return _normalised(tokens, weights["weight"], weights["bias"])
