"""Checking a batch against the model's supports and constraints, before anything is computed from it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.model.graph import Lookup, Slot
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import BoundModel, Values
from surprise_ppl.sampling.montecarlo.space import Space
from surprise_ppl.sampling.montecarlo.traced import Traced

_PRIOR_DRAWS = 1024


def validate(
    model: BoundModel, program: Program, constants: Sequence[Any], arguments: Mapping[str, Any], source: str
) -> None:
    graph, lookups = program.graph, program.lookups
    known = dict(zip(graph.constants, constants, strict=True))
    known |= {slot: arguments[name] for name, slot in program.slots.items()}

    def at(slots: Iterable[Slot], latents: Values) -> dict[Slot, Any]:
        slots = list(slots)
        return dict(zip(slots, graph.evaluate(slots, known, latents), strict=True))

    def everything(_: None) -> tuple[dict[Slot, Any], list[Any]]:
        slots = [
            slot for site in program.sites for slot in (site.weight, *(v.holds for v in site.validities))
        ]
        slots += [slot for site in program.sites for slot in (site.value, *dict(site.parameters).values())]
        return at(slots, {}), [lookup.out_of_range(graph, known) for lookup in lookups]

    def for_some_latents(slot: Slot) -> np.ndarray:
        space = Space.of(model, program)
        if not space.can_draw:
            return np.ones(graph.shape(slot), bool)
        draws = space.prior_values(_PRIOR_DRAWS, np.random.default_rng(0))
        example = {name: rows[0] for name, rows in draws.items()}
        return Traced.of(lambda latents: at([slot], latents)[slot], example).each(draws).any(axis=0)

    values, outside = Traced.of(everything, None).once(None)
    for lookup, is_outside in zip(lookups, outside, strict=True):
        if is_outside:
            raise _index_error(lookup, arguments, source)
    for site in program.sites:
        for part, requirement, holds in site.validities:
            broken = ~values[holds] & (values[site.weight] != 0)
            if broken.any() and holds in program.forms:
                broken &= ~for_some_latents(holds)
            if broken.any():
                index = tuple(np.argwhere(broken)[0].tolist())
                found = np.array2string(
                    values[site.value if part == "value" else site[part]][index], threshold=8
                )
                raise InputError(
                    f"The {part} of site {site.name!r} ({site.label}) must be {requirement}. "
                    f"Found {found}{_element(index)} with `{source}`."
                )
    if not any(values[site.weight].any() for site in program.observed):
        raise InputError(f"Nothing in `{source}` was observed: every element is NaN or masked.")


def _element(index: tuple[int, ...]) -> str:
    return f" at element {list(index)}" if index else ""


def _index_error(lookup: Lookup, arguments: Mapping[str, Any], source: str) -> InputError:
    ranges = " and ".join(f"0 to {limit}" for limit in lookup.limits)
    name = lookup.arguments[0]
    values = np.asarray(arguments[name])
    suspects = np.argwhere((values < 0) | (values > max(lookup.limits)))
    index = tuple(suspects[0].tolist()) if len(suspects) else None
    found = f"It comes from {name}" if index is None else f"Found {name} = {values[index]}{_element(index)}"
    return InputError(f"An index in the model is outside its range, {ranges}. {found} in `{source}`.")
