"""The scores of maps against gaze, their bootstrap intervals, and the ceiling that other observers set.

Shuffled AUC compares a landing with the landings of other clips. NSS and Itti and Baldi's three scores
compare it with uniformly random places. A model's maps are first reduced to sums for each clip, from which
any resample of the clips is scored without reading the maps again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from scipy import ndimage
from scipy.stats import hypergeom

from surprise_ppl.data.cells import spell
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.gaze.recordings import (
    STANDARD_GRID,
    VALUES_AT_ONCE,
    GazeFormat,
    GazeTables,
    Screen,
    cells_at,
    read_gaze,
    recordings_of,
    rows_by_clip,
    standardised,
)
from surprise_ppl.vision.gaze.saccades import Landings, check_clock, gaze_at, uncertain_clock
from surprise_ppl.vision.models import Layout, MapModel, Mapper, blurred, cell_centres

SCORES = {
    "shuffled_auc": "rank of the map at a landing among its values at other clips' landings",
    "nss": "the map at a landing, in standard deviations from its frame's mean",
    "kl": "symmetric KL, in nats, between histograms of disc maxima at landings and at random places",
    "auc": "area under the ROC curve of disc maxima at landings against those at random places",
    "above_average": "share of landings where the map is above its frame's mean",
    "above_average_by_chance": "share of random places where the map is above its frame's mean",
}

_KL_BINS = 10
# Fine enough that the AUC of the histograms is that of the values, even for maps with a few tall peaks.
_EDGES = np.unique(np.r_[0, np.geomspace(1e-9, 0.9, 600), np.arange(1, 501) / 500])
_KL_STARTS = np.searchsorted(_EDGES, np.arange(_KL_BINS) / _KL_BINS)
BINS = len(_EDGES)

STATISTICS = ("estimate", "low", "high")
_FEWEST_CLIPS = 3  # With two, every resample that has a shuffled AUC has the same one.
_TAILS = (0.025, 0.975)

OTHER_OBSERVERS = "other_observers"


@dataclass(frozen=True)
class SaccadeMaps:
    """A model's maps of one clip, at the moments when its saccades began."""

    landings: Landings
    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]

    def chunks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield slices of the landings, each with their maps and the cells that they landed in."""
        cells = cells_at(self.landings.relative, self.shape)
        step = max(1, VALUES_AT_ONCE // max(int(np.prod(self.shape)), BINS))
        for start in range(0, len(cells), step):
            chunk = slice(start, start + step)
            yield chunk, self.read(chunk).astype(float), cells[chunk]

    def blurred(self, frames: np.ndarray, blur: float) -> np.ndarray:
        screen = self.landings.screen
        sigmas = blur * screen.cell / screen.spacing(self.shape)
        return blurred(frames, sigmas.tolist())


@dataclass(frozen=True)
class ClipSums:
    blur: np.ndarray  # (clip,): the σ that was chosen
    by_blur: np.ndarray  # (blur,): the shuffled AUC with that σ on every clip
    count: np.ndarray  # (clip,): the number of landings
    weight: np.ndarray  # (level, clip): their total weight at each level of agreement
    wins: np.ndarray  # (level, clip, clip): see `shuffled_auc`
    sums: np.ndarray  # (level, clip, 3): of the three values of `at_landings`
    histograms: np.ndarray  # (level, clip, 2, bin): see `disc_histograms`

    def scores(self, copies: np.ndarray, level: int) -> np.ndarray:
        """The scores (score, sample) of resamples that hold `copies` (sample, clip) of each clip."""
        histograms = np.tensordot(copies, self.histograms[level], 1)
        with np.errstate(invalid="ignore"):
            nss, above, by_chance = (copies @ self.sums[level]).T / (copies @ self.weight[level])
        shuffled = shuffled_auc(self.wins[level], self.weight[level], self.count, copies)
        return np.stack([shuffled, nss, kl(histograms), auc(histograms), above, by_chance])

    def by_clip(self) -> np.ndarray:
        """Each clip's own scores, with axes (score, clip)."""
        scores = self.scores(np.eye(len(self.count)), 0)
        with np.errstate(invalid="ignore"):
            pairs = self.count * (self.count.sum() - self.count)
            scores[0] = (self.wins[0].sum(axis=1) - self.wins[0].diagonal()) / pairs
        return scores


