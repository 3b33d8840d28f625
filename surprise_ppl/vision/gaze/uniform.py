"""The scores that compare landings with uniformly random places: Itti and Baldi's three, and NSS."""

import numpy as np
from scipy import ndimage

_KL_BINS = 10
# Fine enough that the AUC of the histograms is that of the values, even for maps with a few tall peaks.
_EDGES = np.unique(np.r_[0, np.geomspace(1e-9, 0.9, 600), np.arange(1, 501) / 500])
_KL_STARTS = np.searchsorted(_EDGES, np.arange(_KL_BINS) / _KL_BINS)
BINS = len(_EDGES)


def at_landings(frames: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """(landing, 3): NSS; whether the map is above its average there; and the share of the map that is."""
    flat = frames.reshape(len(frames), -1)
    varies = np.ptp(flat, axis=1, keepdims=True) > 0
    centred = np.where(varies, flat - flat.mean(axis=1, keepdims=True), 0)
    own = centred[np.arange(len(flat)), cells]
    nss = own / np.where(varies[:, 0], centred.std(axis=1), 1)
    return np.stack([nss, own > 0, (centred > 0).mean(axis=1)], axis=1)


def disc_histograms(frames: np.ndarray, cells: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """(landing, 2, bin): the greatest value in a disc over the frame's greatest, at the landing and anywhere.

    Every cell is counted once, which is the limit of drawing random endpoints again and again.
    """
    count = len(frames)
    frames = frames - np.minimum(frames.min(axis=(1, 2), keepdims=True), 0)
    peaks = _disc_maxima(frames, radii).reshape(count, -1)
    top = peaks.max(axis=1, keepdims=True)
    bins = np.searchsorted(_EDGES, peaks / np.where(top > 0, top, 1), side="right") - 1
    bins += BINS * np.arange(count)[:, None]
    human = np.bincount(bins[np.arange(count), cells], minlength=count * BINS)
    random = np.bincount(bins.ravel(), minlength=count * BINS) / bins.shape[1]
    return np.stack([human.reshape(count, BINS), random.reshape(count, BINS)], axis=1)


def _disc_maxima(frames: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """A disc is a stack of rows, so the work grows with its radius and not its area."""
    peaks = frames.copy()
    height = frames.shape[1]
    for down in range(min(int(radii[0]) + 1, height)):
        half = int(radii[1] * np.sqrt(1 - (down / radii[0]) ** 2))
        rows = ndimage.maximum_filter1d(frames, 2 * half + 1, axis=2, mode="nearest")
        np.maximum(peaks[:, down:], rows[:, : height - down], out=peaks[:, down:])
        np.maximum(peaks[:, : height - down], rows[:, down:], out=peaks[:, : height - down])
    return peaks


def coarse(histograms: np.ndarray) -> np.ndarray:
    """The paper's ten bins."""
    return np.add.reduceat(histograms, _KL_STARTS, axis=-1)


def kl(histograms: np.ndarray) -> np.ndarray:
    """The mean of both directions, for (..., 2, bin). Half a landing in each bin keeps it finite."""
    counts = coarse(histograms) + 0.5
    human, random = np.moveaxis(counts / counts.sum(axis=-1, keepdims=True), -2, 0)
    divergence = 0.5 * ((human - random) * np.log(human / random)).sum(axis=-1)
    return np.where(histograms.any(axis=(-2, -1)), divergence, np.nan)


def auc(histograms: np.ndarray) -> np.ndarray:
    human, random = np.moveaxis(histograms, -2, 0)
    below = random.cumsum(axis=-1) - random / 2
    with np.errstate(invalid="ignore"):
        return (human * below).sum(axis=-1) / (human.sum(axis=-1) * random.sum(axis=-1))
