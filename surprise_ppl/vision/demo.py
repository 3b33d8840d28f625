"""A generated clip, in which each thing that the theory speaks of happens once."""

import numpy as np
from scipy.ndimage import gaussian_filter

_WIDTH, _HEIGHT, _RATE, _SECONDS = 320, 240, 30, 8
_Y, _X = np.mgrid[:_HEIGHT, :_WIDTH]


def demo_clip() -> np.ndarray:
    """Eight seconds at 30 frames a second, as a (240, 240, 320, 3) array.

    A ball rolls in at 1 s and a lamp starts to blink at 2.5 s. After a cut at 4 s, one of many discs turns
    red at 5 s, and television snow fills the picture from 6 s.
    """
    rng = np.random.default_rng(0)
    grain = 40 * gaussian_filter(rng.normal(size=(_HEIGHT, _WIDTH)), 2)[..., None]
    meadow, room = _meadow() + grain, _room() + grain / 2
    frames = np.empty((_SECONDS * _RATE, _HEIGHT, _WIDTH, 3), np.uint8)
    for index, frame in enumerate(frames):
        time = index / _RATE
        frame[:] = (meadow if time < 4 else room).clip(0, 255)
        if 1 <= time < 4:
            frame[_disc(110 * (time - 1) - 10, 190 - 30 * abs(np.sin(4 * time)), 11)] = 230, 120, 30
        if 2.5 <= time < 4 and index % 2:
            frame[_disc(255, 70, 8)] = 255, 240, 120
        if time >= 5:
            frame[_disc(186, 145, 10)] = 220, 50, 40
        if time >= 6:
            frame[:] = rng.integers(256, size=(_HEIGHT, _WIDTH, 1))
    return frames


def _disc(x: float, y: float, radius: float) -> np.ndarray:
    return np.hypot(_X - x, _Y - y) < radius


def _meadow() -> np.ndarray:
    ground = 135 + 12 * np.sin(_X / 45) < _Y
    picture = np.where(ground[..., None], [80, 135, 75], [135, 175, 220])
    picture[70:165, 253:258] = picture[_disc(255, 70, 8)] = 85, 90, 100
    return picture


def _room() -> np.ndarray:
    picture = np.full((_HEIGHT, _WIDTH, 3), [175, 165, 150])
    for x in range(30, 310, 52):
        for y in range(45, 220, 50):
            picture[_disc(x, y, 10)] = 60, 130, 80
    return picture
