import subprocess
import sys
from pathlib import Path

import pytest

FILES = {
    "t.csv": "subject,outcome,tone\n1,1.5,hi\n1,2.5,lo\n1,900,hi\n",
    "syntax.py": "\ndef f(:\n",
    "fails.py": "import math\nmath.nothing\n",
    "models.py": "def helicopter(x=None):\n    pass\n",
    "broken.yaml": "a: [\n",
    "partial.yaml": "rule: {m: 1}\n",
}
TABLE = "dataset=table dataset.path=t.csv"
CUSTOM = "observer=custom observer.model="


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("observer=gausian", "Did you mean 'gaussian'?"),
        ("obsrver=gaussian", "Did you mean 'observer'?"),
        ("+sed=1", "Did you mean 'seed'?"),
        ("rule=null", "must be a string"),
        ("rule.rate=0.3", "It belongs to rule=delta."),
        ("rule.m=-1", "m must be a number, 0 or more"),
        ("rule.m=LogNormal(0,1)", "rule.m is a prior. To fit it, add job=fit."),
        ("rule.m=0.1,0.2", "rule.m=[0.1,0.2]"),
        ("rule.m=[0.1,", "Cannot read 'rule.m=[0.1,'"),
        ("rule.m=${nothing}", "'nothing' not found"),
        ("observer.nois=3", "Did you mean 'noise'?"),
        ("observer.noise=abc", "observer.noise must be a number"),
        ("observer.noise={fixd:[1]}", "{fixed:[...]}"),
        ("observer=gaussian_unknown_variance reference=flat dataset.trials=50", "Use reference=prior."),
        ("outputs=[shanon]", "Did you mean 'shannon'?"),
        ("seed=-1", "seed must be"),
        ("--bogus", "--bogus"),
        ("t.csv", "dataset.path=FILE"),
        ("dataset.path=t.csv", "It belongs to dataset=table."),
        ("dataset=table", "dataset.path needs a value"),
        ("dataset=table dataset.path=absent.csv hydra.run.dir=a/b/c", "absent.csv"),
        (TABLE, "dataset.columns.x=COLUMN"),
        (f"{TABLE} dataset.columns.x=outcom", "Did you mean 'outcome'?"),
        (f"{TABLE} dataset.colums.x=outcome", "Did you mean 'columns'?"),
        (f"{TABLE} dataset.columns.x=tone", "observer=categorical"),
        (f"{TABLE} dataset.columns.x=outcome observer=transitions", "901 classes"),
        (f"{TABLE} dataset.header=abc", "dataset.header must be"),
        (f"{CUSTOM}absent.py:f", "no file absent.py"),
        (f"{CUSTOM}syntax.py:f", "syntax.py, line 2"),
        (f"{CUSTOM}fails.py:f", "fails.py, line 2: AttributeError"),
        (f"{CUSTOM}models.py:helicoptr", "Did you mean 'helicopter'?"),
        (f"{CUSTOM}models.py:helicopter", "no observed site"),
        (f"{CUSTOM}models.py", "FILE.py:NAME"),
        ("hydra.run.dir=t.csv", "is a file"),
        ("broken.yaml", "Invalid YAML"),
        ("partial.yaml", "defaults: [main, _self_]"),
        ("engine.draws=4096", "It belongs to engine=particles."),
        ("engine=particles engine.draws=3", "draws must be a whole number"),
        ("engine=grid engine.tolerance=2.0", "tolerance must be"),
        ("device=tpu dataset.trials=50", "no TPU"),
        ("seed=[1,1]", "distinct"),
        ("rule.m=geomspace(0,1,5)", "positive ends"),
        ("rule.m=linspace(0,1,1)", "a count from 2"),
        ("job=observe dataset.trials=10000000000000", "640,000.0 GB"),
        ("job=diagnose job.trial=50 dataset.trials=50", "from -50 to 49"),
        ("job=diagnose rule.m=[1,2] dataset.trials=50", "several along 'm'"),
        ("-m rule.m=interval(0,1)", "linspace"),
        ("-m seed=range(0)", "no values"),
        ("-m rule=smile,smle", "Did you mean 'smile'?"),
        ("-m rule=smile,delta observer.nois=1,2 dataset.trials=50", "nois"),
        ("-m rule.m=-1,1", "m must be"),
        ("-m dataset.path=a.csv,b.csv", "It belongs to dataset=table."),
    ],
)
def test_one_line_and_no_litter(command, line, message):
    for name, text in FILES.items():
        Path(name).write_text(text)
    (error,) = command(line, succeeds=False).err.splitlines()
    assert error.startswith("error: ") and message in error
    assert {path.name for path in Path().iterdir()} == set(FILES)


def test_a_folder_that_was_there_stays(command):
    Path("empty").mkdir()
    command("rule.m=-1 hydra.run.dir=empty", succeeds=False)
    assert Path("empty").is_dir()


def test_the_process_exits_with_a_failure(tmp_path):
    words = [sys.executable, "-m", "surprise_ppl.experiments", "rule=smle"]
    finished = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert (finished.returncode, finished.stderr) == (
        1,
        "error: There is no rule 'smle'. Did you mean 'smile'?\n",
    )
