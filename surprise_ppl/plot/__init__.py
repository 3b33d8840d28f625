"""Figures. The module is callable: `sp.plot(result)` is `sp.plot.plot_trials(result)`."""

import sys
from types import ModuleType

from surprise_ppl.plot.fits import (
    plot_comparison,
    plot_fit,
    plot_learning_rates,
    plot_model_selection,
    plot_pattern_tree,
    plot_recovery,
    plot_responses,
)
from surprise_ppl.plot.scores import (
    plot_against_delta,
    plot_gaze,
    plot_gaze_agreement,
    plot_gaze_clips,
    plot_scores,
)
from surprise_ppl.plot.trials import plot_trials

__all__ = [
    "plot_against_delta",
    "plot_comparison",
    "plot_fit",
    "plot_gaze",
    "plot_gaze_agreement",
    "plot_gaze_clips",
    "plot_learning_rates",
    "plot_model_selection",
    "plot_pattern_tree",
    "plot_recovery",
    "plot_responses",
    "plot_scores",
    "plot_trials",
]


class _CallableModule(ModuleType):
    __call__ = staticmethod(plot_trials)


sys.modules[__name__].__class__ = _CallableModule
