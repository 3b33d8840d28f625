"""Figures. The module is callable: `sp.plot(result)` is `sp.plot.plot_trials(result)`."""

import sys
from types import ModuleType

from surprise_ppl.plot.against_delta import plot_against_delta
from surprise_ppl.plot.scores import plot_scores
from surprise_ppl.plot.trials import plot_trials

__all__ = ["plot_against_delta", "plot_scores", "plot_trials"]


class _CallableModule(ModuleType):
    __call__ = staticmethod(plot_trials)


sys.modules[__name__].__class__ = _CallableModule
