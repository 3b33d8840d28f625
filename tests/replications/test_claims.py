"""Intervals over seeds, and the verdicts that follow from them."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from surprise_ppl.replications.claims import Finding, Interval, across


def test_intervals_and_verdicts():
    values = xr.DataArray([1.0, 2.5, 2.0, 4.0], dims="seed")
    interval = Interval.of_mean(values)
    assert interval[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert [interval.above(level) for level in (0, 2, 5)] == ["holds", "undecided", "does not hold"]
    assert [interval.below(level) for level in (0, 2, 5)] == ["does not hold", "undecided", "holds"]
    assert Interval.of_median(values).above(0) == "undecided"  # four seeds bound no median
    times = xr.DataArray([3.0, 1, 2, 5, 4, np.inf, np.inf], dims="seed")
    assert f"{Interval.of_median(times):.0f}" == "4 (1 to never)"
    assert across({"a": Finding("1", "holds"), "b": Finding("2", "holds")}) == ("a: 1; b: 2", "holds")
