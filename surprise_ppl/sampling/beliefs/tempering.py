"""A belief as the observer's own model, with its prior and each past likelihood raised to a power."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.interface import Blend
from surprise_ppl.errors import InputError
from surprise_ppl.model.sites import log_density, sites_at
from surprise_ppl.rules import Rule
from surprise_ppl.sampling.beliefs.history import History, Trials, padded
from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.space import Space, State

_NEGLIGIBLE_POWER = 1e-16


class Powers(NamedTuple):
    prior: np.ndarray  # (blocks,)
    likelihood: Mapping[str, np.ndarray]  # by observed site, (trials, *batch)


class _Share:
    """Stands in for an engine. Its belief is a number: the power that the old belief has kept."""

    def __init__(self, rule: Rule) -> None:
        self._rule = type(rule).__name__

    def forget(self, belief: float, retention: float) -> float:
        return belief * retention

    def __getattr__(self, operation: str) -> NoReturn:
        raise InputError(
            f"Under {self._rule} the belief is not one tempered posterior, so NUTS can't draw it."
        )


def retention(rule: Rule) -> float:
    """The power to which the rule raises the belief before each trial. The prior takes the rest."""
    engine: Any = _Share(rule)
    return float(rule.prepare(engine, 1.0))


def unrolled(history: History, trials: Trials, blend: Blend) -> Powers:
    """The powers after the last of these trials, from the rule's `blend` on each."""
    steps, count = np.nan_to_num(np.array(blend)), len(np.asarray(blend.belief))
    belief, prior, likelihood, reference = steps[..., None]
    if history.request.reference == "prior":
        prior = prior + reference
    blocks = {name: block.reshape(count, -1) for name, block in trials.blocks.items()}
    read = np.zeros((count, history.blocks), bool)
    for name, block in blocks.items():
        counted = trials.counted[name].reshape(count, -1)
        read[np.nonzero(counted)[0], block[counted]] = True

    retained, kept = retention(history.rule), np.where(read, belief, 1)
    from_here = np.cumprod((retained * kept)[::-1], axis=0)[::-1]
    surviving = np.vstack([from_here[1:], np.ones(history.blocks)])
    of_prior = from_here[0] + (((1 - retained) * kept + read * prior) * surviving).sum(axis=0)
    of_sites = {
        name: (likelihood * np.take_along_axis(surviving, blocks[name], axis=1)).reshape(mask.shape) * mask
        for name, mask in trials.counted.items()
    }
    return Powers(of_prior, of_sites)


def tempered(history: History, trials: Trials, powers: Powers, space: Space) -> Density:
    """The belief. With the powers (0, 1), the same terms give the prior."""
    distinct, program = _distinct(trials, powers), history.plan.program
    of_prior = {name: powers.prior[blocks] for name, blocks in history.blocks_conditioned.items()}
    for site in program.latents:
        shape = site.batch_shape
        of_prior[site.name] = (
            powers.prior.reshape(shape) if len(powers.prior) > 1 else np.full(shape or 1, powers.prior)
        )

    def terms(state: State) -> Array:
        def of_trial(arguments: Mapping[str, Any], power: Mapping[str, Any]) -> Array:
            sites = sites_at(functools.partial(history.call, arguments), state.values, program.observed)
            return sum((log_density(site, power[name]) for name, site in sites.items()), jnp.zeros(()))

        total = jax.vmap(of_trial)(*distinct).sum() if distinct else jnp.zeros(())
        total += sum(log_density(state.sites[name], power) for name, power in of_prior.items())
        prior = sum(log_density(state.sites[name]) for name in of_prior) if program.conditions else 0.0
        return jnp.stack([total, prior]) + sum(state.log_jacobians.values())

    return Density(space.traced(terms), np.array([1.0, 0.0]))


def _distinct(trials: Trials, powers: Powers) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]] | None:
    """The arguments and summed powers of each distinct trial that still matters, if any does."""

    def table(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.hstack([values.reshape(len(values), -1) for values in arrays.values()])

    kept = np.flatnonzero(table(powers.likelihood).max(axis=1) > _NEGLIGIBLE_POWER)
    if not len(kept):
        return None
    _, first, which = np.unique(table(trials.arguments)[kept], axis=0, return_index=True, return_inverse=True)
    rows, summed = kept[padded(first)], {}
    for name, values in powers.likelihood.items():
        summed[name] = np.zeros((len(rows), *values.shape[1:]))
        np.add.at(summed[name], which.ravel(), values[kept])
    return {name: values[rows] for name, values in trials.arguments.items()}, summed
