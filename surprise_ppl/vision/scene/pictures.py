"""Small operations on pictures and maps."""

import numpy as np

from surprise_ppl.vision.extra import require
from surprise_ppl.vision.grid import blurred
from surprise_ppl.vision.video.base import Size


def shrunk(picture: np.ndarray, size: Size) -> np.ndarray:
    """Each new pixel is the mean of the area that it covers."""
    cv2 = require("cv2")
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def with_inner_edges(values: np.ndarray, margin: int) -> np.ndarray:
    """The outer rings take the values just inside them."""
    inner = values[margin : values.shape[0] - margin, margin : values.shape[1] - margin]
    return np.pad(inner, margin, "edge")


def displaced(values: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """What lies at each place plus its (x, y) shift. Past the edge, that is the edge's value."""
    cv2 = require("cv2")
    mode = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(values, shift, None, mode, borderMode=cv2.BORDER_REPLICATE)


def pooled(maps: np.ndarray, field: float, aspect: float) -> np.ndarray:
    """A round Gaussian mean over the last two axes, whose σ is `field` times √(the picture's area)."""
    rows, columns = maps.shape[-2:]
    sigma = field * rows * aspect**0.5, field * columns / aspect**0.5
    return blurred(maps, sigma)
