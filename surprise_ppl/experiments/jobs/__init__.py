"""The built-in jobs. Each takes a Study or a Workplace and its own settings, and returns an Outcome.

Configs, including those saved in run folders, name a job as `surprise_ppl.experiments.jobs.NAME.run`. That
stands for the function `run_NAME` in one of the modules here, which is imported only when it is needed.
"""

from importlib import import_module
from types import SimpleNamespace

_JOBS = {
    "observing": ("observe", "summarise", "against_delta", "diagnose"),
    "fitting": ("fit", "compare", "recover"),
    "vision": ("video", "gaze"),
    "papers": ("gaussian", "maze", "volatile"),
}


def __getattr__(name: str) -> SimpleNamespace:
    for module, jobs in _JOBS.items():
        if name in jobs:
            return SimpleNamespace(run=getattr(import_module(f"{__name__}.{module}"), f"run_{name}"))
    raise AttributeError(f"there is no built-in job {name!r}")
