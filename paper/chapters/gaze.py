"""Itti and Baldi's experiment on public clips: every model's maps, `job=gaze`, and the paper's claims."""

from itertools import pairwise

import pandas as pd
import xarray as xr

from paper.chapters.maps import cached_maps
from paper.desk import Desk
from surprise_ppl.data import read_netcdf
from surprise_ppl.replications.claims import FAILS, HOLDS, UNDECIDED, Interval

SURPRISE, PEOPLE = "itti_baldi", "other_observers"
COMPARATORS = "variance orientation entropy dct colour intensity flicker motion saliency outlier".split()  # noqa: SIM905
SCENES = ["scene", "scene_shannon", "scene_no_surprise", "scene_filters"]
MODELS = [SURPRISE, *COMPARATORS, "frame_difference", "central_blob", *SCENES]

PUBLISHED_ORDER = [PEOPLE, SURPRISE, "saliency", "motion", "entropy", "orientation", "variance"]
PUBLISHED_SHARES = {1: 0.72, 2: 0.76, 3: 0.80, 4: 0.84}
_NAMES = {"kl": "KL", "auc": "AUC", "shuffled_auc": "shuffled AUC"}
_OBSERVERS = 32


def build(desk: Desk) -> None:
    data, maps = desk.public("data/hevc_gaze"), desk.runs / "gaze_maps"
    cached_maps(data, maps, MODELS)
    models = ",".join([*MODELS, PEOPLE])
    job = ["job=gaze", f"job.clips='{maps}'", f"job.gaze='{data}/*.csv'", f"job.model=[{models}]"]
    tuned = desk.run("gaze", *job)
    plain = desk.run("gaze_unblurred", *job, "job.blur=0", f"job.panel={_OBSERVERS}", "job.resamples=0")
    scores, unblurred = read_netcdf(tuned / "results.nc"), read_netcdf(plain / "results.nc")
    for name in ("ranking", "agreement", "clips"):
        desk.keep_figure(tuned / f"{name}.png", f"gaze_{name}.png")
    desk.fill("ranking", _ranking(scores, unblurred))
    desk.fill("claims", pd.DataFrame(_claims(scores), columns=["claim", "here", "verdict"]))
    desk.fill("order", _order(scores))
    desk.fill("agreement", _agreement(scores, unblurred))
    desk.fill("scene", _scene(scores))


def _interval(values: xr.DataArray, form: str = ".3f") -> str:
    return format(Interval(*values.values), form)


def _exceeds(values: xr.DataArray, level: float = 0) -> str:
    return Interval(*values.values).above(level)


def _score(scores: xr.Dataset, score: str, model: str, agreement: int = 1) -> xr.DataArray:
    return scores["by_agreement"].sel(score=score, model=model, agreement=agreement)


def _lead(scores: xr.Dataset, score: str, model: str, versus: str, agreement: int = 1) -> xr.DataArray:
    return scores["difference"].sel(score=score, model=model, versus=versus, agreement=agreement)


def _ranks(scores: xr.Dataset, score: str, models: list[str], agreement: int = 1) -> pd.Series:
    own = scores["by_agreement"].sel(score=score, model=models, agreement=agreement, statistic="estimate")
    return own.to_series().rank(ascending=False).astype(int)


def _ranking(scores: xr.Dataset, unblurred: xr.Dataset) -> pd.DataFrame:
    rows = []
    for model in scores["model"].values:
        own, plain = scores.sel(model=model), unblurred.sel(model=model)
        above, by_chance = own["above_average"], own["above_average_by_chance"]
        least, most = own["blur"].min().item(), own["blur"].max().item()
        lead = _lead(scores, "shuffled_auc", model, SURPRISE)
        rows.append(
            {
                "model": f"`{model}`",
                "shuffled AUC": _interval(_score(scores, "shuffled_auc", model)),
                f"lead over `{SURPRISE}`": "" if model == SURPRISE else _interval(lead, "+.3f"),
                **{name.upper(): f"{own[name]:.3f}" for name in ("nss", "kl", "auc")},
                "above average (by chance)": f"{above:.0%} ({by_chance:.0%})",
                "blur": f"{least:g}" if least == most else f"{least:g}–{most:g}",
                "unblurred: shuffled AUC, KL": f"{plain['shuffled_auc']:.3f}, {plain['kl']:.3f}",
            }
        )
    return pd.DataFrame(rows)


