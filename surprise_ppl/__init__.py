"""Surprise and surprise-driven learning for observers written in NumPyro."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from surprise_ppl import engines, learners, observers, plot, responses, rules, tasks, vision
    from surprise_ppl.data import read_trials
    from surprise_ppl.data.events import write_events
    from surprise_ppl.data.sidecars import CollinearityWarning
    from surprise_ppl.drivers.observe import observe, summarise
    from surprise_ppl.drivers.request import fixed
    from surprise_ppl.drivers.stream import Stream
    from surprise_ppl.drivers.trajectory import trajectory
    from surprise_ppl.engines.interface import Blend, Forgetting
    from surprise_ppl.errors import InputError
    from surprise_ppl.experiments.results import load
    from surprise_ppl.fitting.compare import compare, select_models
    from surprise_ppl.fitting.fit import fit, fitted
    from surprise_ppl.fitting.model_checks import learning_rates, recover
    from surprise_ppl.fitting.signals import cluster_test, pattern_averages, regress
    from surprise_ppl.fitting.simulate import simulate
    from surprise_ppl.learner import Learner, Parameter, between
    from surprise_ppl.measures import Beliefs, measure
    from surprise_ppl.model.states import local, state
    from surprise_ppl.responses.base import lagged
    from surprise_ppl.rules import Rule
    from surprise_ppl.sampling.beliefs import belief_draws, check_engine
    from surprise_ppl.sampling.nuts import DrawsWarning
    from surprise_ppl.sampling.surprise import surprise

# Each name is imported on first use, so that the command can answer --help without loading JAX.
_SUBPACKAGES = ("engines", "learners", "observers", "plot", "responses", "rules", "tasks", "vision")
_HOMES = {
    "Beliefs": "measures",
    "Blend": "engines.interface",
    "Forgetting": "engines.interface",
    "Learner": "learner",
    "Parameter": "learner",
    "Rule": "rules",
    "between": "learner",
    "measure": "measures",
    "CollinearityWarning": "data.sidecars",
    "DrawsWarning": "sampling.nuts",
    "InputError": "errors",
    "Stream": "drivers.stream",
    "belief_draws": "sampling.beliefs",
    "check_engine": "sampling.beliefs",
    "cluster_test": "fitting.signals",
    "compare": "fitting.compare",
    "fit": "fitting.fit",
    "fitted": "fitting.fit",
    "fixed": "drivers.request",
    "lagged": "responses.base",
    "learning_rates": "fitting.model_checks",
    "load": "experiments.results",
    "local": "model.states",
    "observe": "drivers.observe",
    "pattern_averages": "fitting.signals",
    "read_trials": "data",
    "recover": "fitting.model_checks",
    "regress": "fitting.signals",
    "select_models": "fitting.compare",
    "simulate": "fitting.simulate",
    "state": "model.states",
    "surprise": "sampling.surprise",
    "summarise": "drivers.observe",
    "trajectory": "drivers.trajectory",
    "write_events": "data.events",
}

__all__ = [
    "Beliefs",
    "Blend",
    "CollinearityWarning",
    "DrawsWarning",
    "Forgetting",
    "InputError",
    "Learner",
    "Parameter",
    "Rule",
    "Stream",
    "belief_draws",
    "between",
    "check_engine",
    "cluster_test",
    "compare",
    "engines",
    "fit",
    "fitted",
    "fixed",
    "lagged",
    "learners",
    "learning_rates",
    "load",
    "local",
    "measure",
    "observe",
    "observers",
    "pattern_averages",
    "plot",
    "read_trials",
    "recover",
    "regress",
    "responses",
    "rules",
    "select_models",
    "simulate",
    "state",
    "summarise",
    "surprise",
    "tasks",
    "trajectory",
    "vision",
    "write_events",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
