"""The 72 cells: `experiment=volatile`, and our SMiLe rules at the published parameters."""

import numpy as np
import pandas as pd
import xarray as xr

import surprise_ppl as sp
from paper.desk import Desk
from surprise_ppl.data import read_netcdf, write_netcdf
from surprise_ppl.replications.claims import margin_of
from surprise_ppl.replications.volatile import LEVEL, SEED, Row

# Our rule, and the published table's columns for its error and for its parameter.
_REPLICATED = {
    "SMiLe": (sp.rules.SMiLe, "SMiLe", "tuned_smileOriginal"),
    "VariationalSMiLe": (sp.rules.VariationalSMiLe, "VarSMiLe", "tuned_varsmile"),
}
_PUBLISHED_AS = {"SMiLe": "SMiLe", "VariationalSMiLe": "VarSMiLe", "ReducedBayes": "Nas12*"}
_KEYS = ["task", "hazard", LEVEL]


def build(desk: Desk) -> None:
    folder = desk.run("volatile", "experiment=volatile")
    desk.keep_figure(folder / "volatile.png", "volatile.png")
    result = sp.load(folder)
    assert isinstance(result, xr.Dataset)
    cells = result[_KEYS].to_dataframe()
    published = _published(desk).loc[pd.MultiIndex.from_frame(cells[_KEYS])].reset_index()
    yardstick = result.mse.sel(learner=result.reference_learner, drop=True)
    desk.fill("learners", pd.DataFrame(_learners(result, yardstick, published)))
    ours = {"exact Bayes": (yardstick, published["exact"])}
    replicated = _at_published_parameters(desk, result, published)
    ours |= {name: (replicated[name], published[column]) for name, (_, column, _) in _REPLICATED.items()}
    desk.fill("claims", pd.DataFrame(_claim(name, *errors) for name, errors in ours.items()))


def _published(desk: Desk) -> pd.DataFrame:
    tables = {
        task: pd.read_csv(desk.public(f"reference/liakoni_{task}.csv"))
        for task in ("gaussian", "categorical")
    }
    joined = pd.concat(tables, names=["task"]).rename(columns={"pc": "hazard", "sigma_or_s": LEVEL})
    return joined.reset_index("task").set_index(_KEYS)


def _at_published_parameters(desk: Desk, result: xr.Dataset, published: pd.DataFrame) -> xr.Dataset:
    file = desk.runs / "volatile_at_published_parameters.nc"
    if not file.exists():
        rows = []
        for (task, hazard), cells in published.groupby(["task", "hazard"], sort=False):
            trials = int(result.trials[cells.index[0]])
            row = Row(task, hazard, cells[LEVEL].tolist(), trials, result[SEED].values.tolist())
            errors = {
                name: row.errors(rule(cells.set_index(LEVEL)[parameter].to_xarray()))
                for name, (rule, _, parameter) in _REPLICATED.items()
            }
            rows.append(xr.Dataset(errors).swap_dims({LEVEL: "cell"}))
        write_netcdf(xr.concat(rows, "cell"), file)
    return read_netcdf(file)


def _claim(name: str, errors: xr.DataArray, published: pd.Series) -> dict[str, str]:
    mean, error = errors.mean(SEED).values, errors.std(SEED, ddof=1).values / errors.sizes[SEED] ** 0.5
    gaps = np.abs(mean - published.to_numpy())
    shares, near = gaps / published.to_numpy(), (gaps < 0.1 * published.to_numpy()) | (gaps < 4 * error)
    return {
        "published error of": name,
        "cells within 10% or 4 standard errors": f"{near.sum()} of {len(near)}",
        "median gap": f"{np.median(shares):.2%}",
        "largest gap": f"{shares.max():.1%} ({(gaps / error)[shares.argmax()]:.1f} standard errors)",
        "verdict": "replicates" if near.all() and np.median(shares) < 0.02 else "does not replicate",
    }


def _learners(result: xr.Dataset, yardstick: xr.DataArray, published: pd.DataFrame) -> list[dict[str, str]]:
    def as_published(column: str | None) -> str:
        ratios = (published[column] / published["exact"]).dropna() if column else None
        return "" if ratios is None else f"{ratios.median():.3f}, {ratios.max():.4g} ({len(ratios)} cells)"

    rows = []
    for name in result.learner.drop_sel(learner=result.reference_learner).values:
        ratio, errors = result.ratio.sel(learner=name), result.mse.sel(learner=name)
        worst = {"cell": int(ratio.values.argmax())}
        # The delta method for a ratio of paired means.
        residuals = (errors - ratio * yardstick).isel(worst) / yardstick.isel(worst).mean()
        margin = float(margin_of(residuals.values / residuals.size))
        place = ratio.isel(worst)
        rows.append(
            {
                "learner": f"`{name}`",
                "median": f"{float(ratio.median()):.4f}",
                "worst": f"{float(place):.4g} ± {float(f'{margin:.2g}'):g}",
                "worst cell": "{}, hazard {:g}, level {:g}".format(*(place[key].item() for key in _KEYS)),
                "published median, worst": as_published(_PUBLISHED_AS.get(name)),
            }
        )
    blank = dict.fromkeys(rows[0], "")
    return rows + [
        blank | {"learner": name, "published median, worst": as_published(name)} for name in ("MP20", "pf20")
    ]
