"""Saccades in raw gaze samples."""

import pandas as pd

from surprise_ppl.errors import InputError
from surprise_ppl.vision.gaze.recordings import Recording


def saccades_in(samples: Recording, degree: float | None) -> pd.DataFrame:
    raise InputError(f"{samples.place} holds raw samples. Give a table of fixations.")
