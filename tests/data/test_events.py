"""BIDS events, read back with pandas, the standard library and nilearn."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import surprise_ppl as sp

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.CollinearityWarning")

PARAMS = {"prior_mean": 0.0, "prior_sd": 3.0, "noise": 1.0}
OUTPUTS = ["shannon", "bayesian", "prediction"]
FIRST = "sub-01/func/sub-01_task-drift_run-01_events.tsv"


def read(file):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    sidecar = json.loads(file.with_suffix(".json").read_text(), parse_constant=refuse)
    return pd.read_csv(file, sep="\t", na_values="n/a", keep_default_na=False), sidecar


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Three runs of two subjects, of unequal lengths, each with one trial that has no outcome."""
    root, rng = tmp_path_factory.mktemp("raw"), np.random.default_rng(0)
    for subject, run, length in (("01", "01", 40), ("01", "02", 31), ("02", "01", 35)):
        table = pd.DataFrame({"onset": 4.0 * np.arange(length), "duration": 1.5, "trial_type": "tone"})
        table["the outcome"] = np.where(table.index == 5, np.nan, rng.normal(0, 2, length).round(3))
        file = root / f"sub-{subject}/func/sub-{subject}_task-drift_run-{run}_events.tsv"
        file.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(file, sep="\t", na_rep="n/a", index=False)
    return root


def observe(data, m=0.3):
    return sp.observe(sp.observers.gaussian, data, rule=sp.rules.SMiLe(m), params=PARAMS, outputs=OUTPUTS)


@pytest.fixture(scope="module")
def trials(raw):
    return sp.read_trials(raw, {"x": "the outcome"})


@pytest.fixture(scope="module")
def result(trials):
    return observe(trials)


def test_files_mirror_their_sources(raw, result, tmp_path):
    sp.write_events(result, tmp_path)
    assert {name for name in contents(tmp_path) if name.endswith(".tsv")} == set(contents(raw))
    for name in contents(raw):
        source, (events, sidecar) = pd.read_csv(raw / name, sep="\t"), read(tmp_path / name)
        pd.testing.assert_frame_equal(events[list(source)], source, check_dtype=False)
        assert list(events)[:2] == ["onset", "duration"] and set(events) <= set(sidecar)
        # The first outcome meets the prior, so it is Normal with a variance of 3² + 1².
        assert_allclose(events.shannon[0], source["the outcome"][0] ** 2 / 20 + np.log(20 * np.pi) / 2)
        assert events.shannon.isna().tolist() == (source.index == 5).tolist()
    assert sidecar["shannon"]["Units"] == "nats" and "log P" in sidecar["shannon"]["Formula"]
    assert sidecar["Model"]["Rule"] == {"Name": "SMiLe", "Parameters": {"m": 0.3}}
    assert sidecar["Model"]["Observer"]["Parameters"] == PARAMS
    assert json.loads((tmp_path / "dataset_description.json").read_text())["DatasetType"] == "derivative"


def test_each_subject_has_their_own_fitted_value(trials, tmp_path):
    m = xr.DataArray([0.7, 0.05], {"subject": ["02", "01"]})
    fitted = observe(trials, m)
    report = sp.write_events(fitted, tmp_path)
    values = [read(tmp_path / file)[1]["Model"]["Rule"]["Parameters"]["m"] for file in report.file.values]
    assert values == [0.05, 0.05, 0.7]
    with pytest.raises(sp.InputError, match="needs the value of m"):
        sp.write_events(fitted.drop_vars("m"), tmp_path / "other")


def test_a_sweep_must_be_selected(trials, tmp_path):
    swept = observe(trials, [0.1, 2.0])
    with pytest.raises(sp.InputError, match=r"result\.sel\(m=0\.1\)"):
        sp.write_events(swept, tmp_path)
    with pytest.raises(sp.InputError, match="needs the value of m"):
        sp.write_events(swept.mean("m", keep_attrs=True), tmp_path)
    sp.write_events(swept.sel(m=2.0), tmp_path)
    assert read(tmp_path / FIRST)[1]["Model"]["Rule"]["Parameters"] == {"m": 2.0}


def test_a_belief_carried_across_runs_is_still_written_by_run(raw, tmp_path):
    sp.write_events(observe(sp.read_trials(raw, {"x": "the outcome"}, groups=["subject"])), tmp_path)
    second, _ = read(tmp_path / FIRST.replace("run-01", "run-02"))
    assert len(second) == 31 and second.prediction[0] != 0


def test_no_file_is_lost(raw, result, tmp_path):
    before = contents(raw)
    with pytest.raises(sp.InputError, match="never overwritten"):
        sp.write_events(result, raw, overwrite=True)
    assert contents(raw) == before

    sp.write_events(result, tmp_path)
    with pytest.raises(sp.InputError, match="overwrite=True"):
        sp.write_events(result, tmp_path)
    sp.write_events(result[["shannon"]], tmp_path, overwrite=True)
    assert "bayesian" not in read(tmp_path / FIRST)[0]

    edited = tmp_path / FIRST.replace("sub-01", "sub-02")
    edited.write_text(edited.read_text().replace("tone", "beep"))
    before = contents(tmp_path)
    with pytest.raises(sp.InputError, match="never overwritten"):
        sp.write_events(result, tmp_path, overwrite=True)
    sp.write_events(result, tmp_path, desc="smile")
    assert before.items() <= contents(tmp_path).items()
    assert (tmp_path / FIRST.replace("_events", "_desc-smile_events")).exists()


