"""Four learning rules fitted to people's reports in three tasks."""

from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

import surprise_ppl as sp
from paper.desk import Desk

_RULES = {
    "delta": "Delta",
    "smile": "SMiLe",
    "variational_smile": "VariationalSMiLe",
    "change_point": "ChangePoint",
}
_SHOWN = dict.fromkeys(["helicopter", "position"], tuple(_RULES.values())) | {
    "probability": ("delta-mean", "smile-mode", "variational_smile-mean", "change_point-mean")
}
_SAMPLER = ["job.sampler.chains=2", "job.sampler.warmup=200", "job.sampler.tabulate=true"]
_POSITION = ["observer.prior_mean=0.5", "observer.prior_sd=0.29", "observer.noise=0.0333"]


def comparisons(desk: Desk) -> dict[str, Path]:
    def run(name: str, models: list[str], *overrides: str) -> Path:
        return desk.run(
            f"behaviour/{name}", "job=compare", f"job.models=[{','.join(models)}]", *_SAMPLER, *overrides
        )

    def slider(task: str, bounds: str) -> list[str]:
        file = desk.public(f"data/foucault2024_adalearn/ada-{task}_study/data_outcome-level.csv")
        return [
            "dataset=table",
            f"dataset.path={file}",
            "dataset.columns={x:outcome,response:estimate}",
            "dataset.groups=[subject,session_idx]",
            "job.response.timing=after",
            f"job.response.bounds={bounds}",
            "job.change=did_change_point_occur",
        ]

    helicopter = [
        "experiment=helicopter",
        f"dataset.path={desk.public('data/mcguire2014_helicopter')}",
        "observer.prior_mean=150",
        "observer.prior_sd=100",
        "job.change=isChangeTrial",
    ]
    predictive = "{rule:change_point,name:change_point-prediction,response:{readout:prediction}}"
    readouts = [
        f"{{rule:{rule},name:{rule}-{readout},response:{{readout:{readout}}}}}"
        for readout in ("mean", "mode")
        for rule in _RULES
    ]
    return {
        "helicopter": run("helicopter", [*_RULES, "reduced_bayes", predictive], *helicopter),
        "position": run("position", [*_RULES, "reduced_bayes"], *slider("pos", "[0,1]"), *_POSITION),
        "probability": run("probability", readouts, *slider("prob", "[0.1,0.9]"), "observer=bernoulli"),
    }


def build(desk: Desk) -> None:
    runs = comparisons(desk)
    for task, folder in runs.items():
        desk.fill(task, _table(folder))
        sp.plot.plot_comparison(_renamed(sp.load(folder), "model"), path=desk.figure(f"behaviour_{task}.png"))
        rates = xr.merge(
            pd.read_table(folder / f"learning_rate_by_{name}.tsv", index_col=[0, 1]).to_xarray()
            for name in ("error", "change")
        )
        shown = _renamed(rates.sel(source=["people", *_SHOWN[task]]), "source")
        sp.plot.plot_learning_rates(shown, path=desk.figure(f"behaviour_{task}_rates.png"))


def _title(model: str) -> str:
    rule, _, readout = model.partition("-")
    return f"{_RULES[rule]}, {readout}" if readout else model


def _renamed(result: Any, dim: str) -> xr.Dataset:
    return result.assign_coords({dim: [_title(name) for name in result[dim].values.tolist()]})


def _table(folder: Path) -> pd.DataFrame:
    parameters, rows = pd.read_table(folder / "parameters.tsv"), []
    for model in pd.read_table(folder / "summary.tsv").itertuples():
        own = parameters[parameters["model"] == model.model].set_index("parameter")
        learning, noise = (own.loc[name] for name in own.index[own.index.str.endswith("_median")][:2])
        behind = f"{model.difference:,.0f} ± {model.difference_se:.0f} (± {model.difference_se_subjects:.0f})"
        median = f"{learning['mean']:.3g} [{learning['5%']:.3g}, {learning['95%']:.3g}]"
        rows.append(
            {
                "rule": _title(model.model),
                "elpd less the best's": behind.replace("-", "−") if model.difference else "0",
                "subjects won": model.subjects_won,
                "population's median": f"{learning.name.removesuffix('_median')} {median}",
                "noise": f"{noise['mean']:.3g}",
                "R-hat": f"{model.r_hat:.3f}",
                "divergences": model.divergences,
                "k > 0.7": model.unreliable,
                "table's error": f"{model.table_error:.2f}",
            }
        )
    return pd.DataFrame(rows)
