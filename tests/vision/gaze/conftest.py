import numpy as np
import pandas as pd
import pytest
import xarray as xr

WIDTH, HEIGHT, RATE, SECONDS = 640, 480, 10, 4


def labelled(values):
    attrs = {"width": WIDTH, "height": HEIGHT, "duration": len(values) / RATE}
    return xr.DataArray(
        values, {"time": ("frame", np.arange(len(values)) / RATE)}, ("frame", "y", "x"), attrs=attrs
    )


@pytest.fixture
def study():
    """Four clips' maps, with ties, and the fixations of five observers who favour the maps' peaks."""
    rng = np.random.default_rng(0)
    maps, rows = {}, []
    for clip in "abcd":
        values = rng.poisson(rng.gamma(0.3, 30, (RATE * SECONDS, 30, 40))).astype(float)
        values[:, 5:9, 20:26] += 40
        maps[clip] = labelled(values)
        for observer in range(5):
            for time in np.cumsum(rng.uniform(0.15, 0.4, rng.integers(6, 10))):
                chances = values[int(time * RATE)].ravel() ** 2 + 50
                row, column = divmod(rng.choice(1200, p=chances / chances.sum()), 40)
                x, y = 16 * (np.array([column, row]) + rng.uniform(0.1, 0.9, 2))
                rows.append((clip, f"s{observer}", time, x, y))
    return maps, pd.DataFrame(rows, columns=["clip", "observer", "time", "x", "y"])


@pytest.fixture
def as_maps():
    return labelled
