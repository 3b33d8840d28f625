"""Tallies as labelled scores, with intervals from resampling the clips."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.vision.gaze.tallies import SCORES, Tally

STATISTICS = ("estimate", "low", "high")
_FEWEST_CLIPS = 3  # every resample of two that has a shuffled AUC has the same one
_TAILS = (0.025, 0.975)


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
