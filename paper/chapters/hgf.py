"""The HGF's surprise beside the exact surprise of its own generative model, over its parameters."""

import itertools

import numpy as np
import pandas as pd
import xarray as xr

import surprise_ppl as sp
from paper.desk import Desk
from surprise_ppl.data import read_netcdf, write_netcdf

_OMEGA2, _OMEGA3 = (-6.0, -4.0, -2.0), (-8.0, -6.0, -4.0)
_SEQUENCES, _BLOCKS, _BLOCK = 4, 8, 20
_OUTPUTS = ["shannon", "bayesian"]


def build(desk: Desk) -> None:
    chance = np.repeat(np.resize([0.8, 0.2], _BLOCKS), _BLOCK)
    outcomes = np.random.default_rng(0).random((_SEQUENCES, len(chance))) < chance
    data = xr.Dataset({"x": (("sequence", "trial"), outcomes.astype(float))})
    cells = itertools.product(_OMEGA2, _OMEGA3)
    desk.fill("gaps", pd.DataFrame(_row(desk, data, *cell) for cell in cells))


def _exact(desk: Desk, data: xr.Dataset, omega2: float, omega3: float) -> xr.Dataset:
    file = desk.runs / f"hgf_exact_{omega2:g}_{omega3:g}.nc"
    if not file.exists():
        params = {"omega2": omega2, "omega3": omega3}
        result = sp.observe(sp.observers.volatility, data, params=params, outputs=_OUTPUTS)
        if result.attrs["engine"] != "grid":
            raise SystemExit(f"The grid could not give the exact surprise at {params}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_netcdf(result, file)
    return read_netcdf(file)


def _row(desk: Desk, data: xr.Dataset, omega2: float, omega3: float) -> dict[str, str]:
    exact = _exact(desk, data, omega2, omega3)
    hgf = sp.observe(sp.learners.HGF(omega2, omega3), data, outputs=_OUTPUTS)
    gap = hgf[_OUTPUTS] - exact[_OUTPUTS]
    size = abs(gap["shannon"]).mean("trial")
    return {
        "ω₂": f"{omega2:g}",
        "ω₃": f"{omega3:g}",
        "exact `shannon`": f"{float(exact['shannon'].mean()):.3f}",
        "HGF less exact": f"{float(gap['shannon'].mean()):+.3f}",
        "size of the gap": f"{float(size.mean()):.3f} ± {float(size.std(ddof=1)) / _SEQUENCES**0.5:.3f}",
        "largest": f"{float(abs(gap['shannon']).max()):.2f}",
        "r": f"{float(xr.corr(hgf['shannon'], exact['shannon'])):.3f}",
        "`bayesian`, HGF ÷ exact": f"{float(hgf['bayesian'].mean() / exact['bayesian'].mean()):.2f}",
        "r of `bayesian`": f"{float(xr.corr(hgf['bayesian'], exact['bayesian'])):.3f}",
    }
