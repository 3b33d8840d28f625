"""Centre–surround contrasts of 12 features at 6 pairs of scales, on the grid of cells."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.vision.features.filters import compiled, reduced, reduction_matrix, separable
from surprise_ppl.vision.features.pictures import intensity, motion_energy, opponent_colours, oriented_energy

CHANNELS = {
    "intensity": slice(0, 1),
    "colour": slice(1, 3),
    "flicker": slice(3, 4),
    "motion": slice(4, 8),
    "orientation": slice(8, 12),
}
FEATURES = 12
PAIRS = ((2, 5), (2, 6), (3, 6), (3, 7), (4, 7), (4, 8))  # pyramid levels of the centre and the surround

_FINEST, _CELL_LEVEL, _COARSEST = 2, 4, 8
_BORDER_SHARE = 20


@compiled
def finest_level(frame: Array, earlier: Array) -> tuple[Array, ...]:
    """Intensity, two colours and flicker at the finest level used, then a softer intensity for edges."""
    grey = intensity(frame)
    planes = grey, *opponent_colours(frame), jnp.abs(grey - intensity(earlier))
    return *(reduced(plane, 5, _FINEST) for plane in planes), reduced(grey, 9, _FINEST)


@compiled
def contrasts(finest: tuple[Array, ...], earlier_grey: Array) -> list[Array]:
    """(feature, rows, columns) for each pair of scales."""
    plain, soft = jnp.stack([earlier_grey, *finest[:-1]]), finest[-1]
    levels = {}
    for level in range(_FINEST, _COARSEST + 1):
        if level > _FINEST:
            plain, soft = reduced(plain, 5), reduced(soft, 9)
        levels[level] = jnp.concatenate([plain[1:], motion_energy(plain[1], plain[0]), oriented_energy(soft)])
    return [_contrast(levels[centre], levels[surround], _CELL_LEVEL - centre) for centre, surround in PAIRS]


def _contrast(centre: Array, surround: Array, octaves: int) -> Array:
    (height, width), (rows, columns) = centre.shape[1:], surround.shape[1:]
    wide = jnp.matmul(
        surround, np.eye(columns, dtype=np.float32)[:, _repeats(width, columns)], precision="highest"
    )
    difference = centre - wide[:, _repeats(height, rows)]
    # An edge counts only where the centre has more of it. The other features count both ways.
    mirror = np.where(np.arange(FEATURES) < CHANNELS["orientation"].start, -1, 0).astype(np.float32)
    rectified = jnp.maximum(difference, mirror[:, None, None] * difference)
    border = max(height, width) // _BORDER_SHARE
    return separable(rectified, lambda size: reduction_matrix(size, 9, octaves) * _fading(size, border))


def _repeats(fine: int, coarse: int) -> np.ndarray:
    """For each fine sample, the coarse one that covers it."""
    return np.minimum(np.arange(fine) // (fine // coarse), coarse - 1)


def _fading(size: int, border: int) -> np.ndarray:
    ramp = np.minimum(np.arange(1, size + 1) / (border + 1), 1)
    return ramp * ramp[::-1]


def channel_means(maps: np.ndarray) -> np.ndarray:
    """(frame, feature, rows, columns) to (frame, channel, rows, columns)."""
    return np.stack([maps[:, features].mean(axis=1) for features in CHANNELS.values()], axis=1)
