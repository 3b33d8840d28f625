"""The scores of maps against gaze, and their bootstrap intervals over clips.

Shuffled AUC compares a landing with the landings of other clips. NSS and Itti and Baldi's three scores
compare it with uniformly random places. A model's maps are first reduced to sums for each clip, from which
any resample of the clips is scored without reading the maps again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import ndimage

from surprise_ppl.vision.gaze.recordings import cells_at
from surprise_ppl.vision.gaze.saccades import Landings
from surprise_ppl.vision.models import blurred

SCORES = {
    "shuffled_auc": "rank of the map at a landing among its values at other clips' landings",
    "nss": "the map at a landing, in standard deviations from its frame's mean",
    "kl": "symmetric KL, in nats, between histograms of disc maxima at landings and at random places",
    "auc": "area under the ROC curve of disc maxima at landings against those at random places",
    "above_average": "share of landings where the map is above its frame's mean",
    "above_average_by_chance": "share of random places where the map is above its frame's mean",
}
_VALUES_AT_ONCE = 2**21

_KL_BINS = 10
# Fine enough that the AUC of the histograms is that of the values, even for maps with a few tall peaks.
_EDGES = np.unique(np.r_[0, np.geomspace(1e-9, 0.9, 600), np.arange(1, 501) / 500])
_KL_STARTS = np.searchsorted(_EDGES, np.arange(_KL_BINS) / _KL_BINS)
BINS = len(_EDGES)

STATISTICS = ("estimate", "low", "high")
_FEWEST_CLIPS = 3  # every resample of two that has a shuffled AUC has the same one
_TAILS = (0.025, 0.975)


@dataclass(frozen=True)
class Showing:
    """A model's maps of one clip, at the moments when its saccades began."""

    landings: Landings
    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]

    def pieces(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some landings, their maps and their cells."""
        cells = cells_at(self.landings.relative, self.shape)
        step = max(1, _VALUES_AT_ONCE // max(int(np.prod(self.shape)), BINS))
        for start in range(0, len(cells), step):
            piece = slice(start, start + step)
            yield piece, self.read(piece).astype(float), cells[piece]

    def blurred(self, frames: np.ndarray, blur: float) -> np.ndarray:
        screen = self.landings.screen
        sigmas = blur * screen.cell / screen.spacing(self.shape)
        return blurred(frames, sigmas.tolist())


@dataclass(frozen=True)
class Tally:
    blur: np.ndarray  # (clip,): the one used
    by_blur: np.ndarray  # (blur,): shuffled AUC if all clips had it
    count: np.ndarray  # (clip,)
    weight: np.ndarray  # (level, clip)
    wins: np.ndarray  # (level, clip, clip)
    sums: np.ndarray  # (level, clip, 3)
    histograms: np.ndarray  # (level, clip, 2, bin)

    def scores(self, copies: np.ndarray, level: int) -> np.ndarray:
        """(score, sample), for samples that hold `copies` (sample, clip) of each clip."""
        histograms = np.tensordot(copies, self.histograms[level], 1)
        with np.errstate(invalid="ignore"):
            nss, above, by_chance = (copies @ self.sums[level]).T / (copies @ self.weight[level])
        shuffled = shuffled_auc(self.wins[level], self.weight[level], self.count, copies)
        return np.stack([shuffled, nss, kl(histograms), auc(histograms), above, by_chance])

    def by_clip(self) -> np.ndarray:
        """(score, clip)"""
        scores = self.scores(np.eye(len(self.count)), 0)
        with np.errstate(invalid="ignore"):
            pairs = self.count * (self.count.sum() - self.count)
            scores[0] = (self.wins[0].sum(axis=1) - self.wins[0].diagonal()) / pairs
        return scores


def tally(showings: Sequence[Showing], weights: Sequence[np.ndarray], blurs: np.ndarray) -> Tally:
    """`weights` has an array (level, landing) for each clip; the first level is all ones."""
    count = np.array([len(showing.landings) for showing in showings])
    everywhere = np.concatenate([showing.landings.relative for showing in showings])
    clips = list(zip(showings, weights, strict=True))
    wins = np.stack([_wins(showing, own, blurs, everywhere, count) for showing, own in clips], axis=2)
    chosen = blurs_leaving_out(wins[:, 0], count)
    sums, histograms = zip(
        *(_uniform(*clip, blurs[at]) for clip, at in zip(clips, chosen, strict=True)), strict=True
    )
    return Tally(
        blur=blurs[chosen],
        by_blur=np.concatenate(
            [shuffled_auc(own, count, count, np.ones((1, len(count)))) for own in wins[:, 0]]
        ),
        count=count,
        weight=np.stack([own.sum(axis=1) for own in weights], axis=1),
        wins=np.stack([wins[at, :, clip] for clip, at in enumerate(chosen)], axis=1),
        sums=np.stack(sums, axis=1),
        histograms=np.stack(histograms, axis=1),
    )


def _wins(
    showing: Showing, weights: np.ndarray, blurs: np.ndarray, everywhere: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """(blur, level, other clip)"""
    beaten = np.zeros((len(blurs), len(weights), int(np.prod(showing.shape))))
    for piece, frames, cells in showing.pieces():
        for at, blur in enumerate(blurs):
            beaten[at] += weights[:, piece] @ outranked(showing.blurred(frames, blur), cells)
    by_clip = np.split(cells_at(everywhere, showing.shape), count.cumsum()[:-1])
    return np.stack([beaten[..., cells].sum(axis=-1) for cells in by_clip], axis=-1)


def _uniform(showing: Showing, weights: np.ndarray, blur: float) -> tuple[np.ndarray, np.ndarray]:
    radii = showing.landings.radius / showing.landings.screen.spacing(showing.shape)
    sums, histograms = np.zeros((len(weights), 3)), np.zeros((len(weights), 2, BINS))
    for piece, frames, cells in showing.pieces():
        frames = showing.blurred(frames, blur)
        sums += weights[:, piece] @ at_landings(frames, cells)
        histograms += np.tensordot(weights[:, piece], disc_histograms(frames, cells, radii), 1)
    return sums, histograms


def outranked(frames: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """(landing, cell): 1 where the landing's own cell has the greater value, ½ where they tie."""
    flat = frames.reshape(len(frames), -1)
    own = flat[np.arange(len(flat)), cells, None]
    return 0.5 * (own > flat) + 0.5 * (own >= flat)


def shuffled_auc(wins: np.ndarray, weight: np.ndarray, count: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The score of each sample of clips. `copies` (sample, clip) says how often it holds each one.

    `wins[c, d]` sums, over the weighted landings of clip c, how many landings of clip d they outrank.
    `weight` is the total of those weights, and `count` the number of landings.
    """
    elsewhere = 1 - np.eye(len(count))
    with np.errstate(invalid="ignore"):
        ranks = (copies @ (wins * elsewhere).T) / ((copies * count) @ elsewhere)
        return (copies * ranks).sum(axis=1) / (copies @ weight)


def blurs_leaving_out(wins: np.ndarray, count: np.ndarray) -> np.ndarray:
    """For each clip, the blur that does best without it. `wins` is (blur, clip, clip)."""
    without = 1 - np.eye(len(count))
    return np.argmax([shuffled_auc(own, count, count, without) for own in wins], axis=0)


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


def label_scores(
    tallies: Mapping[str, Tally], clips: list[str], blurs: np.ndarray, resamples: int, seed: int
) -> xr.Dataset:
    """Every model meets the same samples of clips, so differences are paired."""
    first = next(iter(tallies.values()))
    levels, count = first.weight.shape
    copies = resampled_clips(count, resamples, seed)
    # (score, model, level, sample)
    samples = np.array([[own.scores(copies, level) for level in range(levels)] for own in tallies.values()])
    samples = np.moveaxis(samples, 2, 0)
    scores = _summarised(samples)
    differences = np.stack([_summarised(samples[:, [at]] - samples) for at in range(len(tallies))], axis=1)

    variables: dict[str, Any] = {}
    for (name, meaning), own in zip(SCORES.items(), scores[:, :, 0], strict=True):
        for suffix, values in zip(("", "_low", "_high"), own.T, strict=True):
            variables[name + suffix] = ("model", values, {} if suffix else {"description": meaning})
    variables |= {
        "by_agreement": (("score", "model", "agreement", "statistic"), scores),
        "difference": (("score", "model", "versus", "agreement", "statistic"), differences),
        "rise": (("score", "model", "agreement", "statistic"), _summarised(samples - samples[:, :, :1])),
        "by_clip": (
            ("score", "model", "clip"),
            np.stack([own.by_clip() for own in tallies.values()], axis=1),
        ),
        "by_blur": (("model", "sigma"), [own.by_blur for own in tallies.values()]),
        "blur": (("model", "clip"), [own.blur for own in tallies.values()], {"units": "cells"}),
        "landings": ("agreement", first.weight.sum(axis=1)),
    }
    coords = {
        "model": list(tallies),
        "versus": list(tallies),
        "score": list(SCORES),
        "statistic": list(STATISTICS),
        "agreement": np.arange(1, levels + 1),
        "clip": clips,
        "sigma": ("sigma", blurs, {"units": "cells"}),
    }
    return xr.Dataset(variables, coords)


def resampled_clips(count: int, resamples: int, seed: int) -> np.ndarray:
    """(sample, clip): how often each sample holds each clip. The first is the clips as they are."""
    resamples *= count >= _FEWEST_CLIPS
    drawn = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), resamples)
    return np.vstack([np.ones(count), drawn])


def _summarised(samples: np.ndarray) -> np.ndarray:
    """The first sample is the clips as they are. A resample of one clip alone has no shuffled AUC."""
    ordered = np.sort(samples[..., 1:], axis=-1)
    ordered = np.concatenate([ordered, np.full_like(samples[..., :1], np.nan)], axis=-1)
    last = np.isfinite(ordered).sum(axis=-1, keepdims=True) - 1
    ends = np.take_along_axis(ordered, np.round(np.maximum(last, 0) * _TAILS).astype(int), axis=-1)
    return np.concatenate([samples[..., :1], ends], axis=-1)
