"""The jobs on video: its surprise maps, and their scores against gaze."""

import inspect
import re
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.config import keys_in
from surprise_ppl.experiments.folders import RESULTS, Writer
from surprise_ppl.experiments.run import Outcome
from surprise_ppl.experiments.study import Workplace
from surprise_ppl.plot.scores import plot_gaze, plot_gaze_agreement, plot_gaze_clips, ranked
from surprise_ppl.vision import require
from surprise_ppl.vision.demo import demo_clip
from surprise_ppl.vision.gaze.metrics import OTHER_OBSERVERS
from surprise_ppl.vision.gaze.scoring import FEWEST_TO_CHOOSE_BLUR, describe, find_clips, score_gaze
from surprise_ppl.vision.maps import (
    check_interval,
    combined,
    frame_edges,
    resampled,
    surprise_maps,
    time_course,
)
from surprise_ppl.vision.models import MapModel, model_class
from surprise_ppl.vision.overlays import contact_sheet, write_overlay

_DEMONSTRATION = (
    "This was a generated clip: a ball at 1 s, a blinking lamp at 2.5 s, a cut at 4 s, a red disc at 5 s "
    "and snow at 6 s. Give your own with job.path=FILE."
)
USUAL_BLURS = [0, 0.5, 1, 2, 3, 4]
_FOR_VIDEOS = ["itti_baldi", "frame_difference", "central_blob"]
_HANDLED_HERE = ("workplace", "clips", "gaze", "model", "blur")  # The other settings go to `score_gaze`.


def run_video(
    workplace: Workplace,
    path: str | None,
    model: str,
    options: dict[str, Any] | None,
    blur: float,
    grid: tuple[int, int] | None,
    channels: bool,
    interval: float | None,
    overlay: bool,
    strict: bool,
) -> Outcome:
    """Compute a video's maps and their time course, with an overlay video and a contact sheet."""
    require("av")
    chosen = _model(model, options or {})
    if interval is not None:
        check_interval(interval)
    video = demo_clip() if path is None else str(path)
    workplace.scratch.mkdir(parents=True, exist_ok=True)
    stored = workplace.scratch / RESULTS
    with terminal.working("Mapping") as progress:
        settings: dict[str, Any] = {"blur": blur, "grid": grid, "strict": strict, "progress": progress}
        maps = surprise_maps(video, chosen, channels=channels, store=stored, **settings)
    course = time_course(maps)
    frames = _course_table(course)
    frames.insert(2, "duration", np.diff(frame_edges(course)).round(9))
    tables = {"time_course.tsv": frames}
    if interval is not None:
        tables["intervals.tsv"] = _course_table(resampled(course, interval))
    figures: dict[str, Writer] = {"contact_sheet.png": partial(contact_sheet, video, maps)}
    if overlay:
        figures["overlay.mp4"] = partial(write_overlay, video, maps)
    summary = _summary(maps, frames)
    notes = [_DEMONSTRATION] if path is None else []
    result = maps.to_dataset()
    result.set_close(maps.close)
    return Outcome(result, summary, summary, notes, figures, tables, stored=stored)


def _model(name: Any, options: Any) -> MapModel:
    if not isinstance(name, str):
        raise InputError(f"job.model must be one name, not {name!r}.")
    if not isinstance(options, dict):
        raise InputError(
            f"job.options must name settings, as in job.options.forgetting=0.8, not be {options!r}."
        )
    kind = model_class(name)
    known = inspect.signature(kind).parameters
    for key in options.keys() - known.keys():
        raise InputError(f"The model {name!r} has no option {key!r}. {suggest(key, known)}")
    return kind(**options)


def _course_table(course: xr.DataArray) -> pd.DataFrame:
    """Tabulate the mean of the whole map, and that of each channel."""
    channels = {str(one["channel"].item()): one.values for one in course} if "channel" in course.dims else {}
    places = {name: course[name].values for name in ("frame", "time") if name in course.coords}
    return pd.DataFrame({**places, "mean": combined(course).values, **channels})


def _summary(maps: xr.DataArray, frames: pd.DataFrame) -> pd.DataFrame:
    attrs = maps.attrs
    row = {
        "model": attrs["model"],
        "pixels": f"{attrs['width']}×{attrs['height']}",
        "cells": f"{maps.sizes['x']}×{maps.sizes['y']}",
        "frames": len(frames),
        "seconds": attrs["duration"],
        "frame_rate": attrs["frame_rate"],
        "mean": np.average(frames["mean"], weights=frames["duration"]),
        "units": attrs["units"],
    }
    return pd.DataFrame([row])


