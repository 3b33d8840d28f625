"""A sweep's job is another exactly when what it would compute is."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from numpy.testing import assert_allclose
from omegaconf import OmegaConf
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.experiments.config import CONF, HYDRA_SETTINGS, as_override
from surprise_ppl.experiments.fingerprint import fingerprint
from surprise_ppl.experiments.loading import forget_local_modules
from surprise_ppl.experiments.prepare import prepare

# Each function reads its own number from a file whenever it is called.
OWN = """
import dataclasses, json, pathlib
import jax, jax.numpy as jnp, numpy as np, numpyro, numpyro.distributions as dist
import surprise_ppl as sp

def number(name):
    return json.loads(pathlib.Path("numbers.json").read_text())[name]

def observe(x, noise):
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 4.0)), noise), obs=x)

def plain(x=None):
    observe(x, number("plain"))

def table(x=None):
    noises = np.ones(5000)
    noises[2500] = number("table")
    observe(x, jnp.asarray(noises)[2500])

def branch(x=None):
    observe(x, jax.lax.cond(x > 0, lambda: jax.nn.softplus(number("branch")), lambda: 1.0))

def drawn(x=None):
    observe(x, 1 + jax.random.uniform(KEY))

KEY = jax.random.key(int(number("drawn")))

def kind(x=None):
    noise = dist.Laplace if number("kind") > 3 else dist.Cauchy
    numpyro.sample("x", noise(numpyro.sample("mean", dist.Normal(0.0, 4.0)), 1.0), obs=x)

def variant(x=None, name="usual"):
    observe(x, 1.0 if name == "usual" else number("variant"))

def response(prediction, gain):
    return dist.Normal(prediction, gain * number("response"))

def readout(mean_mean_before):
    return number("readout") * mean_mean_before

def environment(response):
    return {"x": numpyro.sample("x", dist.Normal(response, number("environment")))}

def task(seed):
    data = sp.tasks.gaussian_jumps(5, seed=seed)
    return data.assign(x=data.x + number("task") * (data.seed == 1))

@dataclasses.dataclass(frozen=True)
class Slower(sp.rules.Delta):
    def learn(self, encounter):
        return sp.rules.Delta(self.rate / number("rule")).learn(encounter)

@dataclasses.dataclass(frozen=True)
class Rival(sp.rules.Delta):
    def learn(self, encounter):
        return sp.rules.Delta(self.rate / number("rival")).learn(encounter)
"""
TABLE = "dataset=table dataset.path=t.csv observer.noise=1"
FIT = f"{TABLE} rule=delta rule.rate=Beta(2,2)"
CUSTOM = "dataset.trials=5 rule=bayes observer=custom observer.model=own.py:"
LINES = {
    **{name: CUSTOM + name for name in ("plain", "table", "branch", "drawn", "kind")},
    "variant": f"{CUSTOM}variant job=compare job.models=[smile,{{rule:delta,observer:{{name:other}}}}]",
    "response": f"{FIT} job=fit job.response.kind=own.py:response job.response.gain=LogNormal(0,1)",
    "readout": f"{FIT} job=compare job.models=[{{rule:delta,response:{{readout:'own.py:readout'}}}}]",
    "environment": f"{FIT} job=recover job.response.noise=1 job.environment=own.py:environment",
    "rule": "dataset.trials=5 rule=delta rule._target_=own.py:Slower",
    "rival": f"{FIT} job=compare job.response.noise=1 job.models=[delta,own.py:Rival]",
    "task": "seed=[0,1] dataset._target_=own.task ~dataset.trials ~dataset.hazard ~dataset.noise "
    "~dataset.low ~dataset.high observer.noise=1 observer.prior_mean=0 observer.prior_sd=1",
}


def settings_of(line):
    ConfigStore.instance().store(HYDRA_SETTINGS, {}, replace=True)
    with initialize_config_dir(str(CONF)):
        config = compose("main", [as_override(word, False) for word in line.split()])
    return OmegaConf.to_container(config, resolve=True)


def key_of(line):
    forget_local_modules()
    return fingerprint(prepare(settings_of(line)))


def write_numbers(**changes):
    Path("numbers.json").write_text(json.dumps(dict.fromkeys(LINES, 3.0) | changes))


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    Path("t.csv").write_text("x,response\n1.5,0.2\n2.5,1.1\n0.5,1.9\n3.5,1.2\n")
    write_numbers()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("readout", "environment", "rival")))
        for name in LINES
    ],
)
def test_what_a_function_reads_has_a_say_and_nothing_else_in_its_files_does(own, name):
    first = key_of(LINES[name])
    Path("own.py").write_text(f"# A remark.\n{OWN}")
    write_numbers(**{other: 5.0 for other in LINES if other != name})
    assert key_of(LINES[name]) == first
    write_numbers(**{name: 4.0 if name == "drawn" else 3.0 + 1e-12})
    assert key_of(LINES[name]) != first


@pytest.mark.slow
def test_every_kind_of_job_has_the_same_key_in_another_process(own):
    lines = [*LINES.values(), f"{LINES['rule']} observer=student_t", "dataset.trials=5 observer=von_mises"]
    lines[-1] += " observer.period=100 observer.concentration=2 engine=particles"
    script = "import sys\nfrom tests.experiments.test_fingerprint import key_of\n"
    script += "print(*map(key_of, sys.argv[1:]))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(CONF.parent)}
    words = [sys.executable, "-P", "-c", script, *reversed(lines)]
    keys = subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stdout.split()
    assert keys[::-1] == list(map(key_of, lines))


def test_a_callback_is_known_by_its_source(own):
    source = """
