"""Shuffled AUC: a landing's rank among the same map's values at the landings of the other clips."""

import numpy as np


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
