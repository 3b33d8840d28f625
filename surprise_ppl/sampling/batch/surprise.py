"""`surprise`: how surprising one batch of data is to any NumPyro model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
import xarray as xr

from surprise_ppl import __version__
from surprise_ppl.drivers.parameters import Parameters
from surprise_ppl.drivers.plan import UNITS_PER_NAT, Request, Units
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.measures import MEASURES
from surprise_ppl.model.program import Model, model_name
from surprise_ppl.rules import Bayes
from surprise_ppl.sampling.batch.choice import Means, choose_answers, estimates
from surprise_ppl.sampling.batch.question import OUTPUTS, Question
from surprise_ppl.sampling.batch.reading import Batch, as_arguments, completed
from surprise_ppl.sampling.montecarlo.doubts import voiced
from surprise_ppl.sampling.montecarlo.nuts import Effort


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
    means = Means(engine, prior, posterior, Effort(draws, chains, seed))
    if prior is not None and given is not None:
        raise InputError("`prior` draws are the belief, so `given` can't also set it. Keep one.")
    chosen = None if sites is None else tuple(dict.fromkeys([sites] if isinstance(sites, str) else sites))
    if chosen == ():
        raise InputError("`sites` is empty. Name at least one, or leave it out for all.")

    with jax.enable_x64(True):
        request = Request.of(model, Bayes(), params, outputs, "conjugate", reference, units)
        for name in request.outputs or ():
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
            name, answers = choose_answers(question, means)
            found, omitted = estimates(question, answers, request.outputs)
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
    for lane in range(np.prod(list(sizes.values()), dtype=int)):
        values = {name: values[of_lane[lane]] for name, (values, of_lane) in rows.items()}
        yield {**parameters.static, **{name: v if v.ndim else v.item() for name, v in values.items()}}


def _labelled(
    request: Request, parameters: Parameters, cells: list[dict[str, tuple[float, float]]]
) -> xr.Dataset:
    dims, variables = parameters.dimensions(), {}
    for name in (name for name in request.outputs or OUTPUTS if any(name in cell for cell in cells)):
        pairs = np.array([cell.get(name, (np.nan, np.nan)) for cell in cells]) * UNITS_PER_NAT[request.units]
        values, errors = pairs.T.reshape(2, *(size for size, _ in dims.values()))
        attrs = {"units": request.units, "formula": MEASURES[name].formula}
        variables[name] = (tuple(dims), values, attrs)
        variables[f"{name}_se"] = (tuple(dims), errors, {**attrs, "formula": f"standard error of {name}"})
    return xr.Dataset(variables, {dim: labels for dim, (_, labels) in dims.items() if labels is not None})
