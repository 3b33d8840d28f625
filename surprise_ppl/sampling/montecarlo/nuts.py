"""NumPyro's NUTS, run in coordinates in which the density's greatest peak is a unit Gaussian."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc import HMCState, hmc

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.gaussians import Gaussian
from surprise_ppl.sampling.montecarlo.peaks import MOST_COORDINATES, find_peaks
from surprise_ppl.sampling.montecarlo.threads import on_every_core

_WARMUP = 600
_ACCEPTANCES = (0.85, 0.99)  # the second is used if the first gives divergences
FEWEST_DRAWS = 20


@dataclass(frozen=True)
class Effort:
    """How much to sample."""

    draws: int
    chains: int
    seed: int

    def __post_init__(self) -> None:
        ARGUMENT.whole(FEWEST_DRAWS, draws=self.draws)
        ARGUMENT.whole(1, chains=self.chains)
        ARGUMENT.whole(0, seed=self.seed)

    def rng(self, purpose: str) -> np.random.Generator:
        """Each purpose has its own stream, so that asking for one output does not change another."""
        return np.random.default_rng([self.seed, *purpose.encode()])


class Draws(NamedTuple):
    points: np.ndarray  # (chains, draws, coordinates)
    stats: dict[str, np.ndarray]  # (chains, draws), under ArviZ's names

    @property
    def rows(self) -> np.ndarray:
        return self.points.reshape(math.prod(self.points.shape[:2]), -1)


def statistics(state: HMCState) -> dict[str, Array]:
    return {
        "lp": -state.potential_energy,
        "energy": state.energy,
        "diverging": state.diverging,
        "acceptance_rate": state.accept_prob,
        "n_steps": state.num_steps,
        "step_size": state.adapt_state.step_size,
    }


class _Jumps(NamedTuple):
    """Affine maps that carry one peak onto another. Each one's inverse is among them."""

    matrices: Any
    shifts: Any
    log_volumes: Any


def sample(density: Density, scattered: np.ndarray, effort: Effort, rng: np.random.Generator) -> Draws:
    """Chains start at the peaks that can be reached from the `scattered` points."""
    peaks = find_peaks(density, scattered, rng)
    main = peaks[0]
    factor = main.factor if len(main.mean) <= MOST_COORDINATES else np.diagonal(main.factor)
    starts = [_start(density, peaks[chain % len(peaks)], rng) for chain in range(effort.chains)]
    chain = functools.partial(_chain, density, main.mean, factor, _jumps(peaks), effort.draws)

    for acceptance in _ACCEPTANCES:
        seeds = rng.integers(2**62, size=effort.chains)
        settings = zip(main.whitened(np.array(starts)), seeds, itertools.repeat(acceptance))
        chains = on_every_core(lambda own: chain(*own), settings)
        draws = Draws(*jax.tree.map(lambda *parts: np.stack(parts), *chains))
        if not draws.stats["diverging"].any():
            break
    return draws


def _start(density: Density, peak: Gaussian, rng: np.random.Generator) -> np.ndarray:
    """A typical point near the peak. Chains must start apart for R-hat to mean anything."""
    points = peak.draw(32, rng)
    weights = density.log(points) - peak.log(points)
    if not np.isfinite(weights).any():
        return peak.mean
    return points[(weights + rng.gumbel(size=len(points))).argmax()]


def _jumps(peaks: list[Gaussian]) -> _Jumps | None:
    main, maps = peaks[0], []
    standard = [(main.whitened(p.mean[None])[0], np.linalg.solve(main.factor, p.factor)) for p in peaks]
    for (origin, narrow), (target, wide) in itertools.permutations(standard, 2):
        matrix = wide @ np.linalg.inv(narrow)
        maps.append((matrix, target - matrix @ origin, np.linalg.slogdet(matrix)[1]))
    return _Jumps(*map(np.array, zip(*maps, strict=True))) if maps else None


@functools.partial(jax.jit, static_argnames="draws")
def _chain(
    density: Density,
    centre: Array,
    factor: Array,
    jumps: _Jumps | None,
    draws: int,
    start: Array,
    seed: Array,
    acceptance: Array,
) -> tuple[Array, dict[str, Array]]:
    def placed(standard: Array) -> Array:
        return centre + (factor @ standard if factor.ndim == 2 else factor * standard)

    @jax.jit  # NumPyro calls it from several places, and it is traced once
    def potential(standard: Array) -> Array:
        return -density.at(placed(standard))

    def jump(state: HMCState, jumps: _Jumps) -> HMCState:
        """A Metropolis move between peaks, which NUTS alone would not cross."""
        key, choice, verdict = jax.random.split(state.rng_key, 3)
        index = jax.random.randint(choice, (), 0, len(jumps.shifts))
        target = jumps.matrices[index] @ state.z + jumps.shifts[index]
        energy, gradient = jax.value_and_grad(potential)(target)
        taken = jax.random.exponential(verdict) > energy - state.potential_energy - jumps.log_volumes[index]
        return state._replace(
            z=jnp.where(taken, target, state.z),
            z_grad=jnp.where(taken, gradient, state.z_grad),
            potential_energy=jnp.where(taken, energy, state.potential_energy),
            rng_key=key,
        )

    begin, advance = hmc(potential, algo="NUTS")

    def step(state: HMCState, _: None) -> tuple[HMCState, tuple[Array, dict[str, Array]]]:
        state = advance(state if jumps is None else jump(state, jumps))
        return state, (placed(state.z), statistics(state))

    state = begin(start, _WARMUP, target_accept_prob=acceptance, rng_key=jax.random.key(seed))
    _, history = jax.lax.scan(step, state, length=_WARMUP + draws)
    return jax.tree.map(lambda values: values[_WARMUP:], history)
