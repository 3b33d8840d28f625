"""What a conjugate family provides: a density in closed form, and its pairing with a model's sites.

A density is held in coordinates that are affine in its natural parameters, so multiplying densities adds
their coordinates. Arrays end in the axes (blocks, sequences).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import Statistic
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Finding, Trial
from surprise_ppl.numerics.special import bounded_exp


class Density(Protocol):
    """A pytree of coordinates. A `step` is second − first, known better than their difference is."""

    def is_proper(self) -> Array: ...

    def is_finite(self) -> Array: ...

    def divergence(self, second: Self, step: Self) -> Array:
        """KL(self ‖ second)."""

    def curvature(self, step: Self) -> Array:
        """The second derivative of the log normaliser along the step."""

    def log_ratio(self, second: Self, step: Self) -> Array:
        """log self(θ) − log second(θ), at θ the mean of the second."""

    def entropy(self) -> Array: ...

    def moments(self, origin: Any) -> Moments: ...


class Moments(Protocol):
    """What is kept of a mixture when one density takes its place."""

    def merged(self, other: Self, share: Array) -> Self:
        """Those of a mixture in which `other` has this share."""

    def log_spread(self) -> Array:
        """A cheap stand-in for the entropy, by whose growth the loss in a merger is judged."""

    def matched(self) -> tuple[Any, Array | None]:
        """The density with these moments, and its origin."""


class Located(Protocol):
    """A density with a location, whose coordinates are taken about an origin.

    With the origin kept at the belief's mean, data far from zero cost no accuracy.
    """

    def offset(self) -> Array:
        """The mean, less the origin."""

    def recentred(self, shift: Array) -> Self:
        """The same density, about origin + shift."""

    def retained(self) -> Array:
        """The share of a number that survives the worst cancellation in using these coordinates."""


class NotConjugateError(Exception):
    """The message says which site breaks conjugacy."""


class Belief(NamedTuple):
    density: Any  # It is a Gaussian, a Gamma or a Dirichlet, in its family's coordinates.
    origin: Array | None = None  # of a located density's coordinates


class Likelihood:
    """One observed site on one trial. Its batch elements lie on the axis before the sequences.

    The beliefs that its methods are given hold, on that axis, the block which each element reads.
    """

    block: Array

    def statistic(self, origin: Array | None) -> Any:
        """What each element adds to a density's coordinates."""
        raise NotImplementedError

    def log_density(self, belief: Belief) -> Array:
        """log p(x | θ), at θ the belief's mean."""
        raise NotImplementedError

    def log_evidence(self, belief: Belief) -> Array | None:
        """log P(x) of each element alone, where there is a shorter way to it than the engine's."""
        return None

    def prediction(self, belief: Belief) -> Array:
        """E x. An event's axis comes before the elements'."""
        raise NotImplementedError

    def prediction_error(self, belief: Belief, value: Array) -> Array:
        """x − E x. `value` is the site's, with NaN where it carries no weight."""
        return value - self.prediction(belief)

    def prediction_change(self, belief: Belief, moved: Any, added: Any, dropped: Array | float) -> Array:
        """E x under `moved` less that under the belief, where moved = (1 − dropped)·belief + added."""
        raise NotImplementedError

    def findings(self) -> list[Finding]:
        return []


