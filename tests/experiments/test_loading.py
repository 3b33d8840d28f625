"""Code that a config names: the user's own, and the built-in targets of the first release."""

import pkgutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp

RELEASED_TARGETS = {
    "data": "read_trials",
    "experiments.folders": "FolderGuard",
    "experiments.jobs": "against_delta.run compare.run diagnose.run fit.run gaussian.run gaze.run maze.run "
    "observe.run recover.run summarise.run video.run volatile.run",
    "rules": "Bayes ChangePoint Delta Leaky ReducedBayes SMiLe VariationalSMiLe",
    "tasks": "gaussian_jumps maze oddball roving volatile_categorical volatile_gaussian",
}
RULES = """
import dataclasses
import surprise_ppl as sp
from shares import SHARE

@dataclasses.dataclass(frozen=True)
class Slower(sp.rules.Delta):
    def learn(self, trial):
        return sp.rules.Delta(self.rate * SHARE).learn(trial)
"""
MODEL = """
import numpyro, numpyro.distributions as dist

def level(x=None):
    from widths import SD
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, SD)), SD), obs=x)
"""
X = [1.5, 2.5, 0.5, 3.5]
TABLE = "dataset=table dataset.path=t.csv"
STUDY = f"{TABLE} observer=models/own.py:level"


def delta_rule(rate):
    return [sum(rate * (1 - rate) ** (t - k) * X[k] for k in range(t + 1)) for t in range(len(X))]


@pytest.fixture
def own(command):
    """A rule and a model in different folders, each with a module beside it."""
    files = {"lab/rules.py": RULES, "lab/shares.py": "SHARE = 0.5", "models/own.py": MODEL}
    files |= {"models/widths.py": "SD = 2.0", "t.csv": "\n".join(map(str, ["x", *X]))}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def test_every_target_of_the_first_release_can_be_imported():
    for module, names in RELEASED_TARGETS.items():
        for name in names.split():
            assert callable(pkgutil.resolve_name(f"surprise_ppl.{module}.{name}"))


def test_a_config_saved_by_the_first_release_runs_again(command):
    formats = Path(__file__).parents[1] / "formats"
    (saved,) = formats.glob("sweep_1/jobs/*leaky*/config.yaml")
    command(f"{saved} dataset.path={formats / 'tones.csv'} hydra.run.dir=r")
    assert_allclose(sp.load("r")["shannon"], sp.load(saved.parent)["shannon"])


@pytest.mark.parametrize("key", ["rule", "rule._target_", "rule=custom rule._target_"])
def test_a_users_rule_runs_and_its_saved_config_holds_from_any_folder(command, own, monkeypatch, key):
    command(f"{STUDY} {key}=lab/rules.py:Slower rule.rate=0.6 hydra.run.dir=r")
    assert_allclose(sp.load("r")["mean_mean"], delta_rule(0.3))
    monkeypatch.chdir("r")
    command("config.yaml rule.rate=0.2 hydra.run.dir=again")
    assert_allclose(sp.load("again")["mean_mean"], delta_rule(0.1))


def test_a_users_rule_is_swept_beside_built_in_ones(command, own):
    line = f"-m {STUDY} rule=smile,lab/rules.py:Slower rule.m=0.1 rule.rate=0.2,0.6 hydra.sweep.dir=s"
    for share, before in ((0.5, ""), (0.25, ", 1 finished before")):
        Path("lab/shares.py").write_text(f"SHARE = {share}")
        assert f"2 jobs in s{before}\n" in command(line).out
        sweep = sp.load("s")
        assert_allclose(sweep["rule=custom"]["mean_mean"], [delta_rule(share * rate) for rate in (0.2, 0.6)])
        assert sweep["rule=smile"]["mean_mean"].dims == ("trial",)


@pytest.mark.slow
def test_a_users_rule_is_fitted(command, own):
    pd.DataFrame({"x": X, "response": delta_rule(0.35)}).to_csv("t.csv", index=False)
    job = "job=fit job.response.noise=0.01 job.response.timing=after job.sampler.method=map job.pooling=none"
    command(f"{STUDY} {job} rule=lab/rules.py:Slower rule.rate=Uniform(0,1) hydra.run.dir=r")
    assert sp.load("r")["estimates"]["rate"].item() == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rule=lab/rules.py:Slow", "Did you mean 'Slower'?"),
        ("rule=lab/absent.py:Slower", "there is no file lab/absent.py"),
        ("rule=lab/rules.py:Slower", "missing a required argument: 'rate'"),
        ("rule=lab/rules.py:Slower rule.rate=1 rule.m=1", "rule.m is not a setting"),
        ("rule=builtins:object", "builtins:object is not a rule"),
        ("rule=custom", "rule._target_ needs a value"),
        ("outputs=[shannon,lab/rules.py:absent]", "has no function or class 'absent'"),
    ],
)
def test_mistakes_in_naming_code(command, own, setting, message):
    assert message in command(f"{TABLE} {setting}", succeeds=False).err


