"""Every observer that the accuracy tests cover. A public subclass of `Problem` joins them all."""

from tests.engines.conjugate.problems import locations, locations_and_spreads, probabilities, rates
from tests.engines.conjugate.problems.base import Problem

PROBLEMS = {
    name: kind()
    for module in (probabilities, rates, locations, locations_and_spreads)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Problem) and kind is not Problem and name[0] != "_"
}
