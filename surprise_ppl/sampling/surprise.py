"""`surprise`: how surprising one batch of data is to any NumPyro model, in closed form or from draws."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import xarray as xr
from jax import Array
from numpyro import handlers

from surprise_ppl import __version__
from surprise_ppl.drivers.request import Parameters, Request, Units
from surprise_ppl.drivers.trajectory import trajectory
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.learner import Learner
from surprise_ppl.measures import MEASURES, UNITS_PER_NAT, description_of
from surprise_ppl.model.program import Model, model_name
from surprise_ppl.model.sites import Message, log_density, run, sites_at
from surprise_ppl.rules import Bayes
from surprise_ppl.sampling.batch import (
    DEFAULT_OUTPUTS,
    OUTPUTS,
    Answers,
    Batch,
    Question,
    UnavailableError,
    as_arguments,
    completed,
    improper,
)
from surprise_ppl.sampling.estimates import Estimate
from surprise_ppl.sampling.nuts import Effort, voiced
from surprise_ppl.sampling.space import Traced
from surprise_ppl.sampling.supplied import Supplied, from_density, from_prior_draws

_ENGINES = ("auto", "conjugate", "draws")
_MOST_PROBED = 64  # With more coordinates, the flat scaled likelihood is examined only on request.


def surprise(
    model: Model,
    data: Any,
    *,
    given: Any = None,
    prior: Any = None,
    posterior: Any = None,
    sites: str | Iterable[str] | None = None,
    params: Mapping[str, Any] | None = None,
    outputs: str | Iterable[str] | None = None,
    engine: Literal["auto", "conjugate", "draws"] = "auto",
    reference: Reference = "flat",
    units: Units = "nats",
    draws: int = 2000,
    chains: int = 4,
    seed: int = 0,
) -> xr.Dataset:
    """The surprise of one batch of data, with standard errors.

    Args:
        model: Any NumPyro function. Observed sites that read no data belong to the prior.
        data: The model's arguments by name, passed whole; a table's columns; or one array for its first
            argument. NaN in an observation leaves that element out.
        given: Earlier data, of any batch size. The belief is the model's prior, updated on them.
        prior: Draws that are the belief, whatever the model declares: a dict or an ArviZ DataTree.
        posterior: Draws of the belief after `data`, in the same forms. NUTS makes them if they are needed.
        sites: Latent sites. Divergences are then between the marginals of these alone.
        params: The model's other arguments, as for `observe`. A list is swept.
        outputs: The default is `shannon`, `bayesian`, and `confidence_corrected` where it is defined.
            There are also `bayesian_reverse` and `log_bayes_factor`.
        engine: "auto" takes closed forms if the model is conjugate and no draws are supplied.
        reference: What multiplies the likelihood to make the scaled likelihood.
        draws: In each of the `chains`, for each density that is sampled.

    Returns:
        Each output and its `<output>_se`, which is 0 for an exact value. Any reason to doubt the draws is
        raised as a `DrawsWarning`, and kept in the attribute `warnings`.
    """
    method = _Method(engine, prior, posterior, Effort(draws, chains, seed))
    if prior is not None and given is not None:
        raise InputError("`prior` draws are the belief, so `given` can't also set it. Keep one.")
    chosen = None if sites is None else tuple(dict.fromkeys([sites] if isinstance(sites, str) else sites))
    if chosen == ():
        raise InputError("`sites` is empty. Name at least one, or leave it out for all.")

    with jax.enable_x64(True):
        if isinstance(model, Learner):
            raise InputError("`surprise` needs a NumPyro model. For a learner's outputs, use sp.observe.")
        request = Request.of(model, Bayes(), params, outputs, "conjugate", reference, units)
        asked = tuple(map(str, request.outputs or ()))
        for name in asked:
            if name not in OUTPUTS:
                raise InputError(f"A batch has no output {name!r}. {suggest(name, OUTPUTS)}")
        now = as_arguments(request, "data", data)
        earlier = None if given is None else completed(request, as_arguments(request, "given", given), now)
        parameters = request.parameters.aligned({}, taken=OUTPUTS)
        if parameters.dimensions() and posterior is not None:
            raise InputError("`posterior` draws belong to one value of each parameter, so none can be swept.")
        cells, notes = [], list[dict[str, list[str]]]()
        for values in _each_setting(parameters):
            batch = Batch.of(request, "data", now, values)
            before = None if earlier is None else Batch.of(request, "given", earlier, values)
            question = Question(batch, before, chosen, reference)
            name, answers = _choose_answers(question, method)
            found, omitted = _estimates(question, answers, asked or None)
            cells.append({output: (estimate.value, estimate.se) for output, estimate in found.items()})
            notes.append(
                {
                    "engine": [name],
                    "engine_reason": [answers.description],
                    "omitted": omitted,
                    "warnings": answers.doubts,
                }
            )

    merged = {key: list(dict.fromkeys(line for note in notes for line in note[key])) for key in notes[0]}
    result = _labelled(request, parameters, cells)
    result.attrs = {
        "model": model_name(model),
        **{key: "\n".join(lines) for key, lines in merged.items()},
        "warnings": voiced(merged["warnings"]),
        "latent_sites": " ".join(chosen or (site.name for site in batch.program.latents)),
        "reference": reference,
        "units": units,
        "seed": seed,
        "surprise_ppl_version": __version__,
    }
    return result


def _each_setting(parameters: Parameters) -> Iterator[dict[str, Any]]:
    sizes = {dim: size for dim, (size, _) in parameters.dimensions().items()}
    rows = {name: varying.rows(sizes) for name, varying in parameters.observer.items()}
    for cell in range(np.prod(list(sizes.values()), dtype=int)):
        values = {name: values[index[cell]] for name, (values, index) in rows.items()}
        yield {**parameters.static, **{name: v if v.ndim else v.item() for name, v in values.items()}}


def _labelled(
    request: Request, parameters: Parameters, cells: list[dict[str, tuple[float, float]]]
) -> xr.Dataset:
    dims, variables = parameters.dimensions(), {}
    for name in (
        name for name in map(str, request.outputs or OUTPUTS) if any(name in cell for cell in cells)
    ):
        pairs = np.array([cell.get(name, (np.nan, np.nan)) for cell in cells]) * UNITS_PER_NAT[request.units]
        values, errors = pairs.T.reshape(2, *(size for size, _ in dims.values()))
        attrs = {"units": request.units, "formula": description_of(MEASURES[name]).formula}
        variables[name] = (tuple(dims), values, attrs)
        variables[f"{name}_se"] = (tuple(dims), errors, {**attrs, "formula": f"standard error of {name}"})
    return xr.Dataset(variables, {dim: labels for dim, (_, labels) in dims.items() if labels is not None})


@dataclass(frozen=True)
class _Method:
    """The arguments of `surprise` that choose how the measures are computed."""

    engine: str
    prior: Any
    posterior: Any
    effort: Effort

    def __post_init__(self) -> None:
        if not (isinstance(self.engine, str) and self.engine in _ENGINES):
            raise InputError(f"A batch has no engine {self.engine!r}. {suggest(self.engine, _ENGINES)}")


def _choose_answers(question: Question, method: _Method) -> tuple[str, Answers]:
    """The engine's name, and its answers."""
    _require_one_prior(question)
    needs_draws = question.is_marginal or method.prior is not None or method.posterior is not None
    if method.engine == "conjugate" and needs_draws:
        raise InputError('engine="conjugate" takes no `prior`, `posterior` or `sites`. Use engine="auto".')
    if method.engine != "draws" and not needs_draws:
        try:
            return "conjugate", _ClosedForm(question)
        except InputError:
            if method.engine == "conjugate":
                raise
    posterior = (
        None if method.posterior is None else Supplied.of("posterior", method.posterior, question.space)
    )
    if method.prior is None:
        return "draws", from_density(question, method.effort, posterior)
    prior = Supplied.of("prior", method.prior, question.space)
    return "draws", from_prior_draws(question, method.effort, prior, posterior)