LEARNER = """
import dataclasses
import jax.numpy as jnp
import surprise_ppl as sp
from shares import SHARE

@dataclasses.dataclass(frozen=True)
class Tracker(sp.Learner):
    rate: sp.Parameter = sp.between(0, 1)
    copies: int = 1

    def init(self, start=0.0):
        return jnp.full(self.copies, start)

    def predict(self, level):
        return level, {"prediction": level.mean()}

    def update(self, level, x):
        new = level + SHARE * self.rate * (x - level)
        return new, {"level": new.mean(), "shannon": ((x - level.mean()) ** 2 + jnp.log(2 * jnp.pi)) / 2}

def scaled(level):
    return 2 * level
"""
TRACKER = f"{TABLE} observer=lab/learner.py:Tracker"


@pytest.fixture
def learner(own):
    Path("lab/learner.py").write_text(LEARNER)


def test_a_learner_and_a_measure_are_swept_and_run_again_once_they_change(command, learner):
    axes = "observer.rate=0.2,0.6 observer.copies=1,2 outputs=[lab/learner.py:scaled]"
    for factor, share, before in ((2, 0.5, ""), (2, 0.5, ", 2 finished before"), (3, 0.5, ""), (3, 0.25, "")):
        Path("lab/learner.py").write_text(LEARNER.replace("2 * level", f"{factor} * level  # {before}"))
        Path("lab/shares.py").write_text(f"SHARE = {share}")
        assert f"2 jobs in s{before}\n" in command(f"-m {TRACKER} {axes} hydra.sweep.dir=s").out
        found = sp.load("s")["observer.copies=2"]["scaled"] / factor
        assert_allclose(found, [delta_rule(share * rate) for rate in (0.2, 0.6)])


def test_a_learner_runs_once_beside_rules_and_shares_their_leaderboard(command, learner):
    line = f"-m {TRACKER},gaussian observer.rate=0.4 rule=bayes,smile hydra.sweep.dir=s"
    printed = command(line).out
    assert "3 jobs in s\n" in printed
    assert printed.count("Mean log predictive density of x") == 1
    assert "Tracker" in Path("s/report.html").read_text()
    assert_allclose(sp.load("s")["observer=custom"]["level"], delta_rule(0.2))


def test_a_built_in_learner_without_surprise_has_its_errors_summarised(command, own):
    command(f"-m {TABLE} observer=rescorla_wagner observer.initial=0 observer.rate=0.2,0.6 hydra.sweep.dir=s")
    errors = [(sum(X) - sum(delta_rule(rate)[:-1])) / len(X) for rate in (0.2, 0.6)]
    assert_allclose(pd.read_csv("s/summary.tsv", sep="\t")["prediction_error"], errors)


def test_a_binary_learner_shares_the_leaderboard_of_probabilities(command):
    Path("t.csv").write_text("x\n1\n0\n1\n1")
    printed = command(f"-m {TABLE} observer=bernoulli,hgf rule=bayes hydra.sweep.dir=s").out
    assert printed.count("Mean log predictive") == printed.count("predictive probability of x") == 1
    assert "HGF" in printed


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("", "add observer.rate="),
        ("observer.rate=2", "from 0 to 1"),
        ("observer.rate=1 observer.rat=1", "Did you mean 'rate'"),
        ("observer.rate=1 rule=smile", "rule=smile has no effect on a learner"),
        ("observer.rate=1 rule.m=0.1,1 -m", "has no effect on a learner"),
        ("observer.rate=1 job=diagnose", "a learner holds none"),
    ],
)
def test_mistakes_with_a_learner(command, learner, setting, message):
    assert message in command(f"{TRACKER} {setting}", succeeds=False).err


@pytest.mark.slow
def test_a_learner_is_fitted_and_compared_with_a_rule(command, learner):
    pd.DataFrame({"x": X, "response": delta_rule(0.35)}).to_csv("t.csv", index=False)
    job = "job.response.noise=0.01 job.response.timing=after job.sampler.method=map job.pooling=none"
    command(f"{TRACKER} job=fit {job} observer.rate=Uniform(0,1) hydra.run.dir=r", figures=True)
    assert sp.fitted(sp.load("r"))["params"] == {"rate": pytest.approx(0.7, abs=0.01), "copies": 1}
    command(f"-m {STUDY} job=compare {job} job.models=[bayes,lab/learner.py:Tracker] hydra.sweep.dir=c")
    assert sp.load("c")["all"]["model"].values.tolist() == ["Tracker", "Bayes"]
