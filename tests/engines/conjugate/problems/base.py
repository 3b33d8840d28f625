"""What the tests need to know about an observer, and how large its random cases are."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.oracle import learning
from tests.oracle.arithmetic import exact


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


class Scales(NamedTuple):
    counts: float  # how many observations the prior is worth
    events: float  # the size of an observed count
    offset: float
    unit: float
    conflict: float  # how far the data are from what the prior expects; 0 is the case that cancels most
    distance: float = 1.0  # the same for a location, in units
    imbalance: float = 3.0  # of the prior's counts, between classes

    @classmethod
    def ordinary(cls, rng):
        counts, events, unit = log_uniform(rng, [0.5, 2, 0.1], [100, 30, 10])
        return cls(counts, events, 0.0, unit, 1.0)

    @classmethod
    def extreme(cls, rng):
        # Clipping a wider range puts some cases on the very ends.
        counts = np.clip(log_uniform(rng, 1e-5, 1e10), 1e-3, 1e8)
        events = np.clip(log_uniform(rng, 0.1, 1e10), 1, 1e8)
        unit = np.clip(log_uniform(rng, 1e-7, 1e7), 1e-6, 1e6)
        conflict, distance = rng.choice([(0, 0), (0, 0), (1, 1), (3, 30), (3, 1e5)])
        return cls(counts, events, rng.choice([0, 1e5]), unit, conflict, distance, rng.choice([3, 1e8]))


class Case(NamedTuple):
    params: dict
    trials: dict

    def with_values(self, **values):
        """Each named argument holds one value throughout, except in missing trials."""
        params = {
            k: np.full(np.shape(v), values[k], float) if k in values else v for k, v in self.params.items()
        }
        trials = {k: 0 * v + values[k] if k in values else v for k, v in self.trials.items()}
        return Case(params, trials)


class Problem:
    """An observer as a NumPyro `model`, and again as the oracle's `prior` and `likelihood`."""

    sites: tuple[str, ...]
    references = ("flat", "prior")
    dims: tuple[tuple[str, tuple[str, ...]], ...] = ()  # of one value, for the arguments that have any

    def __repr__(self):
        return type(self).__name__

    def draw(self, rng, scales, length) -> Case:
        raise NotImplementedError

    def without_prediction_error(self, case) -> Case | None:
        """The case changed so that the first outcome is exactly the prediction, where that can be."""
        return None

    def priors(self, given):
        return [self.prior(given)]

    def block(self, given):
        return 0

    def for_oracle(self, case):
        """The prior of each block, and the trials."""
        params = {name: exact(value) for name, value in case.params.items()}
        trials, previous = [], np.nan
        for t, x in enumerate(case.trials["x"]):
            now = {name: exact(values[t]) for name, values in case.trials.items()}
            given = SimpleNamespace(**params, **now, previous=previous)
            trials.append(learning.Trial(self.likelihood(given), self.block(given)))
            previous = x
        return self.priors(SimpleNamespace(**params)), trials

    def oracle(self, case, rule, parameter, reference, **options):
        priors, trials = self.for_oracle(case)
        parameter = None if parameter is None else exact(parameter)
        return learning.run(priors, self.sites, trials, rule, parameter, reference, **options)
