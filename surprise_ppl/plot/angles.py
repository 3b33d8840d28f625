"""Angles, whose two ends are the same point."""

import numpy as np
import xarray as xr


def period_of(result: xr.Dataset) -> xr.DataArray | None:
    """A full turn, for a result of the built-in observer of angles."""
    if result.attrs.get("model") != "von_mises" or "argument_period" not in result.attrs:
        return None
    for name in ("observer_period", "period"):  # swept, or a column
        if name in result.coords:
            return result[name].reset_coords(drop=True)
    return xr.DataArray(float(result.attrs["argument_period"].partition(": ")[2]))


def unbroken(angles: np.ndarray, period: float) -> list[np.ndarray]:
    """Lines that leave the panel at one edge as they enter it at the other, and never cross it to wrap."""
    finite = np.isfinite(angles)
    if not finite.any():
        return [angles]
    whole = np.full_like(angles, np.nan)
    whole[finite] = np.unwrap(angles[finite], period=period)
    turns = np.floor(whole[finite] / period).astype(int)
    return [whole - turn * period for turn in range(turns.min() - 1, turns.max() + 2)]
