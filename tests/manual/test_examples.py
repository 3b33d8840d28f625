"""The manual's examples run, in the order in which they are written, and its reference is complete."""

import subprocess
import sys
from pathlib import Path

import pytest

import surprise_ppl as sp
from tests.manual.stage import BLOCK, script_of, set_stage

ROOT = Path(__file__).parents[2]
PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *(pytest.param(page, marks=pytest.mark.manual) for page in PAGES)],
    ids=lambda p: p.stem,
)
def test_examples_run(page, tmp_path, request):
    script = script_of(page.read_text(encoding="utf-8"), tmp_path)
    set_stage(script, tmp_path, lambda: request.getfixturevalue("shared"))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    missing = [name for name in sp.__all__ if f"surprise_ppl.{name}\n" not in reference]
    assert not missing