def sum_by_clip(
    clip_maps: Sequence[SaccadeMaps], weights: Sequence[np.ndarray], blurs: np.ndarray
) -> ClipSums:
    """Sum one model's scores by clip. Each clip has `weights` (level, landing), all 1 at the first level."""
    count = np.array([len(saccade_maps.landings) for saccade_maps in clip_maps])
    everywhere = np.concatenate([saccade_maps.landings.relative for saccade_maps in clip_maps])
    clips = list(zip(clip_maps, weights, strict=True))
    wins = np.stack(
        [_wins(saccade_maps, own, blurs, everywhere, count) for saccade_maps, own in clips], axis=2
    )
    chosen = blurs_leaving_out(wins[:, 0], count)
    sums, histograms = zip(
        *(_sums_against_uniform(*clip, blurs[at]) for clip, at in zip(clips, chosen, strict=True)),
        strict=True,
    )
    return ClipSums(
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
    saccade_maps: SaccadeMaps,
    weights: np.ndarray,
    blurs: np.ndarray,
    everywhere: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    """Count how many of each clip's landings these outrank, with axes (blur, level, other clip)."""
    beaten = np.zeros((len(blurs), len(weights), int(np.prod(saccade_maps.shape))))
    for chunk, frames, cells in saccade_maps.chunks():
        for at, blur in enumerate(blurs):
            beaten[at] += weights[:, chunk] @ outranked(saccade_maps.blurred(frames, blur), cells)
    by_clip = np.split(cells_at(everywhere, saccade_maps.shape), count.cumsum()[:-1])
    return np.stack([beaten[..., cells].sum(axis=-1) for cells in by_clip], axis=-1)


def _sums_against_uniform(
    saccade_maps: SaccadeMaps, weights: np.ndarray, blur: float
) -> tuple[np.ndarray, np.ndarray]:
    radii = saccade_maps.landings.radius / saccade_maps.landings.screen.spacing(saccade_maps.shape)
    sums, histograms = np.zeros((len(weights), 3)), np.zeros((len(weights), 2, BINS))
    for chunk, frames, cells in saccade_maps.chunks():
        frames = saccade_maps.blurred(frames, blur)
        sums += weights[:, chunk] @ at_landings(frames, cells)
        histograms += np.tensordot(weights[:, chunk], disc_histograms(frames, cells, radii), 1)
    return sums, histograms


def outranked(frames: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """An array (landing, cell) of 1 where the landing's own cell has the greater value, and ½ for a tie."""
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
    """For each landing: its NSS, whether the map is above its mean there, and the share of cells that are."""
    standard = standardised(frames)
    nss = standard[np.arange(len(frames)), cells]
    return np.stack([nss, nss > 0, (standard > 0).mean(axis=1)], axis=1)


def disc_histograms(frames: np.ndarray, cells: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Histograms (landing, 2, bin) of a disc's maximum over the frame's, at the landing and at every cell.

    Counting every cell once is the limit of the paper's repeated random endpoints.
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
    """The maximum in a disc around each cell. It is taken row by row, so the cost is linear in the radius."""
    peaks = frames.copy()
    height = frames.shape[1]
    for down in range(min(int(radii[0]) + 1, height)):
        half = int(radii[1] * np.sqrt(1 - (down / radii[0]) ** 2))
        rows = ndimage.maximum_filter1d(frames, 2 * half + 1, axis=2, mode="nearest")
        np.maximum(peaks[:, down:], rows[:, : height - down], out=peaks[:, down:])
        np.maximum(peaks[:, : height - down], rows[:, down:], out=peaks[:, : height - down])
    return peaks


def coarse(histograms: np.ndarray) -> np.ndarray:
    """Merge the fine bins into the paper's ten."""
    return np.add.reduceat(histograms, _KL_STARTS, axis=-1)


def kl(histograms: np.ndarray) -> np.ndarray:
    """The symmetric KL between histograms (..., 2, bin). Half a landing in each bin keeps it finite."""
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
    model_sums: Mapping[str, ClipSums], clips: list[str], blurs: np.ndarray, resamples: int, seed: int
) -> xr.Dataset:
    """Label the scores and their intervals. All models share the resamples, so differences are paired."""
    first = next(iter(model_sums.values()))
    levels, count = first.weight.shape
    copies = resampled_clips(count, resamples, seed)
    # (score, model, level, sample)
    samples = np.array(
        [[own.scores(copies, level) for level in range(levels)] for own in model_sums.values()]
    )
    samples = np.moveaxis(samples, 2, 0)
    scores = _summarised(samples)
    differences = np.stack([_summarised(samples[:, [at]] - samples) for at in range(len(model_sums))], axis=1)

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
            np.stack([own.by_clip() for own in model_sums.values()], axis=1),
        ),
        "by_blur": (("model", "sigma"), [own.by_blur for own in model_sums.values()]),
        "blur": (("model", "clip"), [own.blur for own in model_sums.values()], {"units": "cells"}),
        "landings": ("agreement", first.weight.sum(axis=1)),
    }
    coords = {
        "model": list(model_sums),
        "versus": list(model_sums),
        "score": list(SCORES),
        "statistic": list(STATISTICS),
        "agreement": np.arange(1, levels + 1),
        "clip": clips,
        "sigma": ("sigma", blurs, {"units": "cells"}),
    }
    return xr.Dataset(variables, coords)


