"""The scene model: its score, its ablations, and the choice among candidates with clips left out."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import surprise_ppl as sp
from paper.chapters.scene_candidates import ABLATIONS, BASE, COSTLY, tried
from paper.desk import Desk
from surprise_ppl.data import write_netcdf
from surprise_ppl.plot.style import COLOURS, GREY, drawing
from surprise_ppl.vision.gaze.shuffled import blurs_leaving_out, shuffled_auc
from surprise_ppl.vision.models.baselines import FrameDifference
from surprise_ppl.vision.scene import Dinov2, Scene, SceneFilters, SceneNoSurprise, SceneShannon, Shared

_BLURS, _RESAMPLES = [0, 0.5, 1, 2, 3, 4], 2000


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


def _maps(data: Path, folder: Path) -> dict[str, dict[str, Path]]:
    network, videos = Shared(Dinov2()), sorted(data.glob("*.avi"))
    models = [
        Scene(network),
        SceneShannon(network),
        SceneNoSurprise(network),
        SceneFilters(),
        FrameDifference(),
    ]
    files = {model.name: {v.stem: folder / model.name / f"{v.stem}.nc" for v in videos} for model in models}
    for video in videos:
        if missing := [model for model in models if not files[model.name][video.stem].exists()]:
            for maps in sp.vision.surprise_maps(video, missing):
                name = maps["model"].item()
                (folder / name).mkdir(parents=True, exist_ok=True)
                write_netcdf(maps.drop_vars("model").to_dataset(name=name), files[name][video.stem])
    return files


def _scores(data: Path, folder: Path) -> pd.DataFrame:
    scores = sp.vision.score_gaze(_maps(data, folder), data / "*.csv", blur=_BLURS)
    scores = scores.sel(score="shuffled_auc", agreement=1)
    rows = []
    for model in scores["model"].values:
        own = scores.sel(model=model)
        ahead = (scores["by_clip"].sel(model="scene") > own["by_clip"]).sum().item()
        lead = _interval(scores["difference"].sel(model="scene", versus=model).values, "+.4f")
        rows.append(
            {
                "model": f"`{model}`",
                "as it is": f"{own['by_blur'].sel(sigma=0):.3f}",
                "with blur chosen": _interval(own["by_agreement"].values, ".3f"),
                "`scene`'s lead": "" if model == "scene" else lead,
                "clips where `scene` leads": "" if model == "scene" else f"{ahead} of {scores.sizes['clip']}",
            }
        )
    return pd.DataFrame(rows)


def _left_out(trials: xr.Dataset) -> Choice:
    """Each clip is scored with the setting that does best on the others."""
    wins = trials["wins"].stack(setting=("candidate", "factor", "field")).transpose("setting", ...)
    count = trials["landings"].values
    chosen = blurs_leaving_out(wins.values, count)
    drawn = np.random.default_rng(0).multinomial(len(count), [1 / len(count)] * len(count), _RESAMPLES)
    copies = np.vstack([np.ones(len(count)), drawn])
    samples = shuffled_auc(wins.values[chosen, np.arange(len(count))], count, count, copies)
    return Choice(samples, list(wins["setting"].values[chosen]))


def _summary(samples: np.ndarray) -> tuple[float, ...]:
    return samples[0], *np.quantile(samples[1:], [0.025, 0.975])


def _interval(values: tuple[float, ...], form: str) -> str:
    estimate, low, high = (format(value, form).replace("-", "−") for value in values)
    return f"{estimate} ({low} to {high})"


def _candidates(trials: xr.Dataset, each: dict[str, Choice]) -> pd.DataFrame:
    def alone(name: str, end: int) -> str:
        return f"{_left_out(trials.sel(candidate=[name]).isel(factor=[end])).samples[0]:.3f}"

    rows = [
        {
            "candidate": name,
            "appearance alone": alone(name, 0),
            "change alone": alone(name, -1) if name in (BASE, *ABLATIONS) else "",
            "both": f"{own.samples[0]:.3f}",
            "less the base": _interval(_summary(own.samples - each[BASE].samples), "+.4f") * (name != BASE),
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
        "shuffled AUC": _interval(_summary(choice.samples), ".3f"),
        "chosen for how many clips": "; ".join(f"{name}: {times}" for name, times in winners),
    }


def _draw(each: dict[str, Choice], path: Path) -> None:
    gains = {name: _summary(own.samples - each[BASE].samples) for name, own in each.items() if name != BASE}
    with drawing((6.5, 4.2), path) as figure:
        axes = figure.subplots()
        axes.axvline(0, color=GREY, linewidth=0.8)
        for name, (gain, low, high) in sorted(gains.items(), key=lambda item: item[1]):
            axes.plot([low, high], [name, name], color=COLOURS[0])
            axes.plot([gain], [name], "o", color=COLOURS[0], markersize=4)
        axes.set_xlabel("shuffled AUC less the base's, with 95% intervals over clips")
