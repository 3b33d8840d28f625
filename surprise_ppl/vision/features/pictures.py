"""What is measured at each pixel: intensity, opponent colours, oriented energy and motion."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.vision.features.filters import blurred

_DARKEST_COLOUR = 76.5  # r + g + b; hue is noise below a tenth of full brightness
_CARRIER = 2.6  # radians a pixel
_ORIENTATION_GAIN = 20
_WEAKEST_MOTION = 3


def _planes(frame: Array) -> list[Array]:
    return [frame[..., plane].astype(jnp.float32) for plane in range(3)]


def intensity(frame: Array) -> Array:
    r, g, b = _planes(frame)
    return (r + g + b) / 3


def opponent_colours(frame: Array) -> tuple[Array, Array]:
    """Red less green and blue less yellow, whatever the brightness."""
    r, g, b = _planes(frame)
    total = r + g + b
    scale = jnp.where(total < _DARKEST_COLOUR, 0, 255 / total)
    blueness = b - (r + g) / 2
    tuned = r - (g + b) / 2, g - (r + b) / 2, blueness, -2 * (blueness + jnp.abs(r - g))
    red, green, blue, yellow = (jnp.clip(scale * colour, 0, 255) for colour in tuned)
    return red - green, blue - yellow


def oriented_energy(image: Array) -> Array:
    """(4 angles, height, width): the magnitude of the finest detail, demodulated along each angle."""
    angles = np.arange(4)[:, None, None] * np.pi / 4
    down = _CARRIER * np.sin(angles) * np.arange(image.shape[0])[:, None]
    across = _CARRIER * np.cos(angles) * np.arange(image.shape[1])
    down = np.array([down, down - np.pi / 2])  # the carrier's real and imaginary parts
    waves = [wave(phase).astype(np.float32) for wave in (np.cos, np.sin) for phase in (down, across)]
    cos_down, cos_across, sin_down, sin_across = waves
    detail = _ORIENTATION_GAIN * (image - blurred(image, 9))
    real, imaginary = blurred(detail * cos_down * cos_across - detail * sin_down * sin_across, 9)
    return jnp.sqrt(real * real + imaginary * imaginary)


def motion_energy(now: Array, before: Array) -> Array:
    """(4 directions, height, width): Reichardt detectors tuned to a step of one pixel."""
    height, width = now.shape
    now_around, before_around = jnp.pad(now, 1), jnp.pad(before, 1)
    shifts = [np.s_[y : y + height, x : x + width] for y, x in ((1, 0), (1, 2), (0, 1), (2, 1))]
    products = jnp.stack([now * before_around[shift] - before * now_around[shift] for shift in shifts])
    return jnp.sqrt(jnp.where(products < _WEAKEST_MOTION, 0, products))
