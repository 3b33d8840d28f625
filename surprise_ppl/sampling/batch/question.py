"""What `surprise` is asked, and the ways in which an answer can fail."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.sampling.batch.reading import Batch
from surprise_ppl.sampling.montecarlo.estimates import Estimate, tail_index
from surprise_ppl.sampling.montecarlo.space import Space

OUTPUTS = ("shannon", "bayesian", "confidence_corrected", "bayesian_reverse", "log_bayes_factor")
DEFAULT_OUTPUTS = OUTPUTS[:3]
_UNRELIABLE_TAIL, _INFINITE_TAIL = 0.6, 0.9


class UnavailableError(InputError):
    """A measure has no number. It is left out of the defaults, and is an error if it is asked for."""


def improper(site: str | None = None) -> UnavailableError:
    over = "the latent sites" if site is None else f"site {site!r}"
    return UnavailableError(
        f"The likelihood of `data` has no finite integral over {over}, so under the flat reference there is "
        'no scaled likelihood, which confidence_corrected needs. Use reference="prior".'
    )


def tail_doubts(estimate: Estimate, source: str) -> list[str]:
    """Draws give a finite mean even where the true one is infinite, so their tail must be examined."""
    index = tail_index(estimate.influences[source]) if source in estimate.influences else 0.0
    finding = f"The log ratio of the densities has a heavy tail under the {source} (index {index:.2f})"
    if index > _INFINITE_TAIL:
        raise UnavailableError(
            f"{finding}, so the divergence is infinite, or too large for draws to estimate. "
            "Use a prior with lighter tails, which keeps any noise scale away from 0."
        )
    return [f"{finding}, so a divergence and its standard error may be too small."] * (
        index > _UNRELIABLE_TAIL
    )


class Answers(Protocol):
    """A way to compute the measures."""

    doubts: list[str]

    @property
    def description(self) -> str: ...

    def estimate(self, output: str) -> Estimate: ...


@dataclass(frozen=True)
class Question:
    data: Batch
    given: Batch | None
    sites: tuple[str, ...] | None
    reference: Reference

    def __post_init__(self) -> None:
        shapes = {site.name: site.shape for site in self.data.program.latents}
        for name in self.sites or ():
            if name not in shapes:
                raise InputError(
                    f"`sites` has {name!r}, which is not a latent sample site. {suggest(name, shapes)}"
                )
        earlier = {site.name: site.shape for site in (self.given or self.data).program.latents}
        for name in {**shapes, **earlier}:
            if shapes.get(name) != earlier.get(name):
                raise InputError(
                    f"The latent site {name!r} has shape {shapes.get(name)} with `data` but "
                    f"{earlier.get(name)} with `given`. Both must be about the same latents: declare every "
                    "unit's, and pick those of a batch with an index argument."
                )

    @cached_property
    def space(self) -> Space:
        return Space.of(self.data.model, self.data.program)

    @property
    def is_marginal(self) -> bool:
        return self.sites is not None and len(self.sites) < len(self.data.program.latents)
