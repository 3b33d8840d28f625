"""Products of powers of the belief, the prior and a trial's likelihood, evaluated at any position."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.nodes.replay import Replay, with_slope
from surprise_ppl.engines.nodes.space import floored
from surprise_ppl.model.trial import Trial


class Targets(NamedTuple):
    """Several densities. Positions are (coordinates, targets, points), and powers (targets, 1)."""

    replay: Replay
    trial: Trial
    belief: Array
    prior: Array
    likelihood: Array
    jacobian: float = 1.0

    def log_prior(self, position: Array) -> Array:
        space, settings = self.replay.space, self.replay.settings
        return floored(space.log_prior(settings, position) + space.log_jacobian(settings, position))

    def _rest(self, position: Array) -> Array:
        space, settings = self.replay.space, self.replay.settings
        return (
            self.prior * floored(space.log_prior(settings, position))
            + self.likelihood * floored(space.log_likelihood(self.trial, position)[0])
            + self.jacobian * floored(space.log_jacobian(settings, position))
        )

    def log_density(self, position: Array) -> Array:
        return self.belief * self.replay.log_belief(position, pooled=True) + self._rest(position)

    def log_density_and_slope(self, position: Array) -> tuple[Array, Array]:
        parts = zip(self.replay.log_belief_and_slope(position), with_slope(self._rest, position), strict=True)
        value, slope = (jnp.where(self.belief != 0, self.belief * past, 0) + rest for past, rest in parts)
        return value, slope
