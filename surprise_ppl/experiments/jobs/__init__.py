"""A job is a function from a Study and its own settings to an Outcome, named by a file in conf/job.

One whose file says `standalone: true` uses no observer, dataset or rule, and gets a Workplace instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from surprise_ppl.experiments.saving import Writer

STANDALONE = "standalone"


@dataclass(frozen=True)
class Workplace:
    settings: Mapping[str, Any]  # the whole config
    scratch: Path = Path()  # for unfinished files; the job makes it if it needs it


@dataclass(frozen=True)
class Outcome:
    result: xr.Dataset | xr.DataTree
    summary: pd.DataFrame  # saved
    headline: pd.DataFrame  # printed
    notes: list[str]  # printed below it
    figures: Mapping[str, Writer] = field(default_factory=dict)  # by file name
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    scores: xr.Dataset | None = None  # for a sweep's report
    stored: Path | None = None  # the file that already holds the result, and that `result.close()` closes
    failure: str = ""  # a finding that fails the command, once all is saved
