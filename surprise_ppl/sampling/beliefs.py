"""`belief_draws` samples an observer's belief by NUTS, and `check_engine` compares the engine's with it.

A rule multiplies powers of densities, so its belief is the observer's own model, tempered:
belief ∝ prior^w₀ · ∏ₛ likelihood(xₛ)^wₛ. The engine supplies the rule's rates, and nothing else.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jax import Array
from scipy.special import ndtri, softmax

from surprise_ppl.bayesian import BayesianPlan
from surprise_ppl.data.names import TRIAL, free_name
from surprise_ppl.drivers.observe import observe
from surprise_ppl.drivers.request import Request
from surprise_ppl.drivers.scan import Batch
from surprise_ppl.drivers.sequences import Sequences, read_sequences
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.conjugate.exact import ConjugateEngine
from surprise_ppl.engines.conjugate.family import NotConjugateError, Pairing
from surprise_ppl.engines.interface import LEAK, LEARN, MIX, POSTERIOR, Blend, Reference
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.functions import Query
from surprise_ppl.model.program import DTYPES, Model
from surprise_ppl.model.sites import Values, log_density, sites_at
from surprise_ppl.plan import Setup
from surprise_ppl.rules import Bayes, Rule
from surprise_ppl.sampling.estimates import standard_error
from surprise_ppl.sampling.nuts import Draws, Effort, doubts_about, effective_size, sample, voiced
from surprise_ppl.sampling.paths import Path
from surprise_ppl.sampling.peaks import Peak, find_peaks
from surprise_ppl.sampling.space import Density, Space, State

_POWERS = [f"{factor}_power" for factor in Blend._fields]
_RETENTION = "retention_power"
_NEGLIGIBLE_POWER = 1e-16
SAMPLE_DIMS = ("chain", "draw")
_FALSE_ALARMS = 1e-4  # for the whole table, if the errors are Gaussian
_ROUNDING = 1e-12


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
    the power that the rule has left it. The engine supplies only the rule's rates. With states or locals,
    NUTS draws the whole path up to the trial, and the rule must be Bayes'.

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
        summaries = [f"{site.name}_{one}" for site in history.plan.program.latents for one in ("mean", "sd")]
        settings = {"rule": rule, "params": params, "reference": reference, "engine": engine, "seed": seed}
        result = observe(model, data, outputs=[*_POWERS, _RETENTION, *summaries], **settings)  # type: ignore[arg-type]
        result = _until(result, position)

        trials = history.trials(position + 1)
        powers = _unrolled(
            history, trials, Blend._make(result[name].values for name in _POWERS), result[_RETENTION].values
        )
        draw = _draw_tempered if history.plan.program.is_static else _draw_path
        found = draw(history, trials, powers, effort)
    tree = _as_tree(history, found.space, result, effort, found.posterior, found.prior, found.stats, powers)
    for name, moments in found.spreads.items():
        tree["posterior"][name].attrs.update(moments)
    tree.attrs["warnings"] = voiced(found.doubts)
    return tree


class _Found(NamedTuple):
    space: Space
    posterior: Values
    prior: Values | None
    stats: Mapping[str, np.ndarray]
    doubts: list[str]
    spreads: Mapping[str, Mapping[str, np.ndarray]]


def _draw_tempered(history: History, trials: Trials, powers: Powers, effort: Effort) -> _Found:
    rng, density_on = effort.rng("belief"), functools.partial(_tempered, history, trials, powers)
    space = Space.of(functools.partial(history.call, {}), history.plan.program).rotated(density_on, rng)
    density = density_on(space)
    drawn, posterior, peaks = _sample(space, density, effort, rng)
    doubts, prior, rng = doubts_about("belief", drawn, space.owners), None, effort.rng("prior")
    if space.normalised:
        prior = space.prior_values(effort.chains * effort.draws, rng)
    elif space.can_draw:
        of_prior, prior, _ = _sample(space, density._replace(powers=density.powers[::-1]), effort, rng)
        doubts += doubts_about("prior", of_prior, space.owners)
    return _Found(space, posterior, prior, drawn.stats, doubts, _spread_of_peaks(space, peaks))


def _draw_path(history: History, trials: Trials, powers: Powers, effort: Effort) -> _Found:
    """Under Bayes' rule every power is 1."""
    program = history.plan.program
    space = Space.of(functools.partial(history.call, {}), program)
    path = Path(program, space, history.call, trials.arguments, powers.likelihood)
    drawn, posterior = path.draw(effort, effort.rng("belief"))
    lasts, prior = {site.name: program.last_of(site).name for site in program.latents}, None
    if space.normalised:
        values = space.prior_values(effort.chains * effort.draws, effort.rng("prior"))
        prior = {name: values[last] for name, last in lasts.items()}
    space = replace(space, latents={name: space.latents[last] for name, last in lasts.items()})
    return _Found(space, posterior, prior, drawn.stats, doubts_about("path", drawn, path.owners), {})


