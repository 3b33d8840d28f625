"""A fit in ArviZ's layout. Responses lie along one dimension, `observation`, which leaves out the missing."""

import hashlib
import json
import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl import __version__
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.parameters import fixed
from surprise_ppl.engines.model.reading import model_name
from surprise_ppl.fitting.behaviour import Behaviour, column_cells
from surprise_ppl.fitting.naming import SAMPLE_DIMS, labelled
from surprise_ppl.fitting.posterior import Posterior, Values
from surprise_ppl.fitting.threads import Progress
from surprise_ppl.responses.base import RESPONSE, Score

OBSERVATION = "observation"
_PRIOR_DRAWS, _PREDICTIVE_DRAWS = 1000, 100


def response_groups(
    posterior: Posterior, values: Values, chains: int, rng: np.random.Generator, progress: Progress
) -> dict[str, xr.Dataset]:
    behaviour, draws = posterior.behaviour, len(values.hyper) // chains
    cells = behaviour.sheet.in_order(behaviour.scored)
    counted = np.asarray(posterior.likelihood.counted)[cells]
    observed = _observed(behaviour, cells, posterior.kinds())

    def group(array: np.ndarray, chains: int, draws: np.ndarray, chosen: np.ndarray = counted) -> xr.Dataset:
        array = array if chosen.all() else array[:, chosen]
        coords = {"chain": np.arange(chains), "draw": draws, **observed.isel({OBSERVATION: chosen}).coords}
        return xr.Dataset(
            {RESPONSE: ((*SAMPLE_DIMS, OBSERVATION), array.reshape(chains, len(draws), -1))}, coords
        )

    prior = posterior.from_prior(_PRIOR_DRAWS, rng)
    kept = np.arange(0, draws, math.ceil(len(values.hyper) / _PREDICTIVE_DRAWS))
    thinned = Values(*(part[(draws * np.arange(chains)[:, None] + kept).ravel()] for part in values))
    few = Values(*(part[:_PREDICTIVE_DRAWS] for part in prior))
    pointwise = posterior.at_cells(values, cells, None, "Scoring", progress)
    groups = {
        "log_likelihood": group(pointwise, chains, np.arange(draws)),
        "posterior_predictive": group(posterior.at_cells(thinned, cells, rng), chains, kept),
        "prior": labelled(posterior, prior, 1),
        "prior_predictive": group(posterior.at_cells(few, cells, rng), 1, np.arange(_PREDICTIVE_DRAWS)),
        "observed_data": observed.isel({OBSERVATION: counted}),
    }
    if not counted.all():
        groups["held_out"] = group(pointwise, chains, np.arange(draws), ~counted)
    return groups


def _observed(behaviour: Behaviour, cells: tuple[np.ndarray, np.ndarray], kinds: np.ndarray) -> xr.Dataset:
    """Observations are numbered among all responses, so fits that score different ones line up."""
    sheet, responses = behaviour.sheet, behaviour.responses
    given = sheet.in_order(~np.isnan(responses))
    number = np.zeros(responses.shape, int)
    number[given] = np.arange(len(given[0]))
    positions = (*np.unravel_index(cells[0], tuple(sheet.sizes.values())), cells[1])
    coords = {
        dim: (OBSERVATION, np.asarray(sheet.dataset[dim].values.tolist())[position])
        for dim, position in zip((*sheet.sizes, TRIAL), positions, strict=True)
    }
    coords |= {
        "is_mass": (OBSERVATION, kinds[cells] == Score.MASS),
        OBSERVATION: (OBSERVATION, number[cells]),
    }
    if (spikes := kinds[cells] == Score.SPIKE).any():
        coords["is_spike"] = OBSERVATION, spikes
    labels = {"categories": list(map(str, behaviour.pilot.labels))} if behaviour.pilot.labels else {}
    return xr.Dataset({RESPONSE: (OBSERVATION, responses[cells], labels)}, coords)


def fixed_group(behaviour: Behaviour) -> xr.Dataset:
    """The parameters that were not fitted. Those without dimensions are JSON in its attributes."""
    candidate, variables, plain = behaviour.candidate, {}, {}
    for name, value in candidate.values.items():
        address = candidate.addresses[name]
        if name in candidate.priors:
            continue
        if isinstance(value, xr.DataArray | pd.Series):
            array = value if isinstance(value, xr.DataArray) else value.to_xarray()
            variables[name] = array.reset_coords(drop=True).drop_attrs().assign_attrs(address._asdict())
        else:
            plain[name] = {**address._asdict(), "value": value.value if isinstance(value, fixed) else value}
    for name, value in candidate.rule.options.items():
        plain[f"rule_{name}"] = {"owner": "rule", "argument": name, "value": value}
    return xr.Dataset(variables, attrs={"values": json.dumps(plain, default=_plain)})


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else {"unsaved": repr(value)}


def attributes(behaviour: Behaviour) -> dict[str, Any]:
    candidate, batch, sheet = behaviour.candidate, behaviour.batch, behaviour.sheet
    given = sheet.in_order(~np.isnan(behaviour.responses))
    outcomes = column_cells(
        batch, sheet, next(n for n in batch.plan.program.observation_arguments if n in batch.lanes.trials)
    )
    return {
        "model": model_name(candidate.model),
        "rule": type(candidate.rule).__name__,
        "response": type(candidate.response).__name__,
        "response_reads": " ".join(behaviour.pilot.inputs),
        "response_decides_outcome": int(behaviour.needs_environment),
        "engine": batch.plan.engine.name,
        "reference": batch.request.reference,
        "by": sheet.by,
        "responses_digest": _digest(behaviour.responses[given], sheet.subject_of[given[0]]),
        "outcomes_digest": _digest(outcomes[sheet.in_order(~sheet.padding)]),
        "surprise_ppl_version": __version__,
    }


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(
        b"".join(np.nan_to_num(array, nan=np.inf).tobytes() for array in arrays)
    ).hexdigest()
