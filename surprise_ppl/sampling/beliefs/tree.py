"""Labelling a belief's draws in ArviZ's layout, with the dimensions that `observe` gives each site."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from surprise_ppl.data.names import TRIAL, free_name
from surprise_ppl.model.sites import Values
from surprise_ppl.sampling.beliefs.history import History
from surprise_ppl.sampling.beliefs.tempering import Powers
from surprise_ppl.sampling.montecarlo.nuts import Effort
from surprise_ppl.sampling.montecarlo.space import Space

SAMPLE_DIMS = ("chain", "draw")


def as_tree(
    history: History,
    space: Space,
    result: xr.Dataset,
    effort: Effort,
    posterior: Values,
    prior: Values | None,
    stats: Mapping[str, np.ndarray],
    powers: Powers,
) -> xr.DataTree:
    """`result` is what `observe` gave up to the trial."""
    summaries = [name for name in result.data_vars if not str(name).endswith(("_power", "_power_se"))]
    engine = result[summaries].isel({TRIAL: -1}).reset_coords(drop=True)
    samples = {"chain": np.arange(effort.chains), "draw": np.arange(effort.draws)}

    def labelled(values: Values) -> xr.Dataset:
        sites = {}
        for name, latent in space.latents.items():
            like = engine[f"{name}_mean"]
            drawn = values[name].reshape(effort.chains, effort.draws, *latent.shape)
            attrs = (
                {"period": np.broadcast_to(latent.circle[0], latent.shape).ravel()} if latent.circle else {}
            )
            sites[name] = xr.DataArray(drawn, like.coords, (*SAMPLE_DIMS, *like.dims), attrs=attrs)
        return xr.Dataset(sites, samples)

    groups = {
        "posterior": labelled(posterior),
        **({"prior": labelled(prior)} if prior else {}),
        "sample_stats": xr.Dataset({name: (SAMPLE_DIMS, values) for name, values in stats.items()}, samples),
        **_data_groups(history, result[TRIAL].values, powers, engine),
        "engine": engine,
    }
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = {**result.attrs, "trial": result.sizes[TRIAL] - 1, "seed": effort.seed}
    return tree


def _data_groups(
    history: History, trials: np.ndarray, powers: Powers, engine: xr.Dataset
) -> dict[str, xr.Dataset]:
    sequences, program = history.sequences, history.plan.program
    observed, constant = xr.Dataset(coords={TRIAL: trials}), xr.Dataset(coords={TRIAL: trials})
    for name, event_dims in sequences.event_dims.items():
        labels = sequences.categories.get(name)
        attrs = {"categories": [str(label) for label in labels]} if labels else {}
        values = history.lanes.trials[name].values[0, : len(trials)]
        group = observed if name in program.observation_arguments else constant
        group[free_name(name, set(map(str, engine.dims))) if name in engine.dims else name] = (
            (TRIAL, *event_dims),
            values,
            attrs,
        )
    for name, values in powers.likelihood.items():
        dims = (TRIAL, *(f"{name}_dim_{axis}" for axis in range(values.ndim - 1)))
        constant[f"{name}_power"] = (dims, values, {"formula": f"the power of {name}'s likelihood"})

    first = program.latents[0]
    shape = first.batch_shape if history.blocks > 1 else ()
    like = engine[f"{first.name}_mean"]
    by_block = xr.DataArray(powers.prior.reshape(shape), dims=like.dims[: len(shape)])
    constant["prior_power"] = by_block.assign_attrs(formula="the power of the prior")
    return {"observed_data": observed, "constant_data": constant}
