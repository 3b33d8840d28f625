"""One subject typed in two ways must not become two sequences."""

import pytest

import surprise_ppl as sp


@pytest.mark.parametrize("twin", ["Ann", "ann.", "ａｎｎ"])
def test_ids_that_differ_only_in_typing(tmp_path, twin):
    path = tmp_path / "trials.csv"
    path.write_text(f"subject,x\nann,1\n{twin},2\nbo,3\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"line 3.*differs from 'ann'"):
        sp.read_trials(path, groups=["subject"])
    merged = sp.read_trials(path, groups=["subject"], recode={"subject": {twin: "ann"}})
    assert merged["x"].sel(subject="ann").values.tolist() == [1, 2]
    apart = sp.read_trials(path, groups=["subject"], categories={"subject": ["ann", twin, "bo"]})
    assert apart.sizes["subject"] == 3
