"""A job is a function from a Study and its own settings to an Outcome, named by a file in conf/job."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
import xarray as xr

from surprise_ppl.experiments.runs import Writer


@dataclass(frozen=True)
class Outcome:
    result: xr.Dataset
    summary: pd.DataFrame  # saved
    headline: pd.DataFrame  # printed
    notes: list[str]  # printed below it
    figures: Mapping[str, Writer]  # by file name
