"""A program's values for one trial in every lane."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.model.forms import MOVED_OPERANDS
from surprise_ppl.engines.model.graph import Slot, Step
from surprise_ppl.engines.model.program import DTYPES, Program
from surprise_ppl.engines.model.sites import Site

type _Known = Mapping[Slot, Any]


@dataclass(frozen=True)
class Evaluation:
    """Arguments and results have lanes on their last axis."""

    program: Program
    constants: Sequence[Array]
    arguments: Mapping[str, Array]

    def in_each_lane[Result](self, compute: Callable[[_Known], Result]) -> Result:
        """`compute` is given the graph's inputs for one lane."""
        program = self.program
        constants = dict(zip(program.graph.constants, self.constants, strict=True))
        inputs = {
            program.slots[name]: value.astype(DTYPES[program.arguments[name].kind])
            for name, value in self.arguments.items()
        }
        return jax.vmap(lambda inputs: compute({**constants, **inputs}), in_axes=-1, out_axes=-1)(inputs)

    def _one(self, slot: Slot, known: _Known, latents: Mapping[str, Any], *apply: Any) -> Array:
        return jnp.asarray(self.program.graph.evaluate([slot], known, latents, *apply)[0])

    def _filled(self, sites: Sequence[Site], value: float) -> dict[str, Array]:
        types = self.program.graph.types
        return {site.name: jnp.full(site.shape, value, types[site.value].dtype) for site in sites}

    def value(self, slot: Slot, latents: float | None = None) -> Array:
        """The slot's value, with every latent set to the given number."""
        filled = {} if latents is None else self._filled(self.program.latents, latents)
        return self.in_each_lane(lambda known: self._one(slot, known, filled))

    def derivative(self, slot: Slot, sites: Sequence[Site], joint: bool) -> Array:
        """The coefficients of a value that is affine in these sites, on a new first axis.

        There is one for each latent element if `joint`. Otherwise the value must be selective, and
        there is only that of the element which it selects.
        """
        sizes = [math.prod(site.shape) for site in sites]
        zeros = self._filled(sites, 0.0)

        def along(known: _Known, direction: Array) -> Array:
            parts = jnp.split(direction, [sum(sizes[: end + 1]) for end in range(len(sizes) - 1)])
            tangents = {site.name: part.reshape(site.shape) for site, part in zip(sites, parts, strict=True)}
            return jax.jvp(lambda at: self._one(slot, known, at).astype(float), (zeros,), (tangents,))[1]

        directions = jnp.eye(sum(sizes)) if joint else jnp.ones((1, sum(sizes)))
        return self.in_each_lane(lambda known: jax.vmap(lambda row: along(known, row))(directions))

    def source(self, slot: Slot, site: Site) -> Array:
        """For a selective value, the flat index of the site's element that each element depends on."""
        forms, graph = self.program.forms, self.program.graph
        size = math.prod(site.shape)
        if size == 1:
            return self.in_each_lane(lambda _: jnp.zeros(graph.shape(slot), int))

        def follow(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
            carried = [operand for slot, operand in zip(step.inputs, operands, strict=True) if slot in forms]
            if not carried or step.name in MOVED_OPERANDS:
                return step.apply(operands)
            (output,) = step.outputs
            return [jnp.broadcast_to(carried[0], graph.shape(output)).astype(graph.types[output].dtype)]

        indices = {site.name: jnp.arange(size, dtype=float).reshape(site.shape)}
        return self.in_each_lane(lambda known: self._one(slot, known, indices, follow)).astype(int)
