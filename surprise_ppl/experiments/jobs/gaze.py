"""Maps of video scored against gaze: the ranking of the models, its tables and its figures."""

import re
from typing import Any

import pandas as pd
import xarray as xr

from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.groups import keys_in
from surprise_ppl.experiments.jobs import Outcome, Workplace
from surprise_ppl.plot.scores import plot_gaze, plot_gaze_agreement, plot_gaze_clips, ranked
from surprise_ppl.vision.gaze.metrics import OTHER_OBSERVERS
from surprise_ppl.vision.gaze.scoring import FEWEST_TO_CHOOSE_BLUR, describe, find_clips, score_gaze

USUAL_BLURS = [0, 0.5, 1, 2, 3, 4]
_FOR_VIDEOS = ["itti_baldi", "frame_difference", "central_blob"]
_HANDLED_HERE = ("workplace", "clips", "gaze", "model", "blur")  # The other settings go to `score_gaze`.


def run(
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
    return _outcome(scores.sel(model=ranked(scores), versus=ranked(scores)))


def _as_settings(message: str) -> str:
    """Advice in the command's spelling: `columns={'x': ...}` becomes `job.columns.x=...`."""
    keys = "|".join(keys_in("job/gaze"))
    message = re.sub(rf"`({keys})`|(?<![\w.])({keys})(?==)", lambda key: f"job.{key[1] or key[2]}", message)
    if "columns={" in message:
        message = re.sub(r"(?:job\.columns=)?\{'(\w+)': ([^{}]+)\}", r"job.columns.\1=\2", message)
    return re.sub(r"=\(([^()]*)\)", lambda box: f"=[{box[1].replace(' ', '')}]", message)


def _outcome(scores: xr.Dataset) -> Outcome:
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
        "agreement.tsv": _table(scores["by_agreement"], "statistic"),
        "differences.tsv": _table(differences, "statistic").query("model != versus"),
        "clips.tsv": _table(scores["by_clip"], "score"),
        "rows.tsv": _table(scores["rows"], "fate"),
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


def _table(values: xr.DataArray, across: str) -> pd.DataFrame:
    return values.to_dataset(across).to_dataframe().reset_index()
