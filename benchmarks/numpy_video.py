"""Itti and Baldi's model in plain vectorised NumPy and SciPy, one frame at a time, at 30 frames a second.

It shares no code with the product, so it is also the tests' oracle. Features are float32, as in the
product, and every filter runs once for all the maps of a size.
"""

import numpy as np
from scipy.ndimage import correlate1d
from scipy.special import digamma, gammaln

FIVE = np.array([1, 4, 6, 4, 1], np.float32) / 16
NINE = np.convolve(FIVE, FIVE)
PAIRS = [(2, 5), (2, 6), (3, 6), (3, 7), (4, 7), (4, 8)]
CHANNELS = {"intensity": [0], "colour": [1, 2], "flicker": [3], "motion": [4, 5, 6, 7]}
CHANNELS["orientation"] = [8, 9, 10, 11]
FORGETTING, BACKGROUND = 0.7, 5.0


def smooth(images, taps, step=1):
    """Taps that fall outside the image are dropped, and the rest weighted up."""
    for axis in (-2, -1):
        size = images.shape[axis]
        kept = np.arange(0, size - size % step, step)
        weight = correlate1d(np.ones(size, np.float32), taps, mode="constant")[kept]
        images = correlate1d(images, taps, axis, mode="constant").take(kept, axis)
        images = images / (weight[:, None] if axis == -2 else weight)
    return images


def pyramid(images, taps):
    levels = [images]
    for _ in range(8):
        levels.append(smooth(levels[-1], taps, step=2))
    return levels


def fade(images, width):
    rows, columns = (
        np.minimum(np.arange(1, size + 1, dtype=np.float32) / (width + 1), 1) for size in images.shape[-2:]
    )
    return images * np.outer(rows * rows[::-1], columns * columns[::-1])


def opponents(rgb):
    total = rgb.sum(axis=0)
    r, g, b = rgb * np.where(total < 76.5, 0, 255 / np.maximum(total, 1))
    red, green, blue = r - (g + b) / 2, g - (r + b) / 2, b - (r + g) / 2
    red, green, blue, yellow = np.clip([red, green, blue, -2 * (blue + np.abs(r - g))], 0, 255)
    return red - green, blue - yellow


def orientations(image):
    y, x = np.indices(image.shape, np.float32)
    angles = np.arange(4, dtype=np.float32)[:, None, None] * np.float32(np.pi / 4)
    phase = 2.6 * (x * np.cos(angles) + y * np.sin(angles))
    detail = 20 * (image - smooth(image, NINE))
    return np.hypot(smooth(detail * np.cos(phase), NINE), smooth(detail * np.sin(phase), NINE))


def motions(now, before):
    def shifted(image):
        padded = np.pad(image, 1)
        return np.array([padded[1:-1, :-2], padded[1:-1, 2:], padded[:-2, 1:-1], padded[2:, 1:-1]])

    products = now * shifted(before) - before * shifted(now)
    return np.sqrt(np.where(products < 3, 0, products))


def contrast(centre, surround, level):
    for axis in (-2, -1):
        fine, coarse = centre.shape[axis], surround.shape[axis]
        surround = surround.take(np.minimum(np.arange(fine) // (fine // coarse), coarse - 1), axis)
    difference = centre - surround
    maps = np.concatenate([np.abs(difference[:8]), np.maximum(difference[8:], 0)])
    maps = fade(maps, max(maps.shape[1:]) // 20)
    for _ in range(level, 4):
        maps = smooth(maps, NINE, step=2)
    return maps


def feature_maps(frames):
    """For each frame, (12 features, 6 pairs of scales, rows, columns)."""
    before = None
    for frame in frames:
        rgb = np.ascontiguousarray(frame.transpose(2, 0, 1), np.float32)
        grey = rgb.mean(axis=0)
        flicker = np.abs(grey - (grey if before is None else before[0][0]))
        plain, soft = pyramid(np.array([grey, *opponents(rgb), flicker]), FIVE), pyramid(grey, NINE)
        levels = {
            k: np.concatenate(
                [plain[k], motions(plain[k][0], (before or plain)[k][0]), orientations(soft[k])]
            )
            for k in range(2, 9)
        }
        before = plain
        yield np.stack([contrast(levels[centre], levels[surround], centre) for centre, surround in PAIRS], 1)


def neighbourhood(rows, columns):
    y, x = np.ogrid[:rows, :columns]
    squared = x**2 + y**2
    weights = np.exp(-squared / (2 * 20**2)) - 1.5 * np.exp(-squared / (2 * 3**2))
    weights[weights <= 0.01 * weights.max()] = 0
    cells = np.indices((rows, columns)).reshape(2, -1)
    matrix = weights[*np.abs(cells[:, :, None] - cells[:, None])]
    matrix = (matrix / matrix.sum(axis=0)).astype(np.float32)
    return lambda maps: (maps.reshape(-1, rows * columns) @ matrix).reshape(maps.shape)


def wows(shape, rate, datum):
    """KL(Gamma(shape + datum, rate + 1) ‖ Gamma(shape, rate)), in bits."""
    after = shape + datum
    nats = datum * digamma(after) - gammaln(after) + gammaln(shape) + shape * np.log1p(1 / rate)
    return (nats - after / (rate + 1)) / np.log(2)


def channel_maps(frames, measure=wows):
    """For each frame, (5 channels, rows, columns)."""
    rate = 1 / (1 - FORGETTING)
    average = neighbourhood(frames.shape[1] // 16, frames.shape[2] // 16)
    means, around = [BACKGROUND] * 5, [BACKGROUND] * 5
    for index, features in enumerate(feature_maps(frames)):
        datum = features.astype(float) + BACKGROUND
        nearby, product = average(features).astype(float) + BACKGROUND, 1
        for level in range(5):
            temporal = measure(FORGETTING * rate * means[level], FORGETTING * rate, datum)
            spatial = measure(FORGETTING * rate * nearby, FORGETTING * rate, datum)
            product = product * (temporal + 0.1 * spatial)
            datum = means[level] = FORGETTING * means[level] + datum / rate
            nearby = around[level] = FORGETTING * around[level] + nearby / rate
        surprise = product ** (1 / 15)
        surprise[CHANNELS["flicker"]] *= index > 0
        yield np.array([surprise[members].mean(axis=(0, 1)) for members in CHANNELS.values()])


def itti_baldi(frames):
    return np.array([channels.mean(axis=0) for channels in channel_maps(frames)])
