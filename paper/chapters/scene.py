"""The scene model: its score, its ablations, and the choice among candidates with clips left out."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import surprise_ppl as sp
from paper.chapters.maps import cached_maps
from paper.chapters.scene_candidates import ABLATIONS, BASE, COSTLY, tried
from paper.desk import Desk
from surprise_ppl.experiments.jobs.vision import USUAL_BLURS
from surprise_ppl.plot.style import COLOURS, GREY, new_figure
from surprise_ppl.replications.claims import Interval
from surprise_ppl.vision.gaze.metrics import blurs_leaving_out, resampled_clips, shuffled_auc

_MODELS = ["scene", "scene_shannon", "scene_no_surprise", "scene_filters", "frame_difference"]
_RESAMPLES = 2000


class Choice(NamedTuple):
    samples: np.ndarray  # shuffled AUC on the clips as they are, and then on each resample of them
    settings: list[tuple[str, float, float]]  # for each clip: the candidate, factor and field


def build(desk: Desk) -> None:
    data = desk.public("data/hevc_gaze")
    desk.fill("scores", _scores(data, desk.runs / "gaze_maps"))
    trials = tried(data, desk.runs / "scene" / "candidates")
    names = list(trials["candidate"].values)
    each = {name: _left_out(trials.sel(candidate=[name])) for name in names}
    desk.fill("candidates", _candidates(trials, each))
    pools = {
        "those that cost no more than the base": [n for n in names if n not in (*ABLATIONS, *COSTLY)],
        "those and the costlier ones": [name for name in names if name not in ABLATIONS],
    }
    desk.fill("choice", pd.DataFrame([_chosen(label, trials.sel(candidate=n)) for label, n in pools.items()]))
    _draw(each, desk.figure("scene_candidates.png"))


def _scores(data: Path, folder: Path) -> pd.DataFrame:
    scores = sp.vision.score_gaze(cached_maps(data, folder, _MODELS), data / "*.csv", blur=USUAL_BLURS)
    scores = scores.sel(score="shuffled_auc", agreement=1)
    rows = []
    for model in scores["model"].values:
        own = scores.sel(model=model)
        ahead = (scores["by_clip"].sel(model="scene") > own["by_clip"]).sum().item()
        lead = Interval(*scores["difference"].sel(model="scene", versus=model).values)
        rows.append(
            {
                "model": f"`{model}`",
                "as it is": f"{own['by_blur'].sel(sigma=0):.3f}",
                "with blur chosen": f"{Interval(*own['by_agreement'].values):.3f}",
                "`scene`'s lead": "" if model == "scene" else f"{lead:+.4f}",
                "clips where `scene` leads": "" if model == "scene" else f"{ahead} of {scores.sizes['clip']}",
            }
        )
    return pd.DataFrame(rows)


def _left_out(trials: xr.Dataset) -> Choice:
    """Each clip is scored with the setting that does best on the others."""
    wins = trials["wins"].stack(setting=("candidate", "factor", "field")).transpose("setting", ...)
    count = trials["landings"].values
    chosen = blurs_leaving_out(wins.values, count)
    copies = resampled_clips(len(count), _RESAMPLES, seed=0)
    samples = shuffled_auc(wins.values[chosen, np.arange(len(count))], count, count, copies)
    return Choice(samples, list(wins["setting"].values[chosen]))


def _interval(samples: np.ndarray) -> Interval:
    return Interval(samples[0], *np.quantile(samples[1:], [0.025, 0.975]))


def _candidates(trials: xr.Dataset, each: dict[str, Choice]) -> pd.DataFrame:
    def alone(name: str, end: int) -> str:
        return f"{_left_out(trials.sel(candidate=[name]).isel(factor=[end])).samples[0]:.3f}"

    rows = [
        {
            "candidate": name,
            "appearance alone": alone(name, 0),
            "change alone": alone(name, -1) if name in (BASE, *ABLATIONS) else "",
            "both": f"{own.samples[0]:.3f}",
            "less the base": "" if name == BASE else f"{_interval(own.samples - each[BASE].samples):+.4f}",
        }
        for name, own in each.items()
    ]
    return pd.DataFrame(rows)


def _chosen(label: str, trials: xr.Dataset) -> dict[str, str]:
    choice = _left_out(trials)
    winners = Counter(candidate for candidate, _, _ in choice.settings).most_common()
    return {
        "chosen among": label,
        "settings": str(trials["wins"].isel(clip=0, other=0).size),
        "shuffled AUC": f"{_interval(choice.samples):.3f}",
        "chosen for how many clips": "; ".join(f"{name}: {times}" for name, times in winners),
    }


def _draw(each: dict[str, Choice], path: Path) -> None:
    gains = {name: _interval(own.samples - each[BASE].samples) for name, own in each.items() if name != BASE}
    with new_figure((6.5, 4.2), path) as figure:
        axes = figure.subplots()
        axes.axvline(0, color=GREY, linewidth=0.8)
        for name, (gain, low, high) in sorted(gains.items(), key=lambda item: item[1]):
            axes.plot([low, high], [name, name], color=COLOURS[0])
            axes.plot([gain], [name], "o", color=COLOURS[0], markersize=4)
        axes.set_xlabel("shuffled AUC less the base's, with 95% intervals over clips")
