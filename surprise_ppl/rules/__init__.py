"""Learning rules. Each parameter is a number, a list to sweep, or a DataArray aligned by dimension name."""

from surprise_ppl.rules.base import Rule
from surprise_ppl.rules.change_points import ChangePoint, ReducedBayes
from surprise_ppl.rules.learning import Bayes, Delta, Leaky, SMiLe, VariationalSMiLe

__all__ = ["Bayes", "ChangePoint", "Delta", "Leaky", "ReducedBayes", "Rule", "SMiLe", "VariationalSMiLe"]