def _until(result: xr.Dataset, position: int) -> xr.Dataset:
    return result.squeeze(result[_POWERS[0]].dims[:-1]).isel({TRIAL: slice(position + 1)})


def _sample(
    space: Space, density: Density, effort: Effort, rng: np.random.Generator
) -> tuple[Draws, dict[str, np.ndarray], list[Peak]]:
    """The draws, their values at each site, and the density's peaks."""
    peaks: list[Peak] = []
    if space.size:
        peaks, mixture = find_peaks(density, space, rng)
        drawn = sample(density, mixture, effort, rng)
    else:
        points = np.zeros((effort.chains, effort.draws, 0))
        drawn = Draws(points, {"diverging": np.zeros(points.shape[:2], bool)})
    if not space.configurations:
        return drawn, space.values(drawn.rows), peaks
    logs = density.log_joint(drawn.rows)
    return drawn, space.values(drawn.rows, (logs + rng.gumbel(size=logs.shape)).argmax(axis=1)), peaks


def _spread_of_peaks(space: Space, peaks: list[Peak]) -> dict[str, dict[str, np.ndarray]]:
    """For each site, the 2nd and 4th central moments of its values at the peaks, weighted by their masses."""
    if len(peaks) < 2:
        return {}
    masses, moments = softmax([peak.log_mass for peak in peaks]), {}
    points, configurations = np.array([p.fit.mean for p in peaks]), np.array([p.configuration for p in peaks])
    for name, values in space.values(points, configurations).items():
        gaps = values.reshape(len(peaks), -1) - masses @ values.reshape(len(peaks), -1)
        moments[name] = {"peak_variance": masses @ gaps**2, "peak_fourth_moment": masses @ gaps**4}
    return moments


class Trials(NamedTuple):
    """Trials are on the first axis. By observed site, the later axes are its batch."""

    arguments: Mapping[str, Any]  # with harmless numbers in place of NaN
    counted: Mapping[str, Any]
    blocks: Mapping[str, Any]  # the block of the latent that each element reads


