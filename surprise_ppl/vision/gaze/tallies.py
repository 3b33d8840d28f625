"""One model's maps reduced to sums for each clip, from which any sample of clips can be scored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from surprise_ppl.vision import grid
from surprise_ppl.vision.gaze import uniform
from surprise_ppl.vision.gaze.landings import Landings
from surprise_ppl.vision.gaze.screen import cells_at
from surprise_ppl.vision.gaze.shuffled import blurs_leaving_out, outranked, shuffled_auc

SCORES = {
    "shuffled_auc": "rank of the map at a landing among its values at other clips' landings",
    "nss": "the map at a landing, in standard deviations from its frame's mean",
    "kl": "symmetric KL, in nats, between histograms of disc maxima at landings and at random places",
    "auc": "area under the ROC curve of disc maxima at landings against those at random places",
    "above_average": "share of landings where the map is above its frame's mean",
    "above_average_by_chance": "share of random places where the map is above its frame's mean",
}
_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Showing:
    """A model's maps of one clip, at the moments when its saccades began."""

    landings: Landings
    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]

    def pieces(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some landings, their maps and their cells."""
        cells = cells_at(self.landings.relative, self.shape)
        step = max(1, _VALUES_AT_ONCE // max(int(np.prod(self.shape)), uniform.BINS))
        for start in range(0, len(cells), step):
            piece = slice(start, start + step)
            yield piece, self.read(piece).astype(float), cells[piece]

    def blurred(self, frames: np.ndarray, blur: float) -> np.ndarray:
        screen = self.landings.screen
        sigmas = blur * screen.cell / screen.spacing(self.shape)
        return grid.blurred(frames, sigmas.tolist())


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
        return np.stack([shuffled, nss, uniform.kl(histograms), uniform.auc(histograms), above, by_chance])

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
    sums, histograms = np.zeros((len(weights), 3)), np.zeros((len(weights), 2, uniform.BINS))
    for piece, frames, cells in showing.pieces():
        frames = showing.blurred(frames, blur)
        sums += weights[:, piece] @ uniform.at_landings(frames, cells)
        histograms += np.tensordot(weights[:, piece], uniform.disc_histograms(frames, cells, radii), 1)
    return sums, histograms
