"""What all learning rules share: checked parameters, and a place in JAX's pytrees."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from surprise_ppl.engines.interface import Belief, Beliefs, Blend, Encounter, Mixing
from surprise_ppl.errors import InputError

type Parameter = Any  # a number, a list or array to sweep, or a DataArray to align


def between(low: float, high: float) -> Any:
    """A rule's parameter, with its closed range."""
    return dataclasses.field(metadata={"range": (low, high)})


@dataclasses.dataclass(frozen=True)
class Rule:
    """A way to learn. A subclass is a frozen dataclass that defines `learn`.

    Fields made by `between` are parameters, which can be swept and fitted. Others are fixed options.
    """

    has_gamma: ClassVar[bool] = False
    needs_scaled_likelihood: ClassVar[bool] = False
    needs_bound: ClassVar[bool] = False  # KL(scaled likelihood ‖ belief)
    needs_prior_evidence: ClassVar[bool] = False
    forgets: ClassVar[bool] = True  # so that the recent past alone sets the belief
    works_by_block: ClassVar[bool] = False  # it changes only the blocks that a trial reads

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda rule: (tuple(rule.parameters.values()), tuple(rule.options.items())),
            lambda options, values: cls.unchecked(
                dict(zip(cls.ranges(), values, strict=True)), dict(options)
            ),
        )

    def __post_init__(self) -> None:
        for name, value in self.parameters.items():
            if isinstance(value, Distribution) or any(map(_is_traced, jax.tree.leaves(value))):
                continue
            values = np.ravel(np.asarray(value, object))
            low, high = self.ranges()[name]
            for one in values:
                if not (isinstance(one, int | float | np.number) and low <= one <= high):
                    raise InputError(f"{self.requirement(name)}, not {one!r}.")

    @classmethod
    def unchecked(cls, parameters: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> Self:
        rule = object.__new__(cls)
        vars(rule).update(parameters, **options or {})
        return rule

    @classmethod
    def ranges(cls) -> dict[str, tuple[float, float]]:
        return {field.name: field.metadata["range"] for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    def requirement(cls, name: str) -> str:
        low, high = cls.ranges()[name]
        span = f"{low:g} or more" if np.isinf(high) else f"from {low:g} to {high:g}"
        return f"{cls.__name__}'s {name} must be a number, {span}"

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {name: getattr(self, name) for name in self.ranges()}

    @property
    def options(self) -> dict[str, Any]:
        return {
            f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name not in self.ranges()
        }

    @property
    def mixing(self) -> Mixing | None:
        """How the rule's beliefs are mixtures, if they are."""
        return None

    def prepare(self, beliefs: Beliefs, belief: Belief) -> Belief:
        """The belief just before a trial, observed or not."""
        return belief

    def learn(self, encounter: Encounter) -> tuple[Blend, Array | None]:
        """The next belief, and the adaptation rate γ if the rule has one."""
        raise NotImplementedError


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
