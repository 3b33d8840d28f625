"""Nothing is lost or overwritten: by a change, a failure, a kill, a full disk or a second command."""

import errno
import json
import time
from pathlib import Path

import pytest
import xarray as xr

import surprise_ppl as sp
from surprise_ppl.experiments import run, study, sweep

MODEL = """
import numpyro, numpyro.distributions as dist

def drift(x=None):
    from library.priors import START
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(START, 4.0)), 4.0), obs=x)
"""
# A job that does as it is told once it reaches the rule Delta.
JOB = """
import os, pathlib, time
from surprise_ppl.experiments.jobs import observe

def run(study, stream):
    if type(study.options["rule"]).__name__ == "Delta" and (order := os.environ.get("AT_DELTA")):
        exec(order)
    return observe.run(study, stream)
"""
RULES = "-m rule=smile,delta,bayes rule.m=0.1,1 seed=0,1 dataset.trials=50"
OWN_JOB = f"{RULES} job._target_=own_job.run hydra.sweep.dir=s"


def files_in(folder):
    return {
        file: (file.stat().st_mtime_ns, file.read_bytes())
        for file in Path(folder).rglob("*")
        if file.is_file()
    }


def done(out):
    return [line.split()[1] for line in out.splitlines() if line.startswith("done")]


def assert_as_in_one_go(command, folder):
    command(f"{RULES} hydra.sweep.dir=reference")
    xr.testing.assert_equal(sp.load(folder), sp.load("reference"))


def test_the_same_command_finds_its_folder_and_does_nothing_twice(command):
    assert len(done(command(RULES).out)) == 3
    (folder,) = Path("runs").iterdir()
    before, report = files_in(folder / "jobs"), (folder / "report.html").read_bytes()
    out = command("seed=0,1 dataset.trials=50 device=cpu -m rule=smile,delta,bayes rule.m=0.1,1").out
    assert not done(out) and "3 finished before" in out and list(Path("runs").iterdir()) == [folder]
    assert files_in(folder / "jobs") == before and (folder / "report.html").read_bytes() == report
    assert sorted(path.name for path in folder.iterdir()) == ["history", "jobs", "report.html", "summary.tsv"]


def test_each_change_is_noticed_and_the_earlier_results_stay(command, monkeypatch):
    Path("m.py").write_text(MODEL)
    Path("library").mkdir()
    Path("library/priors.py").write_text("START = 0.0")
    for name in "ab":
        Path(f"{name}.csv").write_text("x\n1.5\n2.5\n")
    line = "-m observer=custom observer.model=m.py:drift dataset=table dataset.path=a.csv,b.csv"
    line += " rule=bayes hydra.sweep.dir=s"
    a, b = done(command(line).out)
    before = files_in("s/jobs") | files_in("s/history")

    Path("b.csv").write_text("x\n1.5\n2.6\n")
    Path("a.csv").touch()
    assert done(command(line).out) == [b] and sp.load("s")[b].x[1] == 2.6
    Path("m.py").write_text(MODEL.replace("START, 4.0", "START + 1, 4.0"))
    assert done(command(line).out) == [a, b] and sp.load("s")[a].prediction[0] == 1
    Path("library/priors.py").write_text("START = 7.0")
    assert done(command(line).out) == [a, b]
    assert done(command(f"{line} units=bits").out) == [a, b]
    monkeypatch.setattr(sp, "__version__", "99")
    assert done(command(line).out) == [a, b]

    assert before.items() <= (files_in("s/jobs") | files_in("s/history")).items()
    assert sp.load(min(Path("s/history").iterdir()))[b].x[1] == 2.5


def test_data_that_change_while_a_job_waits_are_not_filed_under_the_old_hash(command, monkeypatch):
    Path("t.csv").write_text("x\n1.5\n2.5\n")
    prepare = sweep.prepare
    monkeypatch.setattr(sweep, "prepare", lambda s: Path("t.csv").write_text("x\n1.5\n9\n") and prepare(s))
    assert (
        "changed after the sweep began" in command("-m dataset=table dataset.path=t.csv", succeeds=False).err
    )


def test_failing_jobs_leave_the_rest(command, monkeypatch):
    Path("own_job.py").write_text(JOB)
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("AT_DELTA", "1 / 0")
    finished = command(f"{OWN_JOB} dataset=gaussian_jumps,table dataset.path=absent.csv", succeeds=False)
    assert len(done(finished.out)) == 2 and "4 of 6 jobs failed" in finished.err.splitlines()[-1]
    assert "dataset=gaussian_jumps,rule=delta: ZeroDivisionError" in finished.err
    assert all(cause in Path("s/report.html").read_text() for cause in ("absent.csv", "ZeroDivisionError"))
    assert "own_job.py" in next(Path("s").rglob("tracebacks.txt")).read_text()
    with pytest.warns(UserWarning, match="have not finished"):
        tree = sp.load("s")
    assert len(tree.children) == 2 and len(tree.attrs["missing"]) == 4
    monkeypatch.delenv("AT_DELTA")
    assert done(command(OWN_JOB).out) == ["rule=delta"]