def _estimates(
    question: Question, answers: Answers, asked: tuple[str, ...] | None
) -> tuple[dict[str, Estimate], list[str]]:
    """The outputs, and why any default one is left out."""
    found, omitted = {}, []
    for name in asked or DEFAULT_OUTPUTS:
        optional = not asked and name == "confidence_corrected"
        costly = question.reference == "flat" and not isinstance(answers, _ClosedForm)
        if optional and costly and question.space.size > _MOST_PROBED:
            omitted.append(f"With over {_MOST_PROBED} latent dimensions, {name} is computed only on request.")
            continue
        try:
            found[name] = answers.estimate(name)
        except UnavailableError as reason:
            if not optional:
                raise
            omitted.append(str(reason))
    return found, omitted


def _require_one_prior(question: Question) -> None:
    """An argument that reaches the prior must be the same in both batches."""
    if (given := question.given) is None:
        return
    space = question.space
    if differing := sorted({site.name for site in given.program.conditions} ^ {*space.conditions}):
        raise InputError(
            f"Site {differing[0]!r} belongs to the prior with only one of `data` and `given`. Give the "
            "arguments that it reads in the same way in both."
        )

    def log_priors(point: Array) -> dict[str, Array]:
        state = space.state(
            point, {name: jnp.zeros(space.latents[name].shape, int) for name in space.named("discrete")}
        )
        earlier = run(given.model, lambda message: state.values[message["name"]])
        return {
            name: jnp.stack([log_density(state.sites[name]), log_density(earlier[name])])
            for name in (*space.latents, *space.conditions)
        }

    point = np.random.default_rng(0).standard_normal(space.size)
    for name, (now, before) in Traced.of(log_priors, point).once(point).items():
        if not np.isclose(now, before, rtol=1e-12, atol=0, equal_nan=True):
            raise InputError(
                f"Site {name!r} has one prior with `data` and another with `given`. An argument that reaches "
                "the prior must be the same in both."
            )