@dataclass(frozen=True)
class History:
    """One sequence: the arguments of each trial, and the elements that it observes and reads."""

    request: Request
    sequences: Sequences
    plan: BayesianPlan
    setup: Setup
    batch: Batch

    @classmethod
    def of(cls, request: Request, data: Any) -> History:
        sequences, plan, constants = read_sequences(request, data)
        if not isinstance(plan, BayesianPlan):
            raise InputError("`belief_draws` needs a NumPyro model. A learner has no belief to draw from.")
        by_bayes = Query(LEARN, POSTERIOR) in plan.needs.queries and not plan.needs.asks(LEAK, MIX)
        if not (plan.program.is_static or by_bayes):
            raise InputError(
                f"Under {plan.rule.name}, a belief with states or locals is not the posterior of any path, "
                "so NUTS can't draw it. Check the engine under Bayes."
            )
        if plan.needs.mixes:
            raise InputError(
                f"Under {plan.rule.name} the belief is not one tempered posterior, so NUTS can't draw it."
            )
        parameters = request.parameters.selected(sequences.dataset).aligned(sequences.coordinates(), taken=())
        sizes = {**{dim: size for dim, (size, _) in parameters.dimensions().items()}, **sequences.sizes}
        if several := [dim for dim, size in sizes.items() if size > 1]:
            raise InputError(
                f"`belief_draws` takes one sequence and one value of each parameter, but there are several "
                f"along {listed(several)}. Select one."
            )
        batch = Batch.of(replace(request, parameters=parameters), plan, constants, sequences.trials, sizes)
        return cls(request, sequences, plan, batch.setup(), batch)

    @property
    def blocks(self) -> int:
        pairing = _blocked(self.plan)
        return pairing.blocks if pairing else 1

    @property
    def blocks_conditioned(self) -> dict[str, np.ndarray]:
        """For each of the prior's conditions, the block that each of its elements reads."""
        program, pairing = self.plan.program, _blocked(self.plan)
        if not (pairing and program.conditions):
            return {site.name: np.zeros(site.batch_shape, int) for site in program.conditions}
        settings = self.plan.trial(jax.tree.map(jnp.asarray, self.setup))
        return {
            site.name: np.reshape(pairing.likelihood(site, settings).block, site.batch_shape)
            for site in program.conditions
        }

    def position(self, trial: Any) -> int:
        """Negative numbers count from the last trial that is not padding."""
        padding = self.sequences.padding
        length = self.sequences.length if padding is None else int(np.count_nonzero(~padding))
        if (
            isinstance(trial, bool)
            or not isinstance(trial, int | np.integer)
            or not -length <= trial < length
        ):
            raise InputError(f"`trial` must be a whole number from {-length} to {length - 1}, not {trial!r}.")
        return int(trial) % length

    def trials(self, count: int) -> Trials:
        data = {name: rows.values[0][_padded(np.arange(count))] for name, rows in self.batch.trials.items()}
        return jax.tree.map(lambda rows: np.asarray(rows)[:count], _read(self.plan, self.setup, data))

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Run the model on one trial's arguments. The others are as at the start of the sequence."""
        parameters, inputs = self.request.parameters, self.plan.program.arguments
        held = {name: varying.original for name, varying in parameters.observer.items() if name not in inputs}
        settings = {
            name: np.nan_to_num(value[..., 0], nan=1.0) for name, value in self.setup.arguments.items()
        }
        typed = {
            name: jnp.asarray(value, DTYPES[inputs[name].kind])
            for name, value in {**settings, **arguments}.items()
            if name in inputs
        }
        given = {**parameters.static, **held, **typed}
        return self.request.model(**{name: given[name] for name in self.request.signature if name in given})  # type: ignore[operator]


def _padded(indices: np.ndarray) -> np.ndarray:
    """The indices, and repeats of the last up to a power of two, so that few lengths are ever compiled."""
    return np.pad(indices, (0, 2 ** math.ceil(math.log2(max(len(indices), 32))) - len(indices)), "edge")


def _blocked(plan: BayesianPlan) -> Pairing | None:
    """The reading of the model that finds several independent blocks, if there is one."""
    if not plan.program.is_static:
        return None
    try:
        pairing = ConjugateEngine.of(plan.program).pairing
    except NotConjugateError:
        return None
    return pairing if pairing.blocks > 1 else None


@jax.jit(static_argnums=0)
def _read(plan: BayesianPlan, setup: Setup, data: Mapping[str, Array]) -> Trials:
    pairing, sites = _blocked(plan), plan.program.observed

    def one(data: Mapping[str, Array]) -> Trials:
        as_batch = {name: value[..., None].astype(float) for name, value in data.items()}
        trial = plan.trial(setup, {**setup.arguments, **as_batch})
        counted, blocks = {}, {}
        for site in sites:
            counted[site.name] = (trial.weight(site) != 0) & trial.observed
            block = pairing.likelihood(site, trial).block if pairing else jnp.zeros_like(trial.weight(site))
            blocks[site.name] = jnp.where(counted[site.name], block.reshape(*site.batch_shape, 1), 0).astype(
                int
            )
        arguments = {name: trial.model.arguments[name] for name in data if name in plan.program.arguments}
        return jax.tree.map(lambda value: value[..., 0], Trials(arguments, counted, blocks))

    return jax.vmap(one)(data)