def test_a_job_keeps_its_finished_seeds_when_the_disk_fills(command, monkeypatch):
    monkeypatch.setattr(study, "PART_UPDATES", 50)
    seen, summarise = [], study.summarise

    def filling(model, data, **options):
        seen.append(data.seed.item())
        if len(seen) == 3:
            raise OSError(errno.ENOSPC, "")
        return summarise(model, data, **options)

    monkeypatch.setattr(study, "summarise", filling)
    line = "-m job=summarise seed=range(4) dataset.trials=50 hydra.sweep.dir=s"
    assert "No space left on device. Make room" in command(line, succeeds=False).err
    command(line)
    assert seen == [0, 1, 2, 2, 3] and sp.load("s")["all"].seed.values.tolist() == [0, 1, 2, 3]


def test_a_job_that_cannot_write_its_last_file_is_not_finished(command, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "")

    with monkeypatch.context() as patches:
        patches.setattr(run, "write_table", full)
        command(f"{RULES} hydra.sweep.dir=s", succeeds=False)
    assert not list(Path("s").rglob("*.nc"))
    assert len(done(command(f"{RULES} hydra.sweep.dir=s").out)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["false", "true"])
def test_the_system_refuses_a_write_midway(start, command, stream):
    limit = "import resource, sys; sys.dont_write_bytecode = True\n"
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2)"
    line = f"-m rule=bayes dataset.trials=50,20000 job.stream={stream} hydra.sweep.dir=s"
    process = start(line, before=limit, JAX_ENABLE_COMPILATION_CACHE="0")
    out, err = process.communicate()
    assert (process.returncode, done(out)) == (1, ["dataset.trials=50"]), err
    assert len(err.splitlines()) == 2 and "Cannot write the results: File too large" in err
    assert done(command(line).out) == ["dataset.trials=20000"]


@pytest.mark.costly
def test_a_killed_sweep_resumes(start, command, monkeypatch, caches):
    Path("own_job.py").write_text(JOB)
    process = start(OWN_JOB, AT_DELTA="pathlib.Path('reached').touch(); time.sleep(600)")
    while not Path("reached").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    process.kill()
    process.wait()
    before = files_in("s/jobs")
    assert before and list((caches / "surprise-ppl").iterdir())
    monkeypatch.syspath_prepend(".")
    assert done(command(OWN_JOB).out) == ["rule=bayes", "rule=delta"]
    assert before.items() < files_in("s/jobs").items() and not Path("s/.unfinished").exists()
    assert_as_in_one_go(command, "s")


def test_of_two_commands_at_once_the_first_to_finish_a_job_keeps_it(start, command, monkeypatch):
    Path("own_job.py").write_text(JOB)
    waiting = "pathlib.Path('reached').touch()\nwhile not os.path.exists('go'): time.sleep(0.05)"
    slower = start(OWN_JOB, AT_DELTA=waiting)
    while not Path("reached").exists():
        assert slower.poll() is None, slower.communicate()
        time.sleep(0.05)
    monkeypatch.syspath_prepend(".")
    command(OWN_JOB)
    before = files_in("s/jobs")
    Path("go").touch()
    assert (slower.communicate()[1], slower.returncode) == ("", 0)
    assert files_in("s/jobs") == before and not Path("s/.unfinished").exists()


@pytest.mark.parametrize(
    ("launcher", "rules"),
    [
        ("hydra/launcher=parallel hydra.launcher.n_jobs=2", "smile"),
        ("hydra/launcher=submitit_local", "smile"),
        pytest.param("hydra/launcher=joblib", "smile,delta,bayes", marks=pytest.mark.slow),
        pytest.param("hydra/launcher=submitit_local", "smile,delta,bayes", marks=pytest.mark.slow),
    ],
)
@pytest.mark.costly
def test_the_launcher_has_no_say(start, command, launcher, rules):
    process = start(f"{RULES.replace('smile,delta,bayes', rules)} {launcher} hydra.sweep.dir=s")
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert f"{len(rules.split(','))} finished before" in command(f"{RULES} hydra.sweep.dir=s").out
    assert_as_in_one_go(command, "s")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["parallel hydra.launcher.n_jobs=2", "submitit_local"])
def test_a_worker_that_dies_is_one_failure(start, launcher):
    Path("own_job.py").write_text(JOB)
    process = start(f"{OWN_JOB} hydra/launcher={launcher}", AT_DELTA="os._exit(9)", PYTHONPATH=".")
    err = process.communicate()[1]
    assert process.returncode == 1 and "rule=delta: The launcher stopped" in err and "1 of 3 jobs" in err


@pytest.mark.parametrize("launcher", ["slurm", "slurm_gpu"])
def test_the_slurm_configs_compose(command, launcher):
    out = command(f"hydra/launcher={launcher} --cfg hydra -p hydra.launcher").out
    assert "SlurmLauncher" in out and "cpus_per_task: 4" in out
    assert ("gpus_per_node: 1" in out) == (launcher == "slurm_gpu")


def test_a_newer_format_is_refused(command):
    command("-m dataset.trials=50 hydra.sweep.dir=s")
    (index,) = Path("s").rglob("sweep.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}))
    with pytest.raises(sp.InputError, match="format version 2"):
        sp.load("s")