def test_collinearity(result, tmp_path):
    with pytest.warns(sp.CollinearityWarning, match="shannon and bayesian"):
        report = sp.write_events(result, tmp_path)
    events, sidecar = read(tmp_path / FIRST)
    measures = events[OUTPUTS].dropna()
    for name in OUTPUTS:
        design = np.c_[np.ones(len(measures)), measures.drop(columns=name)]
        residual = np.linalg.lstsq(design, measures[name])[1][0]
        factor = measures[name].var(ddof=0) * len(measures) / residual
        assert_allclose(
            [sidecar["Collinearity"]["VIF"][name], report.vif.sel(measure=name)[0]], factor, rtol=1e-4
        )
    assert_allclose(pd.DataFrame(sidecar["Collinearity"]["Correlation"]), np.corrcoef(measures.T), atol=1e-6)


def test_vectors_and_a_table_with_no_bids_in_it(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"who": np.repeat(["P_1", "P_2"], 30), "block": np.tile(np.repeat([1, 2], 15), 2)})
    table = table.assign(x=rng.choice(["high tone", "low"], 60), t=np.tile(np.arange(15.0), 4))
    trials = sp.read_trials(table, groups=["who", "block"])
    result = sp.observe(
        sp.observers.categorical, trials, params={"classes": 2}, outputs=["shannon", "prediction"]
    )
    options = {
        "onset": "t",
        "duration": 0,
        "subject": "who",
        "task": "tones",
        "run": "block",
        "datatype": "eeg",
    }
    for lacking, message in {
        "onset": "give onset=",
        "duration": "give duration=",
        "subject": "needs a subject",
        "task": "needs a task",
        "run": "run='block'",
    }.items():
        with pytest.raises(sp.InputError, match=message):
            sp.write_events(result, tmp_path, **options | {lacking: None})
    assert not contents(tmp_path)

    sp.write_events(result, tmp_path, **options)
    events, sidecar = read(tmp_path / "sub-P2/eeg/sub-P2_task-tones_run-1_events.tsv")
    counts = (table.x[30:45] == "low").cumsum().shift(fill_value=0).to_numpy()
    assert_allclose(events.prediction_low, (1 + counts) / (2 + np.arange(15)))
    assert "high tone" in sidecar["prediction_high_tone"]["Description"]
    assert sidecar["Collinearity"]["VIF"]["prediction_low"] == "inf"
    assert sidecar["Collinearity"]["VIF"]["shannon"] < 5