class Powers(NamedTuple):
    prior: np.ndarray  # (blocks,)
    likelihood: Mapping[str, np.ndarray]  # by observed site, (trials, *batch)


def _unrolled(history: History, trials: Trials, blend: Blend, retention: np.ndarray) -> Powers:
    """The powers after the last of these trials, from the rule's `retention` and `blend` on each."""
    steps, count = np.nan_to_num(np.array(blend)), len(np.asarray(blend.belief))
    belief, prior, likelihood, reference = steps[..., None]
    if history.request.reference == "prior":
        prior = prior + reference
    blocks = {name: block.reshape(count, -1) for name, block in trials.blocks.items()}
    read = np.zeros((count, history.blocks), bool)
    for name, block in blocks.items():
        counted = trials.counted[name].reshape(count, -1)
        read[np.nonzero(counted)[0], block[counted]] = True

    retained, kept = retention[:, None], np.where(read, belief, 1)
    from_here = np.cumprod((retained * kept)[::-1], axis=0)[::-1]
    surviving = np.vstack([from_here[1:], np.ones(history.blocks)])
    of_prior = from_here[0] + (((1 - retained) * kept + read * prior) * surviving).sum(axis=0)
    of_sites = {
        name: (likelihood * np.take_along_axis(surviving, blocks[name], axis=1)).reshape(mask.shape) * mask
        for name, mask in trials.counted.items()
    }
    return Powers(of_prior, of_sites)


def _tempered(history: History, trials: Trials, powers: Powers, space: Space) -> Density:
    """The belief's density. With the powers (0, 1), the same terms give the prior's."""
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

    return space.density(terms, np.array([1.0, 0.0]))


