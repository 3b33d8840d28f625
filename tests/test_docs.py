"""The Python examples of the manual run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r'^```python(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
QUICK = ["README.md", "docs/engines.md"]
SLOW = [
    "docs/fitting.md",
    "docs/gaze.md",
    "docs/regressors.md",
    "docs/tasks.md",
    "docs/video.md",
    "docs/observing.md",
    "docs/custom-observer.md",
    "docs/diagnostics.md",
    "docs/batch-surprise.md",
    "docs/scene.md",
]


@pytest.mark.parametrize("page", [*QUICK, *(pytest.param(page, marks=pytest.mark.slow) for page in SLOW)])
def test_examples_run(page, tmp_path):
    blocks = BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))
    for name, code in blocks:
        if name:
            (tmp_path / name).write_text(code, encoding="utf-8")
    script = "\n".join(code for name, code in blocks if not name)
    assert "sp." in script
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
