"""The command's wall times, each in a new process: `python -m benchmarks.command`."""

import os
import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import surprise_ppl as sp
from benchmarks.timing import machine, print_header, print_row, timed

VALUES = [float(f"{m:.4g}") for m in np.geomspace(0.001, 10, 200)]
SWEEP = ["-m", "dataset.trials=1000", f"rule.m={','.join(map(str, VALUES))}"]
ONE_VALUE = ["-m", "dataset.trials=1000", "rule.m=0.1"]
# A figure for each of 200 jobs would take minutes, so neither side of that comparison draws or tabulates.
RESULTS_ONLY = ["save.figures=false", "save.trials=false"]


class Command:
    """With caches of its own, for compiled programs and for Python's bytecode, which start empty."""

    def __init__(self, folder):
        self.folder, self._numbers = Path(folder), count()
        self._environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled",
            "PYTHONPYCACHEPREFIX": f"{folder}/bytecode",
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def __call__(self, *words):
        """Returns the new folder that holds the results."""
        results = self.folder / str(next(self._numbers))
        place = f"hydra.{'sweep' if '-m' in words else 'run'}.dir={results}"
        line = [sys.executable, "-m", "surprise_ppl.experiments", *words, place]
        subprocess.run(line, cwd=self.folder, env=self._environment, stdout=subprocess.DEVNULL, check=True)
        return results

    def warm_times(self, *lines):
        """The best of three after a first run. The lines take turns, so a change in load is shared."""
        rounds = [[timed(partial(self, *words))[0] for words in lines] for _ in range(4)]
        return np.min(rounds[1:], axis=0)


def main():
    with TemporaryDirectory() as folder:
        command = Command(folder)
        print_header("command", "wall time", "ratio", "target")
        usage, default = command.warm_times(["--help"], [])
        print_row("`surprise-ppl --help`", f"{usage:.2f} s", "", "about 1 s")
        print_row("`surprise-ppl`, with warm caches", f"{default:.1f} s", "", "about 5 s")

        one, many = command.warm_times(ONE_VALUE, SWEEP)
        print_row("`-m`, one value of m on 1,000 trials", f"{one:.1f} s", "", "")
        print_row("`-m`, 200 values", f"{many:.1f} s", f"{many / one:.2f}× one value", "at most 1.5×")

        fused, fused_results = timed(lambda: command(*SWEEP, *RESULTS_ONLY))
        plain, plain_results = timed(lambda: command(*SWEEP, *RESULTS_ONLY, "hydra/sweeper=basic"))
        last = sp.load(fused_results)["all"]["shannon"].sel(m=VALUES[-1])
        np.testing.assert_allclose(sp.load(plain_results / str(len(VALUES) - 1))["shannon"], last, rtol=1e-9)
        print_row("the same, with no figures or trials.tsv", f"{fused:.1f} s", "", "")
        print_row(
            "that by plain Hydra multirun", f"{plain:.1f} s", f"{plain / fused:.1f}× as long", "at least 10×"
        )


if __name__ == "__main__":
    print(machine())
    main()
