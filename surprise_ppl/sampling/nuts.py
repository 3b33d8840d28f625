"""NumPyro's NUTS with a chain on each core, jumps between a density's peaks, and checks on the chains."""

import hashlib
import math
import threading
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo
from scipy.special import ndtri
from scipy.stats import rankdata

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.sampling.peaks import MOST_COORDINATES, Gaussian, Mixture
from surprise_ppl.sampling.space import Density, as_rows
from surprise_ppl.sampling.threads import Progress, compiled, counter, in_threads, jitted, silent

FEWEST_DRAWS, FEWEST_EFFECTIVE = 20, 100
_ACCEPTANCES = (0.85, 0.99)  # The second is used if the first gives divergences.
_GREATEST_R_HAT = 1.02
_SECONDS_BETWEEN_SAVES = 30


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


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tuning:
    warmup: int
    deepest_tree: int
    first_step: float
    stride: int  # So many transitions pass between reports of progress.


class Draws(NamedTuple):
    points: np.ndarray  # (chains, draws, coordinates)
    stats: dict[str, np.ndarray]  # (chains, draws), under ArviZ's names

    @property
    def rows(self) -> np.ndarray:
        return as_rows(self.points)


class Start(NamedTuple):
    """Where a chain begins. Its potential is not evaluated there, so that it is compiled only once."""

    position: Any
    energy: Any = 1e12  # With an energy this high, the first move is sure to be taken.
    peak: Any = None


class _Chain(NamedTuple):
    state: HMCState
    peak: Array | None
    acceptance: Array


def _kernel(target: Any, tuning: Tuning, start: Start, acceptance: Array, key: Array) -> tuple[HMCState, Any]:
    begin, advance = hmc(potential_fn_gen=lambda *peak: lambda z: target.potential(z, *peak), algo="NUTS")
    state = begin(
        ParamInfo(start.position, jnp.asarray(start.energy, float), jnp.zeros_like(start.position)),
        tuning.warmup,
        step_size=tuning.first_step,
        target_accept_prob=acceptance,
        max_tree_depth=tuning.deepest_tree,
        rng_key=key,
    )
    return state, advance


def _begin(target: Any, tuning: Tuning, start: Start, acceptance: Array, seed: Array) -> _Chain:
    return _Chain(_kernel(target, tuning, start, acceptance, jax.random.key(seed))[0], start.peak, acceptance)


def _stride(target: Any, tuning: Tuning, chain: _Chain) -> tuple[_Chain, Any]:
    advance = _kernel(target, tuning, Start(chain.state.z), chain.acceptance, chain.state.rng_key)[1]

    def step(chain: _Chain, _: None) -> tuple[_Chain, Any]:
        state, peak, acceptance = chain
        if peak is not None:
            state, peak = target.jump(state, peak)
        state = advance(state, () if peak is None else (peak,))
        stats = {
            "lp": -state.potential_energy,
            "energy": state.energy,
            "diverging": state.diverging,
            "acceptance_rate": state.accept_prob,
            "n_steps": state.num_steps,
            "step_size": state.adapt_state.step_size,
        }
        return _Chain(state, peak, acceptance), (state.z, stats | ({} if peak is None else {"peak": peak}))

    return lax.scan(step, chain, length=tuning.stride)


def run_chains(
    target: Any,
    starts: list[Start],
    draws: int,
    tuning: Tuning,
    acceptance: float,
    rng: np.random.Generator,
    progress: Progress = silent,
    checkpoint: Path | None = None,
) -> Draws:
    """Run a chain from each start. The target is a pytree with the method `potential(position)`.

    If the starts name a peak, it is `potential(position, peak)`, and `jump(state, peak)` precedes each step.
    Each chain is saved in the folder `checkpoint`, under a digest of all that decides it, and resumes there.
    """
    length, stopped = tuning.warmup + draws, threading.Event()
    count = counter("Sampling", len(starts) * length, progress)
    chains = [
        jitted(_begin)(target, tuning, one, np.float64(acceptance), rng.integers(2**62)) for one in starts
    ]
    stride = compiled(_stride, target, tuning, chains[0])

    def run(chain: _Chain) -> Any:
        file = checkpoint and checkpoint / f"chain-{_digest((target, chain), tuning)}.npz"
        parts, done, saved_at = [], 0, time.monotonic()
        if file and file.exists():
            chain, part = _restored(file, stride(chain))
            parts, done = [part], len(part[0])
            count(min(done, length))
        while done < length and not stopped.is_set():
            chain, part = stride(chain)
            parts.append(jax.device_get(part))
            done += tuning.stride
            if file and (
                done >= length or stopped.is_set() or time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES
            ):
                _save(file, (chain, jax.tree.map(lambda *values: np.concatenate(values), *parts)))
                saved_at = time.monotonic()
            count(tuning.stride - max(done - length, 0))
        return jax.tree.map(lambda *values: np.concatenate(values)[tuning.warmup : length], *parts)

    return Draws(*jax.tree.map(lambda *parts: np.stack(parts), *in_threads(run, chains, stopped=stopped)))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _arrays(tree: Any) -> list[np.ndarray]:
    return [
        np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf) for leaf in jax.tree.leaves(tree)
    ]


