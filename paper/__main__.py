"""Rebuilds the report's figures and tables: `python -m paper [CHAPTER ...]`."""

import argparse
import importlib
import os
import time
from pathlib import Path

from paper.desk import Desk

PAPER = Path(__file__).parent


def main() -> None:
    known = sorted(page.stem for page in PAPER.glob("*.md") if page.stem != "README")
    parser = argparse.ArgumentParser(prog="python -m paper", description=__doc__)
    parser.add_argument("chapters", nargs="*", choices=known, help="by default, all")
    parser.add_argument("--runs", type=Path, default=PAPER.parent / "runs" / "paper", help="finished work")
    arguments = parser.parse_args()
    data = Path(os.environ.get("SURPRISE_PPL_SHARED", PAPER.parents[1] / "shared"))
    for chapter in arguments.chapters or known:
        start = time.perf_counter()
        desk = Desk(chapter, PAPER, arguments.runs.absolute(), data.absolute())
        importlib.import_module(f"paper.chapters.{chapter}").build(desk)
        print(f"paper/{chapter}.md is rebuilt ({time.perf_counter() - start:.0f} s).")


main()