def run_gaze(
    workplace: Workplace,
    clips: Any,
    gaze: Any,
    model: Any,
    blur: Any,
    min_amplitude: float,
    start: float,
    lead: float,
    panel: int,
    resamples: int,
    store: str | None,
    columns: Any,
    kind: str | None,
    time_unit: str | None,
    video_box: Any,
    pixels_per_degree: Any,
    where: Any,
    recode: Any,
    sheet: str | None,
    header: int | None,
    footer: int | None,
    decimal: str | None,
    encoding: str | None = None,
    clip_onset: Any = None,
) -> Outcome:
    """Score maps against where people looked, and rank the models."""
    options = {name: value for name, value in locals().items() if name not in _HANDLED_HERE}
    try:
        found = find_clips(clips)
        if model is None and not any(clip.maps for clip in found.values()):
            model = _FOR_VIDEOS
        if blur is None:
            blur = USUAL_BLURS if len(found) >= FEWEST_TO_CHOOSE_BLUR else 0
        with terminal.working("Scoring") as progress:
            seed = workplace.settings["seed"]
            scores = score_gaze(clips, gaze, model, blur=blur, seed=seed, progress=progress, **options)
    except InputError as error:
        raise InputError(_as_settings(str(error))) from error
    return _gaze_outcome(scores.sel(model=ranked(scores), versus=ranked(scores)))


def _as_settings(message: str) -> str:
    """Spell an error's advice for the command: `columns={'x': ...}` becomes `job.columns.x=...`."""
    keys = "|".join(keys_in("job/gaze"))
    message = re.sub(rf"`({keys})`|(?<![\w.])({keys})(?==)", lambda key: f"job.{key[1] or key[2]}", message)
    if "columns={" in message:
        message = re.sub(r"(?:job\.columns=)?\{'(\w+)': ([^{}]+)\}", r"job.columns.\1=\2", message)
    return re.sub(r"=\(([^()]*)\)", lambda box: f"=[{box[1].replace(' ', '')}]", message)


def _gaze_outcome(scores: xr.Dataset) -> Outcome:
    summary = scores[[name for name, own in scores.items() if own.dims == ("model",)]].to_dataframe()
    summary["blur"] = scores["blur"].median("clip").values
    headline = pd.DataFrame(
        {
            "place": range(1, len(summary) + 1),
            "model": summary.index,
            "shuffled AUC": summary["shuffled_auc"].round(3).values,
            "95% interval": [
                "" if pd.isna(low) else f"{low:.3f}–{high:.3f}"
                for low, high in zip(summary["shuffled_auc_low"], summary["shuffled_auc_high"], strict=True)
            ],
            **{name.upper(): summary[name].round(3).values for name in ("nss", "kl", "auc")},
            **{name: summary[name].round(2).values for name in ("above_average", "blur")},
        }
    )
    differences = scores["difference"].sel(agreement=1, drop=True)
    tables = {
        "agreement.tsv": _gaze_table(scores["by_agreement"], "statistic"),
        "differences.tsv": _gaze_table(differences, "statistic").query("model != versus"),
        "clips.tsv": _gaze_table(scores["by_clip"], "score"),
        "rows.tsv": _gaze_table(scores["rows"], "fate"),
    }
    figures = {
        "ranking.png": lambda path: plot_gaze(scores, path=path),
        "agreement.png": lambda path: plot_gaze_agreement(scores, path=path),
        "clips.png": lambda path: plot_gaze_clips(scores, path=path),
    }
    return Outcome(
        scores,
        summary.reset_index(),
        headline,
        [f"Gaze: {describe(scores['rows'])}.", *_verdict(scores)],
        figures,
        tables,
    )


def _verdict(scores: xr.Dataset) -> list[str]:
    rivals = [name for name in scores["model"].values.tolist() if name != OTHER_OBSERVERS]
    if scores.attrs["resamples"] and scores["nss_low"].isnull().all():
        return ["Intervals need three clips or more."]
    if len(rivals) < 2 or scores["shuffled_auc_low"].isnull().any():
        return []
    pair = {"model": rivals[0], "versus": rivals[1]}
    lead, low, high = scores["difference"].sel(score="shuffled_auc", agreement=1, **pair).values
    doubt = "" if low > 0 else ", which other clips could reverse"
    return [f"{rivals[0]} leads {rivals[1]} by {lead:.3f} in shuffled AUC ({low:.3f} to {high:.3f}){doubt}."]


def _gaze_table(values: xr.DataArray, across: str) -> pd.DataFrame:
    return values.to_dataset(across).to_dataframe().reset_index()
