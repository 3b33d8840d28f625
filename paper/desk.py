"""What a chapter works with: runs of the command, its figures, and the generated blocks of its text."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from PIL import Image

from surprise_ppl.experiments import cli


@dataclass(frozen=True)
class Desk:
    chapter: str
    paper: Path  # holds the chapter's Markdown, and figures/
    runs: Path  # finished work is kept here, so that a second build repeats none of it
    data: Path  # holds the public data sets under data/, and the published values under reference/

    def run(self, name: str, *overrides: str) -> Path:
        """The folder of `surprise-ppl OVERRIDES`, which is run unless it has finished before."""
        folder = self.runs / name
        if not (folder / "results.nc").exists():
            shutil.rmtree(folder, ignore_errors=True)
            if cli.main([*overrides, f"hydra.run.dir='{folder}'"]):
                raise SystemExit(f"The run {name!r} of chapter {self.chapter!r} failed.")
        return folder

    def public(self, relative: str) -> Path:
        """A data set or a table that others published, such as "data/hevc_gaze"."""
        if not (self.data / relative).exists():
            raise SystemExit(f"Chapter {self.chapter!r} needs {self.data / relative}. See paper/README.md.")
        return self.data / relative

    def figure(self, name: str) -> Path:
        """Where to write a figure, which the text shows as figures/NAME."""
        (self.paper / "figures").mkdir(exist_ok=True)
        return self.paper / "figures" / name

    def keep_figure(self, source: Path, name: str) -> None:
        """Copies a run's figure. With a palette, the file is a third of the size."""
        with Image.open(source) as image:
            paletted = image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
            paletted.save(self.figure(name), optimize=True)

    def fill(self, block: str, content: str | pd.DataFrame) -> None:
        """Rewrites what stands between `<!-- BLOCK -->` and `<!-- /BLOCK -->` in the chapter."""
        page = self.paper / f"{self.chapter}.md"
        text = content if isinstance(content, str) else _markdown(content)
        opening, closing = f"<!-- {block} -->", f"<!-- /{block} -->"
        filled, found = re.subn(
            f"{re.escape(opening)}.*?{re.escape(closing)}",
            lambda _: f"{opening}\n{text}\n{closing}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        if not found:
            raise SystemExit(f"{page} has no block {opening} … {closing}.")
        page.write_text(filled, encoding="utf-8")


def _markdown(table: pd.DataFrame) -> str:
    """Cells appear as `str` gives them, so numbers should be formatted first."""
    rows = [list(table.columns), ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in rows)