def _distinct(trials: Trials, powers: Powers) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]] | None:
    """The arguments and summed powers of each distinct trial that still matters, if any does."""

    def table(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.hstack([values.reshape(len(values), -1) for values in arrays.values()])

    kept = np.flatnonzero(table(powers.likelihood).max(axis=1) > _NEGLIGIBLE_POWER)
    if not len(kept):
        return None
    _, first, which = np.unique(table(trials.arguments)[kept], axis=0, return_index=True, return_inverse=True)
    rows, summed = kept[_padded(first)], {}
    for name, values in powers.likelihood.items():
        summed[name] = np.zeros((len(rows), *values.shape[1:]))
        np.add.at(summed[name], which.ravel(), values[kept])
    return {name: values[rows] for name, values in trials.arguments.items()}, summed


def _as_tree(
    history: History,
    space: Space,
    result: xr.Dataset,
    effort: Effort,
    posterior: Values,
    prior: Values | None,
    stats: Mapping[str, np.ndarray],
    powers: Powers,
) -> xr.DataTree:
    """Label the draws in ArviZ's layout. `result` is what `observe` gave up to the trial."""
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
        values = history.batch.trials[name].values[0, : len(trials)]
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


def check_engine(draws: xr.DataTree) -> pd.DataFrame:
    """Compare the mean and sd that the engine holds for each latent element with those of NUTS's draws.

    Args:
        draws: What `belief_draws` returned.

    Returns:
        A row for each element and statistic, with the columns `engine`, `nuts`, `se` (of their
        difference), `z`, and `agrees`, which allows for the number of rows. A moment that the belief
        does not have is left out.
    """
    if not (isinstance(draws, xr.DataTree) and {"engine", "posterior"} <= set(draws.children)):
        raise InputError("`check_engine` takes the DataTree that `belief_draws` returns.")
    engine, parts = draws["engine"].to_dataset(), []
    for site, values in draws["posterior"].to_dataset().items():
        period = values.attrs.get("period")
        flat = values.transpose(*SAMPLE_DIMS, ...).values.reshape(*(values.sizes[d] for d in SAMPLE_DIMS), -1)
        centre = engine[f"{site}_mean"].values.ravel()
        moments = _linear(flat) if period is None else _circular(flat, period, centre)
        for statistic, (nuts, influences) in moments.items():
            name = f"{site}_{statistic}"
            held = engine[name].values.ravel()
            se = np.hypot(standard_error(influences), np.ravel(engine.get(f"{name}_se", 0.0)))
            if statistic == "sd":
                se = np.hypot(se, np.where(held > nuts, _unseen_tail(influences), 0))
            if period is None:
                se = np.fmax(
                    se, _unseen_peak(values.attrs, statistic, held + nuts) / flat[..., 0].size ** 0.5
                )
            if values.dtype.kind in "iu":  # A value that is too rare to have been drawn leaves no scatter.
                se = np.hypot(se, (1 / flat[..., 0].size) ** (1 if statistic == "mean" else 0.5))
            with np.errstate(all="ignore"):
                z = (held - nuts) / np.hypot(se, _ROUNDING * np.abs(nuts))
            columns = {"engine": held, "nuts": nuts, "se": se, "z": z}
            part = pd.DataFrame(
                {"element": _elements(str(site), engine[name]), "statistic": statistic, **columns}
            )
            parts.append(part[np.isfinite(held)])
    table = pd.concat(parts).set_index(["element", "statistic"])
    return table.assign(agrees=table["z"].abs() < -ndtri(_FALSE_ALARMS / (2 * max(len(table), 1))))


type _Moments = dict[str, tuple[np.ndarray, np.ndarray]]  # each statistic, and each draw's influence on it


def _unseen_tail(influences: np.ndarray) -> np.ndarray:
    """Allow for a heavy tail that the draws missed, as if it held two more like the farthest draw."""
    return np.nan_to_num(2 * np.abs(influences).max(axis=(0, 1)) / effective_size(influences))


def _unseen_peak(attrs: Mapping[str, Any], statistic: str, sum_of_sds: np.ndarray) -> np.ndarray:
    """One draw's error from its choice of peak. The draws' scatter omits a peak too slight to be drawn."""
    variance, fourth = attrs.get("peak_variance", 0.0), attrs.get("peak_fourth_moment", 0.0)
    with np.errstate(all="ignore"):
        return np.sqrt(variance) if statistic == "mean" else np.sqrt(fourth - variance**2) / sum_of_sds


def _linear(values: np.ndarray) -> _Moments:
    mean, sd = values.mean(axis=(0, 1)), values.std(axis=(0, 1))
    return {"mean": (mean, values - mean), "sd": (sd, np.square(values - mean) / (2 * np.where(sd, sd, 1)))}


def _circular(values: np.ndarray, period: np.ndarray, centre: np.ndarray) -> _Moments:
    """The mean is given within half a turn of `centre`."""
    radian = period / (2 * np.pi)
    angles = (values - centre) / radian
    resultant = np.exp(1j * angles).mean(axis=(0, 1))
    mean, length = np.angle(resultant), np.abs(resultant)
    sd = np.sqrt(-2 * np.log(length))
    return {
        "mean": (centre + radian * mean, radian * np.sin(angles - mean) / length),
        "sd": (radian * sd, radian * np.cos(angles - mean) / (length * sd)),
    }


def _elements(site: str, summary: xr.DataArray) -> list[str]:
    """Names such as p[a, b], as in `arviz.summary`."""
    if not summary.dims:
        return [site]
    labels = pd.MultiIndex.from_product([summary[dim].values for dim in summary.dims])
    return [f"{site}[{', '.join(map(str, label))}]" for label in labels]
