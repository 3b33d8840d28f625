"""The files that the manual's examples take for granted, and a page's examples as one script."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd

import surprise_ppl as sp

BLOCK = re.compile(r'^```(python|sh)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
PUBLIC = {
    "ds003772": "mcguire2014_helicopter",
    "ds003061": "delorme2020_oddball",
    "ds003458": "cavanagh2015_bandit",
}
SUBJECTS = 4
# Commands that take minutes run on less, with these settings in place of the page's own.
SHORTER = {
    "experiment=gaussian": "job.trials=2000 job.seeds=3 job.tuning_seeds=2 job.rates=10",
    "experiment=maze": "job.trials=2000 job.seeds=3 job.tuning_seeds=2 job.em.memory=[100]",
    "experiment=volatile": "job.trials=200 job.seeds=2 job.hazards=[0.02] job.components=[5]",
    "observer=gaussian,student_t": "dataset.trials=20",
}
HELICOPTER = """
import numpyro, numpyro.distributions as dist

def helicopter(x=None, noise=10.0):
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 20.0)), noise), obs=x)
"""


def script_of(page, folder):
    """A block with a title is written to that file. A command that needs a cluster is left out."""
    lines = ["from surprise_ppl.experiments.cli import main as _command"]
    for language, name, code in BLOCK.findall(page):
        if name:
            (folder / name).write_text(code, encoding="utf-8")
        elif language == "python":
            lines.append(code)
        else:
            commands = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())
            lines += [
                f"assert _command({_shortened(words[1:])}) == 0"
                for words in commands
                if words[:1] == ["surprise-ppl"] and "hydra/launcher=slurm" not in words
            ]
    return "\n".join(lines)


def _shortened(words):
    changes = [change for word in words for change in SHORTER.get(word, "").split()]
    replaced = {change.partition("=")[0] for change in changes}
    return [word for word in words if word.partition("=")[0] not in replaced] + changes


def set_stage(script, folder, find_shared):
    (folder / "models.py").write_text(HELICOPTER)
    rows = pd.MultiIndex.from_product([["02", "03"], [1, 2], range(100)], names=["subject", "run", "number"])
    table = pd.DataFrame({"outcome": np.random.default_rng(0).normal(size=len(rows))}, rows)
    table.to_csv(folder / "trials.csv")
    for name, source in PUBLIC.items():
        if name in script:
            (folder / name).mkdir()
            for subject in sorted((find_shared() / "data" / source).glob("sub-*"))[:SUBJECTS]:
                shutil.copytree(subject, folder / name / subject.name, copy_function=shutil.copyfile)
            for file in (find_shared() / "data" / source).glob("participants.*"):
                shutil.copyfile(file, folder / name / file.name)
    if "film.mp4" in script:
        _write_film(folder / "film.mp4")
    if "job.clips=videos" in script:
        _write_gaze_study(folder)


def _write_film(path):
    film = sp.vision.demo_clip()[:75]
    sp.vision.write_overlay(film, sp.vision.surprise_maps(film, "frame_difference"), path)


def _write_gaze_study(folder):
    rng = np.random.default_rng(0)
    for part in ("videos", "gaze"):
        (folder / part).mkdir()
    _write_film(folder / "videos" / "a.mp4")
    shutil.copy(folder / "videos" / "a.mp4", folder / "videos" / "b.mp4")
    _, height, width, _ = sp.vision.demo_clip().shape
    for clip in "ab":
        times = pd.MultiIndex.from_product([["p1", "p2", "p3"], np.arange(7) / 3], names=["observer", "time"])
        places = rng.uniform(0, [width, height], (len(times), 2))
        pd.DataFrame(places, times, ["x", "y"]).to_csv(folder / "gaze" / f"{clip}.csv")
