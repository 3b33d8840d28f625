"""What the grid and the particle engine both know of a model before any trial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from jax import Array

from surprise_ppl.engines.interface import BY_BLOCK, Belief, Demands, Engine
from surprise_ppl.engines.nodes.space import Space, density_of
from surprise_ppl.model.sites import Site

_SELECTING = {"gather": slice(1, None), "dynamic_slice": slice(1, None), "select_n": slice(1)}


@dataclass(frozen=True)
class NodeEngine:
    space: Space
    reason: str  # why it was chosen
    fallback: Engine | None
    vectorised = False
    remembers = True
    costly = frozenset[str]()
    blocks = 1

    @property
    def flat_is_improper(self) -> bool:
        return self.space.underdetermined

    @property
    def class_axes(self) -> Mapping[str, bool]:
        site = self.space.program.observed[0]
        mean = density_of(site).get("mean")
        has_classes = mean is not None and self.space.program.graph.shape(mean) != site.shape
        found = {site.name: has_classes or site.label == "Multinomial"}
        form = self.space.program.forms.get(dict(site.parameters).get("probs", -1))
        # Markers stand for coordinates here, so a site is matched by its slot, not by its form.
        return found | {
            s.name: found[site.name] and bool(form) and self._is_probs(s) for s in self.space.sites
        }

    def _is_probs(self, latent: Site) -> bool:
        graph, slot = self.space.program.graph, self.space.program.observed[0]["probs"]
        while slot != latent.value and (step := graph.producers.get(slot)):
            if step.name not in ("broadcast_in_dim", "squeeze", "dynamic_slice", "convert_element_type"):
                return False
            slot = step.inputs[0]
        return slot == latent.value

    @cached_property
    def _site_of_blocks(self) -> str | None:
        """A plate of independent latents, among which an argument chooses."""
        program = self.space.program
        for step in program.graph.steps:
            choosers = step.inputs[_SELECTING.get(step.name, slice(0))]
            form = next((program.forms[slot] for slot in step.inputs if slot in program.forms), None)
            if (
                not form
                or any(slot in program.forms for slot in choosers)
                or not program.arguments_behind(choosers)
            ):
                continue
            for site in self.space.sites:
                independent = not any(slot in program.forms for _, slot in site.parameters)
                narrowed = math.prod(program.graph.shape(step.outputs[0])) < math.prod(site.shape)
                if site.name in form.sites and independent and narrowed and math.prod(site.batch_shape) > 1:
                    return site.name
        return None

    @cached_property
    def refusals(self) -> Mapping[str, str]:
        found, sites, observed = {}, self.space.sites, self.space.program.observed[0]
        if self._site_of_blocks:
            found[BY_BLOCK] = found["confidence_corrected"] = (
                f"each trial reads one block of site {self._site_of_blocks!r}, and only the conjugate "
                "engine can treat blocks apart. Use Bayes, Leaky or ChangePoint, or give each block a "
                "sequence of its own"
            )
        if density_of(observed).get("mean") is None:
            reason = f"NumPyro gives no mean for site {observed.name!r} ({observed.label})"
            found |= dict.fromkeys(
                ("prediction", "prediction_error", "learning_rate", "absolute_error", "squared_error"), reason
            )
        if len(sites) > 1 and self.space.extents:
            names = [f"{site.name}_mode{suffix}" for site in sites for suffix in ("", "_before")]
            found |= dict.fromkeys(
                names, "the mode of one site among several has no accurate estimate. Use its mean"
            )
        return found

    def stronger(self) -> Engine | None:
        return self.fallback

    def numbers_held(self, demands: Demands) -> int:
        raise NotImplementedError("lanes advance one at a time, so tiles have no width to choose")

    def same(self, first: Belief, second: Belief) -> Array:
        raise NotImplementedError("lanes advance one at a time, so sequences are never cut into pieces")