@dataclass(frozen=True)
class Pairing:
    """A conjugate reading of a program. Making one raises `NotConjugateError` if it would be wrong."""

    program: Program

    @property
    def blocks(self) -> int:
        """How many independent parts the latent has."""
        raise NotImplementedError

    @property
    def flat_is_improper(self) -> bool:
        return False

    @property
    def class_axes(self) -> dict[str, bool]:
        return {}

    @property
    def sums_squares(self) -> bool:
        """Whether the density holds a sum of squares about its origin."""
        return False

    @property
    def reads_one_block(self) -> bool:
        """Whether a trial observes a single element."""
        return sum(math.prod(site.batch_shape) for site in self.program.observed) == 1

    @property
    def evidence(self) -> tuple[Site, ...]:
        """The sites that must be conjugate to the latents: the trial's, and the prior's conditions."""
        return self.program.observed + self.program.conditions

    def prior(self, settings: Trial) -> Belief:
        """As the latent sites declare it, before any conditions."""
        raise NotImplementedError

    def flat(self, like: Any) -> Any:
        """The coordinates of Lebesgue measure on the latent sites, as the model declares them."""
        raise NotImplementedError

    def likelihood(self, site: Site, trial: Trial) -> Likelihood:
        raise NotImplementedError

    def summary(self, belief: Belief, site: Site, statistic: Statistic) -> Array:
        """Elements are in the site's order, in any shape that ends in the sequences."""
        raise NotImplementedError

    def entropy(self, density: Any) -> Array:
        """The entropy of each block, on the latent sites as the model declares them."""
        return density.entropy()

    @property
    def lines(self) -> int | None:
        """Of how many densities on a line each block is the product, if it is such a product."""
        raise NotImplementedError

    def consistent(self, step: Any) -> Any:
        """With any redundant coordinate worked out again, since each was rounded on its own."""
        return step

    def bounded(self, density: Any) -> Any:
        """The density with the same mode that is finite at the edges of its support."""
        return density

    def log_density_at_mode(self, density: Any, other: Any) -> Array:
        """Of each block, on the latent site as the model declares it, at the mode of `other`."""
        raise NotImplementedError

    def require_constant(self, site: Site, varying: Iterable[str] = ()) -> None:
        """Only the named parameters of the site may depend on the latents."""
        slots = {name: slot for name, slot in site.parameters if name not in varying}
        slots |= {"scale or mask": site.weight} | ({"value": site.value} if site.observed else {})
        for name, slot in slots.items():
            if slot in self.program.forms:
                raise NotConjugateError(f"the {name} of site {site.name!r} depends on a latent site")


def mismatch(site: Site, latent: Site) -> NotConjugateError:
    return NotConjugateError(
        f"site {site.name!r} ({site.kind.__name__}) has no closed-form update with site "
        f"{latent.name!r} ({latent.kind.__name__})"
    )


def by_element(values: Array, site: Site) -> Array:
    """(*batch, *event, sequences) as (*event, elements, sequences)."""
    event_shape = values.shape[len(site.batch_shape) : -1]
    flat = values.reshape(-1, *event_shape, values.shape[-1])
    return flat.transpose(*range(1, flat.ndim - 1), 0, -1)


def in_site_shape(values: Array, site: Site) -> Array:
    """(*event, elements, sequences) as (*batch, *event, sequences)."""
    values = jnp.moveaxis(values, -2, 0)
    values = jnp.broadcast_to(values, (math.prod(site.batch_shape), *values.shape[1:]))
    return values.reshape(*site.batch_shape, *values.shape[1:])


def read(trial: Trial, site: Site, parameter: str, latents: float | None = None) -> Array:
    """A site's parameter, by element, with every latent set to the given number."""
    return by_element(trial.model.value(site[parameter], latents), site)


# Some families are products of densities on the real line, on which mixtures are integrated. Each has a
# centre, a width, and a log density up to a constant. Their arrays end in the axes (factors, sequences).


class NormalLine(NamedTuple):
    centre: Array
    width: Array

    def log_kernel(self, at: Array) -> Array:
        return -0.5 * ((at - self.centre) / self.width) ** 2


class LogGammaLine(NamedTuple):
    """The logarithm of a Gamma variable."""

    shape: Array
    rate: Array

    @property
    def centre(self) -> Array:
        return jnp.log(jnp.maximum(self.shape, 1) / self.rate)

    @property
    def width(self) -> Array:
        return jnp.maximum(self.shape, 1) ** -0.5

    def log_kernel(self, at: Array) -> Array:
        gap = at - jnp.log(self.shape / self.rate)
        return self.shape * (gap + 1 - bounded_exp(gap))


class LogitBetaLine(NamedTuple):
    """The log odds of a Beta variable."""

    first: Array
    second: Array

    @property
    def centre(self) -> Array:
        return jnp.log(jnp.maximum(self.first, 1) / jnp.maximum(self.second, 1))

    @property
    def width(self) -> Array:
        return jnp.minimum(1 / self.first + 1 / self.second, 1) ** 0.5

    def log_kernel(self, at: Array) -> Array:
        return self.first * jax.nn.log_sigmoid(at) + self.second * jax.nn.log_sigmoid(-at)


type Line = NormalLine | LogGammaLine | LogitBetaLine
