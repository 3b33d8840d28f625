"""The SMiLe poster: what `experiment=gaussian` and `experiment=maze` save, set into the text."""

import math
from pathlib import Path

import pandas as pd

from paper.desk import Desk


def build(desk: Desk) -> None:
    gaussian, maze = (desk.run(name, f"experiment={name}") for name in ("gaussian", "maze"))
    for folder in (gaussian, maze):
        desk.fill(f"{folder.name} claims", _table(folder, "summary").rename(columns={"measured": "here"}))
        for figure in folder.glob("*.png"):
            desk.keep_figure(figure, f"smile_{figure.name}")
    desk.fill("rules", _table(gaussian, "rules"))
    desk.fill("learners", _table(maze, "learners"))
    desk.fill("em steps", _em_steps(_table(maze, "tuning_em")))


def _table(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(folder / f"{name}.tsv", sep="\t", dtype={"hazard": str})


def _em_steps(tuning: pd.DataFrame) -> pd.DataFrame:
    """The best setting of all, and then the best start for each constant step."""
    constant = tuning[tuning.growth == 0]
    rows = tuning.loc[[tuning.error.idxmin(), *constant.groupby("memory").error.idxmin()]]
    return pd.DataFrame(
        {
            "size of step t": f"1/({row.memory:,.0f} + {row.growth:g} t)"
            if row.growth
            else f"1/{row.memory:,.0f}",
            "first guess at the hazard": f"{row.switching:g}",
            "jitter": f"{row.jitter:g}",
            "first state's probability": f"{row.first:g}",
            "mean error": f"{row.error:.5f}",
            "steps to sustain 0.002": f"{row.steps:,.0f}" if math.isfinite(row.steps) else "never",
        }
        for row in rows.itertuples()
    )