def test_one_sequence_to_one_file(result, tmp_path):
    one = result.sel(subject="01", run=1)
    sp.write_events(one, tmp_path / "mine.tsv", onset=one.onset - 2, duration=np.full(40, 0.5))
    events, _ = read(tmp_path / "mine.tsv")
    assert (events.onset == events.data_onset - 2).all() and (events.duration == 0.5).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda r: r.shannon, {}, "two brackets"),
        (lambda r: r.drop_attrs(), {}, "which observer and rule"),
        (lambda r: r, {"onset": [1, 2]}, r"shape \(2,\) for 40 trials"),
        (lambda r: r, {"onset": "trial_type"}, "not text"),
        (lambda r: r, {"onset": np.full(40, np.inf)}, "trial 0 has an infinite onset"),
        (lambda r: r, {"task": "go-nogo"}, "task='gonogo'"),
        (lambda r: r, {"onset": np.arange(40) % 20}, "trial 20 begins before"),
        (lambda r: r, {"duration": -1}, "negative"),
        (lambda r: r.assign_coords(subject=["a-1", "a_1"]), {}, "would share the BIDS label"),
        (lambda r: r.assign_coords(run=["early", "late"]), {}, "needs a whole number"),
    ],
)
def test_mistakes_write_nothing(result, tmp_path, change, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.write_events(change(result), tmp_path, **options)
    assert not contents(tmp_path)


LABELS = ["+reward", "-loss", "+", "'tis", "'+own", 'said "hi"', '"hi" twice', "=1+1", "@SUM(A1)", "a\tb\nc"]


@pytest.fixture(scope="module")
def awkward():
    onsets = [8, 0, np.nan, 4, 12, 16, 20, 24, 28, 32]
    table = pd.DataFrame({"onset": onsets, "x": np.arange(10.0), "reward": LABELS, "stim_file": "a.png"})
    return observe(sp.read_trials(table.assign(Description="text", response_time="slow")))


@pytest.mark.parametrize("task", ["reward", "go+nogo", "taskSwitch", "x"])
def test_labels_tasks_and_onsets_are_kept(awkward, tmp_path, task):
    [file] = sp.write_events(awkward, tmp_path, duration=0, subject="01", task=task).file.values
    assert Path(file).name == f"sub-01_task-{task}_events.tsv"
    events, _ = read(Path(file))
    order = [1, 2, 3, 0, 4, 5, 6, 7, 8, 9]
    assert_allclose(events.onset, [0, np.nan, 4, 8, 12, 16, 20, 24, 28, 32])
    assert_allclose(events.shannon, awkward.shannon[order])
    written = [*LABELS[:7], "'=1+1", "'@SUM(A1)", r"a\tb\nc"]
    assert events.reward.tolist() == [written[at] for at in order]
    assert sp.read_trials(file).reward.values[0].tolist() == events.reward.tolist()


def test_the_bids_validator_finds_no_error(result, awkward, tmp_path):
    sp.write_events(result, tmp_path)
    sp.write_events(result, tmp_path, desc="smile")
    sp.write_events(
        awkward, tmp_path, duration=0, subject="04", session="a", task="b", desc="c", datatype="func"
    )
    for datatype in ("func", "eeg", "meg", "ieeg", "nirs", "beh"):
        options = {"subject": "03", "task": "go+nogo", "run": 1, "datatype": datatype}
        sp.write_events(awkward, tmp_path, duration=np.nan, **options)
    sp.write_events(awkward, tmp_path, duration=0, desc="smile", **options)
    validator = shutil.which("bids-validator-deno", path=Path(sys.executable).parent)
    run = subprocess.run([validator, tmp_path, "--format", "json"], capture_output=True, check=False)
    report = json.loads(run.stdout)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []
    assert "EVENT_ONSET_ORDER" not in {issue["code"] for issue in report["issues"]["issues"]}
    assert {"01", "02", "03"} <= set(report["summary"]["subjects"])


def test_nilearn_builds_a_design_matrix(result, tmp_path):
    from nilearn.glm.first_level import make_first_level_design_matrix
    from scipy.stats import gamma

    sp.write_events(result, tmp_path)
    events = read(tmp_path / FIRST)[0].dropna(subset="bayesian")
    timing = events[["onset", "duration", "trial_type"]]
    modulator = timing.assign(trial_type="bayesian", modulation=events.bayesian - events.bayesian.mean())
    scans = np.arange(0, 170, 2.0)
    design = make_first_level_design_matrix(
        scans, pd.concat([timing.assign(modulation=1), modulator]), hrf_model="spm"
    )

    since = scans[:, None] - events.onset.to_numpy()
    response = sum(
        weight * (gamma.cdf(since, peak) - gamma.cdf(since - 1.5, peak))
        for peak, weight in ((6, 1), (16, -1 / 6))
    )
    assert {"tone", "bayesian"} <= set(design)
    assert np.corrcoef(design["bayesian"], response @ modulator.modulation)[0, 1] > 0.999


@pytest.mark.slow
def test_public_data(shared, tmp_path):
    helicopter, oddball = shared / "data/mcguire2014_helicopter", shared / "data/delorme2020_oddball"
    trials = sp.read_trials(helicopter, {"x": "current outcome", "noise": "outcome noise"})
    sp.write_events(
        sp.observe(sp.observers.gaussian, trials, params={"prior_mean": 150, "prior_sd": 100}), tmp_path / "h"
    )
    tones = {f"{tone}_with_reponse": tone for tone in ("noise", "oddball", "standard")}
    trials = sp.read_trials(oddball, {"x": "value"}, where={"trial_type": "stimulus"}, recode={"x": tones})
    sp.write_events(sp.observe(sp.observers.categorical, trials, params={"classes": 3}), tmp_path / "o")
    for root, written, count in ((helicopter, tmp_path / "h", 128), (oddball, tmp_path / "o", 39)):
        sources = list(root.rglob("sub-*_events.tsv"))
        assert len(sources) == count
        for file in sources:
            source = pd.read_csv(file, sep="\t").query("trial_type in ('dynamic', 'stimulus')")
            assert_allclose(
                read(written / file.relative_to(root))[0][["onset", "duration"]],
                source[["onset", "duration"]],
            )


def test_blocks_out_of_order_and_a_column_of_tasks_are_kept(tmp_path):
    source = tmp_path / "sub-01_task-switch_beh.tsv"
    source.write_text("onset\tblock\ttask\tx\n5\t2\tform\t1\n6\t2\thue\t2\n1\t1\thue\t4\n2\t1\tform\t5\n")
    params = {"prior_mean": 0, "prior_sd": 3, "noise": 1}
    result = sp.observe(sp.observers.gaussian, sp.read_trials(source), params=params, outputs="shannon")
    sp.write_events(result, tmp_path / "out", duration=0)
    events = read(tmp_path / "out/sub-01/beh/sub-01_task-switch_events.tsv")[0]
    assert events.onset.tolist() == [1, 2, 5, 6]
    assert events.task.tolist() == ["hue", "form", "form", "hue"]
