"""What a study's scores are scores of, which decides what they can be compared with."""

import numpy as np

from surprise_ppl.engines.model.forms import MOVED_OPERANDS
from surprise_ppl.engines.model.reading import model_name
from surprise_ppl.engines.model.sites import Site
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.tasks import truths

_VALUE_KEEPING = {*MOVED_OPERANDS, "convert_element_type"}


def true_site(study: Study) -> Site | None:
    """The latent site whose true value the data hold, if there is one."""
    known = truths(study.sample.dataset)
    for site in study.plan.program.latents:
        if site.name in known:
            truth = known[site.name]
            if truth.shape[truth.dims.index("trial") + 1 :] == site.shape:
                return site
    return None


def is_angle(site: Site) -> bool:
    return site.density is not None and site.density.get("period") is not None


def scored_outcome(study: Study) -> str:
    """Such as "density of x". A density, a probability and a density of log x are on different scales."""
    program, sample = study.plan.program, study.sample
    parts = []
    for site in program.observed:
        arguments = [name for name in program.observed_through(site) if name in sample.columns]
        columns = [sample.dataset[sample.columns[name]] for name in arguments]
        names = ", ".join(str(column.attrs.get("column", column.name)) for column in columns)
        steps, _ = program.graph.needed_for([site.evidence])
        if site.is_factor or site.scaled or any(step.primitive.name not in _VALUE_KEEPING for step in steps):
            parts.append(f"{model_name(study.request.model)}'s own function of {names}")
        else:
            values = [sample.trials[name].values for name in arguments]
            parts.append(f"{_measure(site, values)} of {names}")
    return " and ".join(sorted(parts))


def _measure(site: Site, observed: list[np.ndarray]) -> str:
    try:
        return "probability" if site.kind.support.is_discrete else "density"  # type: ignore[attr-defined]
    except AttributeError, NotImplementedError:  # the support is that of its components
        has_fractions = any((np.nan_to_num(values * 1.0) % 1).any() for values in observed)
        return "density" if has_fractions else f"{site.label} likelihood"