def called(x=None):
    observe(x, jax.pure_callback(lambda: np.float64(NOISE), jax.ShapeDtypeStruct((), float)))
"""
    keys = []
    for noise in ("1", "1", "2"):
        Path("own.py").write_text(OWN + source.replace("NOISE", noise))
        keys.append(key_of(f"{CUSTOM}called"))
    assert keys[0] == keys[1] != keys[2]


def test_a_film_is_known_by_its_content(own):
    keys = []
    for content in (b"one", b"one", b"two"):
        Path("film.mp4").write_bytes(content)
        os.utime("film.mp4", (len(keys) % 2,) * 2)
        keys.append(key_of("job=video job.path=film.mp4"))
    assert keys[0] == keys[1] != keys[2]


def test_a_sweep_follows_the_order_of_categories(command):
    line = "-m observer=categorical observer.concentration={fixed:[1,5]} rule=bayes dataset=table "
    for order, probability in ((["a", "b"], 1 / 6), (["b", "a"], 5 / 6)):
        pd.DataFrame({"x": pd.Categorical(["a", "b"], order)}).to_parquet("t.parquet")
        command(f"{line} dataset.path=t.parquet hydra.sweep.dir=s")
        assert_allclose(sp.load("s")["all"].shannon[0], -np.log(probability))


def test_a_sweep_follows_a_module_of_the_observers_package(command):
    Path("lab").mkdir()
    Path("lab/models.py").write_text(
        "import importlib, numpyro, numpyro.distributions as dist\n"
        "NOISE = importlib.import_module('lab.constants').NOISE\n"
        "def f(x=None):\n"
        "    numpyro.sample('x', dist.Normal(numpyro.sample('m', dist.Normal(0.0, 4.0)), NOISE), obs=x)\n"
    )
    Path("t.csv").write_text("x\n1.5\n")
    line = "-m observer=custom observer.model=lab.models:f rule=bayes dataset=table dataset.path=t.csv"
    for noise in (3.0, 100.0):
        Path("lab/constants.py").write_text(f"NOISE = {noise}")
        command(f"{line} hydra.sweep.dir=s")
        assert_allclose(sp.load("s")["all"].shannon, -stats.norm(0, np.hypot(4, noise)).logpdf(1.5))


@pytest.mark.slow
def test_a_sweep_of_fits_follows_its_response_model(own, command):
    line = shlex.join(["-m", *LINES["response"].split(), "job.sampler.method=map", "hydra.sweep.dir=s"])
    gains = []
    for number in (3.0, 30.0):
        write_numbers(response=number)
        assert "finished before" not in command(line).out
        gains.append(sp.load("s")["all/estimates"]["gain"].item())
    assert gains[1] < gains[0] / 2 and "1 finished before" in command(line).out