def resampled_clips(count: int, resamples: int, seed: int) -> np.ndarray:
    """How often each resample holds each clip, as (sample, clip). The first row is the original sample."""
    resamples *= count >= _FEWEST_CLIPS
    drawn = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), resamples)
    return np.vstack([np.ones(count), drawn])


def _summarised(samples: np.ndarray) -> np.ndarray:
    """The estimate from the first sample, and the percentile interval of the rest.

    NaN is skipped, since a resample that holds only one clip has no shuffled AUC.
    """
    ordered = np.sort(samples[..., 1:], axis=-1)
    ordered = np.concatenate([ordered, np.full_like(samples[..., :1], np.nan)], axis=-1)
    last = np.isfinite(ordered).sum(axis=-1, keepdims=True) - 1
    ends = np.take_along_axis(ordered, np.round(np.maximum(last, 0) * _TAILS).astype(int), axis=-1)
    return np.concatenate([samples[..., :1], ends], axis=-1)


def agreement_weights(landings: Landings, panel: int) -> np.ndarray:
    """The probability (level, landing) that at least 1, 2, … of a panel look within the landing's disc.

    The panel is the saccade's own observer and others drawn at random, so a level means the same however
    many people watched. A panel that holds everybody gives weights of 0 and 1.
    """
    distance = np.linalg.norm(landings.others - landings.position[:, None], axis=-1)
    counts = np.stack([np.isfinite(distance).sum(axis=1), (distance <= landings.radius).sum(axis=1)])
    (watching, near), kind = np.unique(counts, axis=1, return_inverse=True)
    chance = hypergeom(np.maximum(watching, 1), near, np.minimum(panel - 1, watching))
    return chance.sf(np.arange(panel)[:, None] - 1)[:, kind]


def gaze_density(gaze: np.ndarray, screen: Screen, shape: tuple[int, int] = STANDARD_GRID) -> np.ndarray:
    """Maps (time, y, x) with a Gaussian one cell wide at each known position of gaze (time, recording, 2)."""

    def bumps(centres: np.ndarray, length: float, cells: int) -> np.ndarray:
        offsets = cell_centres(cells, length) - centres[..., None]
        return np.nan_to_num(np.exp(-0.5 * (offsets / screen.cell) ** 2))

    down, across = bumps(gaze[..., 1], screen.height, shape[0]), bumps(gaze[..., 0], screen.width, shape[1])
    return down.swapaxes(1, 2) @ across


class OtherObservers(MapModel):
    """Maps with a Gaussian wherever an observer is looking, except the one to `leave_out`.

    The video's file names its clip, unless `clip` does. `reading` is as in `score_gaze`.
    """

    name = OTHER_OBSERVERS
    units = "observers"

    def __init__(self, gaze: GazeTables, leave_out: Any = None, clip: Any = None, **reading: Any) -> None:
        self._gaze, self._leave_out, self._clip, self._format = gaze, leave_out, clip, GazeFormat.of(reading)

    def frame_size(self, layout: Layout) -> tuple[int, int]:
        return layout.columns, layout.rows  # the pictures are not used

    def start(self, layout: Layout) -> Mapper:
        screen, clip = Screen(layout.width, layout.height, np.inf), "clip"
        if Path(layout.name).is_file():
            screen, clip = Screen.of_video(layout.name), Path(layout.name).stem
        clip = clip if self._clip is None else spell(self._clip)
        rows = rows_by_clip(read_gaze(self._gaze, self._format, clip), [clip])[clip]
        recordings, _ = recordings_of(rows, clip, screen, self._format)
        if check_clock(recordings, clip, screen, self._format).suspected.any():
            raise uncertain_clock(clip, screen)
        observers = {recording.observer for recording in recordings}
        if self._leave_out is not None:
            if (left_out := spell(self._leave_out)) not in observers:
                raise InputError(
                    f"{clip!r} has no observer {left_out!r}. {suggest(left_out, sorted(observers))}"
                )
            recordings = [recording for recording in recordings if recording.observer != left_out]
        if not recordings:
            raise InputError(f"{clip!r} has no other observer.")
        return lambda frames, times: gaze_density(
            gaze_at(recordings, times), screen, (layout.rows, layout.columns)
        )