def _digest(tree: Any, tuning: Tuning) -> str:
    return hashlib.sha256(
        b"".join([repr(tuning).encode(), *(a.tobytes() for a in _arrays(tree))])
    ).hexdigest()


def _save(file: Path, tree: Any) -> None:
    """The file is replaced whole, so an interruption leaves the last one intact."""
    np.savez(draft := file.with_suffix(".draft.npz"), *_arrays(tree))
    draft.replace(file)


def _restored(file: Path, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    with np.load(file) as saved:
        pairs = zip(leaves, saved.values(), strict=True)
        return jax.tree.unflatten(
            structure, [jax.random.wrap_key_data(a) if _is_key(leaf) else a for leaf, a in pairs]
        )


class _OnePeak(NamedTuple):
    """The density in coordinates in which its peak is a unit Gaussian."""

    density: Density
    mean: Any
    factor: Any  # With many coordinates, this is only the diagonal.

    def potential(self, standard: Array) -> Array:
        return -self.density(
            self.mean + (self.factor @ standard if self.factor.ndim == 2 else self.factor * standard)
        )


class _ManyPeaks(NamedTuple):
    """The density p, shared out among the components of a mixture q = Σ wₖ·qₖ (Pompe et al. 2020).

    A chain's state is a component k and standard coordinates z, with x = meanₖ + factorₖ·z. Its density is
    p(x)·wₖ·qₖ(x)/q(x)·|factorₖ|, so x has the density p however poor q is. If q is good, z is close to a
    unit Gaussian in every component. One step size then suits all peaks, and a jump that keeps z is taken.
    """

    density: Density
    log_weights: Any
    means: Any
    factors: Any
    inverses: Any
    log_volumes: Any
    freedom: Any

    @classmethod
    def of(cls, density: Density, mixture: Mixture) -> _ManyPeaks:
        count = len(mixture.weights)
        padding = 4 ** math.ceil(math.log(count, 4)) - count  # Few sizes are then ever compiled.
        means, factors, freedom = map(
            np.array, zip(*mixture.components, *mixture.components[:1] * padding, strict=True)
        )
        log_weights = np.append(np.log(mixture.weights), np.full(padding, -np.inf))
        return cls(
            density,
            log_weights,
            means,
            factors,
            np.linalg.inv(factors),
            np.linalg.slogdet(factors)[1],
            freedom,
        )

    def _shares(self, point: Array) -> tuple[Array, Array]:
        """log(wₖ·qₖ/q) at the point, and the point in each component's coordinates."""
        standard = jnp.einsum("kij,kj->ki", self.inverses, point - self.means)
        logs = -(self.freedom + len(point)) / 2 * jnp.log1p((standard**2).sum(axis=1) / self.freedom)
        return jax.nn.log_softmax(self.log_weights - self.log_volumes + logs), standard

    def potential(self, standard: Array, peak: Array) -> Array:
        def exact(standard: Array) -> Array:
            point = self.means[peak] + self.factors[peak] @ standard
            return -self.density(point) - self._shares(point)[0][peak] - self.log_volumes[peak]

        # A broad component passes over narrow peaks, whose slopes would throw the trajectory. So the force is
        # limited. That leaves the draws exact, since they are weighed by the true energy.
        fixed = lax.stop_gradient(standard)
        energy, slope = jax.value_and_grad(exact)(fixed)
        limit = 5 * (jnp.linalg.norm(fixed) + len(fixed) ** 0.5)
        return energy + (standard - fixed) @ jnp.nan_to_num(
            slope * jnp.minimum(1, limit / jnp.linalg.norm(slope))
        )

    def jump(self, state: HMCState, peak: Array) -> tuple[HMCState, Array]:
        """Draw the component given x. Then try a Metropolis move to the same z in another component."""
        key, relabelling, proposing, verdict = jax.random.split(state.rng_key, 4)
        shares, standards = self._shares(self.means[peak] + self.factors[peak] @ state.z)
        own = jax.random.categorical(relabelling, shares)
        peaks = jnp.stack([own, jax.random.categorical(proposing, self.log_weights)])
        energies, slopes = jax.vmap(jax.value_and_grad(self.potential), (None, 0))(standards[own], peaks)
        excess = energies + self.log_weights[peaks]
        taken = (jax.random.exponential(verdict) > excess[1] - excess[0]).astype(int)
        moved = {"z": standards[own], "z_grad": slopes[taken], "potential_energy": energies[taken]}
        return state._replace(**moved, rng_key=key), peaks[taken]


def sample(density: Density, mixture: Mixture, effort: Effort, rng: np.random.Generator) -> Draws:
    """Draws of the density, given the mixture that `find_peaks` fitted to it."""
    fits, is_single = mixture.components, len(mixture.components) == 1
    mean, factor, _ = fits[0]
    factor = factor if len(mean) <= MOST_COORDINATES else np.diagonal(factor)
    target = jax.device_put(_OnePeak(density, mean, factor) if is_single else _ManyPeaks.of(density, mixture))
    starts = []
    for peak in np.arange(effort.chains) % len(fits):
        point, log = _typical_point(density, fits[peak], rng)
        starts.append(Start(fits[peak].whitened(point[None])[0], -log, None if is_single else peak))
    for acceptance in _ACCEPTANCES:
        standard, stats = run_chains(target, starts, effort.draws, Tuning(600, 10, 1.0, 200), acceptance, rng)
        if not stats["diverging"].any():
            break
    peaks, points = stats.pop("peak", np.zeros(standard.shape[:2], int)), np.empty_like(standard)
    for peak in np.unique(peaks):
        points[peaks == peak] = fits[peak].mean + standard[peaks == peak] @ fits[peak].factor.T
    return Draws(points, stats if is_single else stats | {"lp": density.log(points)})


def _typical_point(density: Density, peak: Gaussian, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """A point near the peak, and its log density. Chains must start apart for R-hat to mean anything."""
    points = np.vstack([peak.draw(32, rng), peak.mean])
    logs = density.log(points)
    weights = logs - peak.log(points) + rng.gumbel(size=len(points))
    chosen = weights[:-1].argmax() if np.isfinite(weights[:-1]).any() else -1
    return points[chosen], logs[chosen]


def effective_size(values: np.ndarray) -> np.ndarray:
    """The effective sample size of values shaped (chains, draws, ...). Chains are halved so drift counts."""
    half = values.shape[1] // 2
    count = 2 * half * len(values)
    with np.errstate(all="ignore"):
        size = effective_sample_size(np.concatenate([values[:, :half], values[:, -half:]]))
    # Antithetic chains can make the estimate huge or negative. The cap is Stan's.
    most = count * np.log10(count)
    return np.where(size > 0, np.minimum(size, most), most)


class DrawsWarning(UserWarning):
    """The draws may not support the numbers, or their standard errors."""


def doubts_about(name: str, draws: Draws, owners: np.ndarray) -> list[str]:
    """What is wrong with these chains. `owners` names the site of each coordinate."""
    doubts = []
    if divergences := int(np.sum(draws.stats.get("diverging", 0))):
        doubts.append(
            f"{divergences} of the {len(draws.rows)} draws of the {name} diverged, so part of it may be "
            "missed. Reparameterise the model; for a hierarchy, try the non-centred form."
        )
    if not draws.points.shape[-1]:
        return doubts
    bulk = _normal_scores(draws.points)
    tails = _normal_scores(np.abs(draws.points - np.median(draws.rows, axis=0)))
    with np.errstate(all="ignore"):
        r_hat = np.nan_to_num(np.fmax(split_gelman_rubin(bulk), split_gelman_rubin(tails)), nan=1.0)
    sizes = effective_size(bulk)
    if r_hat.max() > _GREATEST_R_HAT:
        doubts.append(
            f"The chains of the {name} disagree: R-hat is {r_hat.max():.3g} at site "
            f"'{owners[r_hat.argmax()]}'. Take more draws, or reparameterise the model."
        )
    if sizes.min() < FEWEST_EFFECTIVE:
        doubts.append(
            f"The draws of the {name} have an effective sample size of {sizes.min():.0f} at site "
            f"'{owners[sizes.argmin()]}'. Take more draws."
        )
    return doubts


def _normal_scores(points: np.ndarray) -> np.ndarray:
    """Rank normalisation (Vehtari et al. 2021), which makes the diagnostics hold for heavy tails."""
    ranks = rankdata(points.reshape(-1, points.shape[-1]), axis=0)
    return ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(points.shape)


def voiced(doubts: Iterable[str]) -> str:
    """Warn the caller of a public function of each doubt, and return them as one attribute."""
    distinct = list(dict.fromkeys(doubts))
    for doubt in distinct:
        warnings.warn(doubt, DrawsWarning, stacklevel=3)
    return "\n".join(distinct)
