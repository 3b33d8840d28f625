"""`belief_draws`: the belief after a trial, as an ArviZ DataTree."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.observe import observe
from surprise_ppl.drivers.plan import Request
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Blend, Reference
from surprise_ppl.model.program import Model
from surprise_ppl.rules import Bayes, Rule
from surprise_ppl.sampling.beliefs.history import History
from surprise_ppl.sampling.beliefs.tempering import retention, tempered, unrolled
from surprise_ppl.sampling.beliefs.tree import as_tree
from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.doubts import doubts_about, voiced
from surprise_ppl.sampling.montecarlo.nuts import Draws, Effort, sample
from surprise_ppl.sampling.montecarlo.space import Space

_POWERS = [f"{factor}_power" for factor in Blend._fields]
_PRIOR_STARTS = 3


def belief_draws(
    model: Model,
    data: Any,
    *,
    rule: Rule = Bayes(),
    trial: int = -1,
    params: Mapping[str, Any] | None = None,
    reference: Reference = "flat",
    engine: EngineChoice = "auto",
    draws: int = 1000,
    chains: int = 4,
    seed: int = 0,
) -> xr.DataTree:
    """The belief after a trial, drawn by NUTS from the rule's tempered posterior.

    That posterior is the observer's own model, with its prior and each past trial's likelihood raised to
    the power that the rule has left it. The engine supplies only the rule's rates.

    Args:
        model, data, rule, params, reference, engine: As for `observe`, with one sequence and no sweep.
        trial: The trial's position. Negative numbers count from the end.
        draws: In each of the `chains`.

    Returns:
        ArviZ's groups `posterior`, `prior`, `sample_stats` and `observed_data`; `constant_data`, with the
        powers; and `engine`, with the engine's own summaries of the same belief, for `check_engine`.
    """
    effort = Effort(draws, chains, seed)
    with jax.enable_x64(True):
        history = History.of(Request.of(model, rule, params, None, engine, reference, "nats"), data)
        position = history.position(trial)
        retention(history.rule)  # refuses a mixture before any work is done
        summaries = [f"{site.name}_{one}" for site in history.plan.program.latents for one in ("mean", "sd")]
        settings = {"rule": rule, "params": params, "reference": reference, "engine": engine, "seed": seed}
        result = observe(model, data, outputs=_POWERS + summaries, **settings)  # type: ignore[arg-type]
        result = _until(result, position)

        trials = history.trials(position + 1)
        powers = unrolled(history, trials, Blend._make(result[name].values for name in _POWERS))
        rng, density_on = effort.rng("belief"), functools.partial(tempered, history, trials, powers)
        space = Space.of(functools.partial(history.call, {}), history.plan.program).facing(density_on, rng)
        density, starts = density_on(space), _scattered(space, result.isel({TRIAL: -1}), rng)
        drawn, posterior = _sample(space, density, starts, effort, rng)
        doubts, prior, rng = doubts_about("belief", drawn, space.owners), None, effort.rng("prior")
        if space.normalised:
            prior = space.prior_values(chains * draws, rng)
        elif space.can_draw:
            conditioned = density._replace(powers=density.powers[::-1])
            of_prior, prior = _sample(space, conditioned, _scattered(space, None, rng), effort, rng)
            doubts += doubts_about("prior", of_prior, space.owners)
    tree = as_tree(history, space, result, effort, posterior, prior, drawn.stats, powers)
    tree.attrs["warnings"] = voiced(doubts)
    return tree


def _until(result: xr.Dataset, position: int) -> xr.Dataset:
    lanes = result[_POWERS[0]].dims[:-1]
    return result.squeeze(lanes).isel({TRIAL: slice(position + 1)})


def _sample(
    space: Space, density: Density, starts: np.ndarray, effort: Effort, rng: np.random.Generator
) -> tuple[Draws, dict[str, np.ndarray]]:
    if space.size:
        drawn = sample(density, starts, effort, rng)
    else:
        points = np.zeros((effort.chains, effort.draws, 0))
        drawn = Draws(points, {"diverging": np.zeros(points.shape[:2], bool)})
    if not space.configurations:
        return drawn, space.values(drawn.rows)
    logs = density.log_joint(drawn.rows)
    return drawn, space.values(drawn.rows, (logs + rng.gumbel(size=logs.shape)).argmax(axis=1))


def _scattered(space: Space, summaries: xr.Dataset | None, rng: np.random.Generator) -> np.ndarray:
    """Points around the engine's belief, and a few of the prior's in case the engine has missed a peak."""
    points = space.scattered(rng)
    if summaries is None or not space.size:
        return points

    def around(reach: float) -> np.ndarray:
        values = {}
        for name, latent in space.latents.items():
            mean, sd = (summaries[f"{name}_{statistic}"].values for statistic in ("mean", "sd"))
            drawn = mean + reach * np.nan_to_num(sd, posinf=0) * rng.normal(size=(len(points), *latent.shape))
            values[name] = np.zeros(drawn.shape, int) if latent.kind == "discrete" else drawn
        return space.points(values)

    near = points
    for candidates in (around(0), around(1)):
        near = np.where(np.isnan(candidates), near, candidates)
    return np.vstack([points[:_PRIOR_STARTS], near])
