"""The operations of an exponential family."""

from typing import Any, Protocol, Self

from jax import Array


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