def _claims(scores: xr.Dataset) -> list[tuple[str, str, str]]:
    shuffled = _score(scores, "shuffled_auc", SURPRISE)
    claims = [("Surprise attracts gaze", f"shuffled AUC {_interval(shuffled)}", _exceeds(shuffled, 0.5))]
    for level, published in PUBLISHED_SHARES.items():
        share = _score(scores, "above_average", SURPRISE, level)
        verdict = {HOLDS: "higher here", UNDECIDED: "consistent"}.get(_exceeds(share, published))
        who = "all saccades" if level == 1 else f"those on which {level} observers agree"
        claim = f"{published:.0%} of {who} land above the average surprise"
        claims.append((claim, _interval(share, ".0%"), verdict or FAILS))
    rise = scores["rise"].sel(score="above_average", model=SURPRISE, agreement=4)
    claims.append(
        ("The share rises with agreement", f"by {_interval(100 * rise, '.0f')} points", _exceeds(rise))
    )
    for level, where in ((1, ""), (4, ", where 4 agree")):
        claims += [_best_of_all(scores, score, level, where) for score in _NAMES]
    for score, name in _NAMES.items():
        lead = _lead(scores, score, SURPRISE, "outlier")
        claims.append(
            (f"Surprise beats outlier detection, in {name}", _interval(lead, "+.3f"), _exceeds(lead))
        )
    return claims


def _best_of_all(scores: xr.Dataset, score: str, level: int, where: str) -> tuple[str, str, str]:
    rank = _ranks(scores, score, [SURPRISE, *COMPARATORS], level)[SURPRISE]
    verdicts = {other: _exceeds(_lead(scores, score, SURPRISE, other, level)) for other in COMPARATORS}
    ahead = [f"`{other}`" for other, verdict in verdicts.items() if verdict == FAILS]
    here = f"place {rank} of {len(COMPARATORS) + 1}" + (
        f"; clearly behind {', '.join(ahead)}" if ahead else ""
    )
    verdict = FAILS if ahead else HOLDS if set(verdicts.values()) == {HOLDS} else UNDECIDED
    return f"Surprise beats all ten comparators, in {_NAMES[score]}{where}", here, verdict


def _order(scores: xr.Dataset) -> pd.DataFrame:
    table = pd.DataFrame({"model": [f"`{model}`" for model in PUBLISHED_ORDER]})
    table["published place"] = table.index + 1
    for score in ("kl", "shuffled_auc"):
        leads = [_lead(scores, score, *pair) for pair in pairwise(PUBLISHED_ORDER)]
        table[f"place by {_NAMES[score]}"] = _ranks(scores, score, PUBLISHED_ORDER).to_numpy()
        table[f"lead over the next row, in {_NAMES[score]}"] = [
            *(f"{_interval(lead, '+.3f')}: {_exceeds(lead)}" for lead in leads),
            "",
        ]
    return table


def _agreement(scores: xr.Dataset, unblurred: xr.Dataset) -> pd.DataFrame:
    def shares(own: xr.Dataset, model: str) -> list[str]:
        return [f"{_score(own, 'above_average', model, level)[0]:.0%}" for level in PUBLISHED_SHARES]

    rows = {
        "published": [f"{share:.0%}" for share in PUBLISHED_SHARES.values()],
        **{
            f"`{model}`, among 4": shares(scores, model)
            for model in (SURPRISE, "outlier", SCENES[0], "central_blob")
        },
        f"`{SURPRISE}`, unblurred, among all {_OBSERVERS}": shares(unblurred, SURPRISE),
        "landings among 4, on average": [f"{count:,.0f}" for count in scores["landings"].values],
    }
    table = pd.DataFrame(rows, [f"at least {level}" for level in PUBLISHED_SHARES]).T
    return table.rename_axis("observers who agree").reset_index()


def _scene(scores: xr.Dataset) -> pd.DataFrame:
    best = _ranks(scores, "shuffled_auc", COMPARATORS).idxmin()
    rows = []
    for other in (SURPRISE, best, "frame_difference", *SCENES[1:], PEOPLE):
        by_clip = scores["by_clip"].sel(score="shuffled_auc")
        won = int((by_clip.sel(model=SCENES[0]) > by_clip.sel(model=other)).sum())
        lead = _lead(scores, "shuffled_auc", SCENES[0], other)
        rows.append(
            {
                "`scene` beats": f"`{other}`" + (", the best of the ten" if other == best else ""),
                "lead in shuffled AUC": _interval(lead, "+.3f"),
                "clips won": f"{won} of {scores.sizes['clip']}",
                "verdict": _exceeds(lead),
                "lead in NSS": _interval(_lead(scores, "nss", SCENES[0], other), "+.2f"),
            }
        )
    return pd.DataFrame(rows)
