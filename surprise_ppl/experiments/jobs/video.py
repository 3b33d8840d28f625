"""A video's maps, their time course, an overlay video and a contact sheet."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.jobs import Outcome, Workplace
from surprise_ppl.experiments.saving import RESULTS, Writer
from surprise_ppl.vision import require
from surprise_ppl.vision.demo import demo_clip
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


def run(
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
    frames = _table(course)
    frames.insert(2, "duration", np.diff(frame_edges(course)).round(9))
    tables = {"time_course.tsv": frames}
    if interval is not None:
        tables["intervals.tsv"] = _table(resampled(course, interval))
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


def _table(course: xr.DataArray) -> pd.DataFrame:
    """A column for the mean of the whole map, and one for each channel."""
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