class _ClosedForm:
    """The conjugate engine's answers, with `given` as one trial and `data` as the next.

    Making one raises `InputError` if the model is not conjugate.
    """

    description = "the model is conjugate"

    def __init__(self, question: Question) -> None:
        batches = {"data": question.data, "given": question.given}
        for site in question.data.program.observed:
            if site.is_factor:
                raise InputError(
                    f'The model is not conjugate: site {site.name!r} is a factor. Use engine="auto".'
                )

        def is_hidden(message: Message) -> bool:
            return bool(message.get("is_observed")) and message["name"] not in question.space.conditions

        def observer(data: Any, given: Any = None) -> None:
            """Each argument is 0 on the trial that observes its batch, and NaN on the other."""
            with handlers.block(hide_fn=is_hidden):
                sites = run(question.data.model, lambda _: None)
            latents = {name: site["value"] for name, site in sites.items()}
            for (source, batch), marker in zip(batches.items(), (data, given), strict=True):
                with handlers.block():
                    observed = sites_at(batch.model, latents, batch.program.observed) if batch else {}
                for name, site in observed.items():
                    scaled = numpyro.sample
                    if site["scale"] is not None:
                        scaled = handlers.scale(numpyro.sample, site["scale"])
                    scaled(
                        name if source == "data" else f"{name} (given)",
                        site["fn"],
                        obs=site["value"] + marker,
                    )

        trials = {"given": [0.0, np.nan], "data": [np.nan, 0.0]} if question.given else {"data": [0.0]}
        results = trajectory(
            observer, trials, outputs=OUTPUTS, engine="conjugate", reference=question.reference
        )
        self._values = {name: float(np.asarray(values)[-1]) for name, values in results.items()}
        self.doubts: list[str] = []

    def estimate(self, output: str) -> Estimate:
        if output == "confidence_corrected" and np.isnan(self._values[output]):
            raise improper()
        return Estimate(self._values[output])
