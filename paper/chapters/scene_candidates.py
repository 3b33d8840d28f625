"""The candidates for the scene model, and how each ranks the landings at every weight and field."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.vision import Layout, surprise_maps
from surprise_ppl.vision.gaze.metrics import outranked
from surprise_ppl.vision.gaze.recordings import GazeFormat, cells_at, read_gaze, rows_by_clip
from surprise_ppl.vision.gaze.saccades import Criteria, Landings, find_landings
from surprise_ppl.vision.gaze.scoring import Clip, find_clips, saccade_maps
from surprise_ppl.vision.models import MapModel, Mapper
from surprise_ppl.vision.scene import (
    Dinov2,
    Filters,
    Scene,
    SceneBelief,
    SceneFilters,
    SceneNoSurprise,
    SceneShannon,
    Shared,
    SmileBelief,
)
from surprise_ppl.vision.scene.features import pooled
from surprise_ppl.vision.scene.model import Appearance, Tracker, scored

# Of each candidate's own weight of change. The last leaves, in effect, change alone.
FACTORS = (0, 0.25, 0.5, 1, 2, 4, 1e4)
FIELDS = (0.02, 0.03, 0.04, 0.05, 0.06)

# Each candidate differs from the base in one way.
BASE = "the base"
_NETWORK, _BELIEF = Shared(Dinov2()), SceneBelief(memory=2)
COSTLY = {
    "620 patches": Scene(Dinov2(patches=620), _BELIEF),
    "10 looks a second": Scene(_NETWORK, _BELIEF, looks_per_second=10),
}
ABLATIONS = {
    "Shannon surprise": SceneShannon(_NETWORK, replace(_BELIEF, measure="shannon")),
    "no surprise stage": SceneNoSurprise(_NETWORK),
    "filters": SceneFilters(observer=_BELIEF),
    "filters, no surprise stage": SceneNoSurprise(Filters()),
}
CANDIDATES = {
    BASE: Scene(_NETWORK, _BELIEF),
    "no memory": Scene(_NETWORK, SceneBelief(memory=0.001)),
    "memory 0.5 s": Scene(_NETWORK, SceneBelief(memory=0.5)),
    "no forgetting": Scene(_NETWORK, SceneBelief(memory=np.inf)),
    "no glance": Scene(_NETWORK, replace(_BELIEF, glance=False)),
    "ridge 0.1": Scene(_NETWORK, replace(_BELIEF, ridge=0.1), change_weight=2),
    "ridge 1": Scene(_NETWORK, replace(_BELIEF, ridge=1), change_weight=0.125),
    **{f"SMiLe, m = {m}": Scene(_NETWORK, SmileBelief(m=float(m))) for m in ("1e-6", "1e-5", "1e-4")},
    "no registers": Scene(Dinov2("facebook/dinov2-small"), _BELIEF),
    "220 patches": Scene(Dinov2(patches=220), _BELIEF),
    "2.5 looks a second": Scene(_NETWORK, _BELIEF, looks_per_second=2.5),
    **COSTLY,
    **ABLATIONS,
}
_CHANGES = list(dict.fromkeys(model.change_observer for model in CANDIDATES.values()))


class _AllChannels(MapModel):
    """The candidates' channels before they are weighted and pooled, from one search for optical flow."""

    name = "candidates"
    channels = (*CANDIDATES, *map(repr, _CHANGES))

    def frame_size(self, layout: Layout) -> tuple[int, int]:
        return Scene().frame_size(layout)

    def start(self, layout: Layout) -> Mapper:
        track, changes = Tracker((layout.columns, layout.rows)), [one.start() for one in _CHANGES]
        appearances = [
            Appearance(m.features.start(layout), m.features.margin, m.observer.start(), m.looks_per_second)
            for m in CANDIDATES.values()
        ]

        def channels(picture: np.ndarray, time: float) -> list[np.ndarray]:
            flow, change = track(picture, time)
            changed = [scored(one, change[..., None], time) for one in changes]
            return [one(picture, time, flow) for one in appearances] + changed

        return lambda frames, times: [channels(*frame) for frame in zip(frames, times.tolist(), strict=True)]


def tried(data: Path, kept: Path) -> xr.Dataset:
    """`wins` sums, over a clip's landings, how many landings of each other clip they outrank."""
    clips, gaze_format = find_clips(data), GazeFormat.of({})
    rows = rows_by_clip(read_gaze(data / "*.csv", gaze_format), clips)
    criteria = Criteria(min_amplitude=60, start=0.3, lead=0.03)
    landings = {
        name: find_landings(rows[name], name, clips[name].screen, gaze_format, criteria) for name in clips
    }
    kept.mkdir(parents=True, exist_ok=True)
    for name, clip in clips.items():
        if not (file := kept / f"{name}.npy").exists():
            wins = _wins(name, clip, landings)
            with replacing(file) as unfinished, unfinished.open("wb") as stream:
                np.save(stream, wins)
    wins = np.stack([np.load(kept / f"{name}.npy") for name in clips], axis=-2)
    return xr.Dataset(
        {
            "wins": (("candidate", "factor", "field", "clip", "other"), wins),
            "landings": ("clip", [len(own) for own in landings.values()]),
        },
        {"candidate": list(CANDIDATES), "factor": list(FACTORS), "field": list(FIELDS), "clip": list(clips)},
    )


def _wins(name: str, clip: Clip, landings: dict[str, Landings]) -> np.ndarray:
    """(candidate, factor, field, other clip)"""
    maps = surprise_maps(clip.video, _AllChannels(), channels=True)
    clip.maps = {channel: maps.sel(channel=channel) for channel in _AllChannels.channels}
    cells = {other: cells_at(own.relative, maps.shape) for other, own in landings.items()}

    @cache
    def read(channel: str, field: float) -> np.ndarray:
        sharp = saccade_maps(channel, name, clip, landings[name]).read(slice(None))
        return pooled(sharp.astype(float), field, maps.width / maps.height)

    def wins(label: str, factor: float, field: float) -> list[float]:
        model = CANDIDATES[label]
        total = read(label, field) + factor * model.change_weight * read(repr(model.change_observer), field)
        beaten = outranked(total, cells[name]).sum(axis=0)
        return [beaten[theirs].sum() for theirs in cells.values()]

    return np.array([[[wins(one, k, field) for field in FIELDS] for k in FACTORS] for one in CANDIDATES])
