"""NumPyro's NUTS in the coordinates of the Laplace approximation, with a chain on each core."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError
from surprise_ppl.fitting.likelihood import Likelihood, by_subject
from surprise_ppl.fitting.population import Laplace, Population
from surprise_ppl.fitting.threads import Progress, compiled, counter, in_threads, jitted
from surprise_ppl.sampling.montecarlo.nuts import FEWEST_DRAWS, Draws, Effort, statistics

_STRIDE = 10  # transitions between reports of progress
_DEEPEST_TREE = 8


class Target(NamedTuple):
    likelihood: Likelihood
    population: Population
    laplace: Laplace

    def potential(self, standard: Array) -> Array:
        _, coefficients, log_prior = self.laplace.transform(self.population, standard)
        return -log_prior - by_subject(self.likelihood, self.population, coefficients).sum()


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tuning:
    warmup: int
    target_accept: float

    def __post_init__(self) -> None:
        ARGUMENT.whole(FEWEST_DRAWS, warmup=self.warmup)
        if not (isinstance(self.target_accept, float) and 0 < self.target_accept < 1):
            raise InputError(f"`target_accept` must be between 0 and 1, not {self.target_accept!r}.")


def _kernel(target: Target, tuning: Tuning, key: Array, start: Array) -> tuple[HMCState, Any]:
    begin, advance = hmc(target.potential, algo="NUTS")
    # With an energy this high the first move is sure to be taken, and the potential is compiled only once.
    unevaluated = ParamInfo(start, jnp.asarray(1e12), jnp.zeros_like(start))
    state = begin(
        unevaluated,
        tuning.warmup,
        step_size=0.1,
        target_accept_prob=tuning.target_accept,
        max_tree_depth=_DEEPEST_TREE,
        rng_key=key,
    )
    return state, advance


def _begin(target: Target, tuning: Tuning, seed: Array, start: Array) -> HMCState:
    return _kernel(target, tuning, jax.random.key(seed), start)[0]


def _stride(target: Target, tuning: Tuning, state: HMCState) -> tuple[HMCState, Any]:
    advance = _kernel(target, tuning, state.rng_key, state.z)[1]

    def step(state: HMCState, _: None) -> tuple[HMCState, Any]:
        state = advance(state)
        return state, (state.z, statistics(state))

    return jax.lax.scan(step, state, length=_STRIDE)


def sample(target: Target, effort: Effort, tuning: Tuning, progress: Progress) -> Draws:
    """Chains start further apart than the posterior is wide, for R-hat's sake."""
    rng, length = effort.rng("chains"), tuning.warmup + effort.draws
    strides = range(0, length, _STRIDE)
    count, stopped = counter("Sampling", effort.chains * length, progress), threading.Event()
    starts = rng.uniform(-2, 2, (effort.chains, target.laplace.size(target.population)))
    states = [jitted(_begin)(target, tuning, rng.integers(2**62), start) for start in starts]
    stride = compiled(_stride, target, tuning, states[0])

    def run(state: HMCState) -> Any:
        parts = []
        for done in strides:
            state, part = stride(state)
            parts.append(jax.device_get(part))
            count(min(_STRIDE, length - done))
            if stopped.is_set():
                break
        return jax.tree.map(lambda *values: np.concatenate(values)[tuning.warmup : length], *parts)

    return Draws(*jax.tree.map(lambda *parts: np.stack(parts), *in_threads(run, states, stopped=stopped)))
