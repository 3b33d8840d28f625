"""What kind of value a site takes."""

from typing import Literal, NamedTuple

import numpyro.distributions as dist
from numpyro.distributions import constraints

from surprise_ppl.engines.model.densities import elementwise
from surprise_ppl.numerics.circle import is_circular

type Kind = Literal["classes", "counts", "circle", "positive", "fraction", "real"]


class Outcomes(NamedTuple):
    kind: Kind
    classes: int = 0

    @classmethod
    def of(cls, fn: dist.Distribution) -> Outcomes:
        if isinstance(fn, dist.CategoricalProbs | dist.CategoricalLogits):
            return cls("classes", fn.probs.shape[-1])
        support = elementwise(fn.support)
        if isinstance(support, type(constraints.boolean)):
            return cls("classes", 2)
        if support.is_discrete:
            return cls("counts")
        if is_circular(support):
            return cls("circle")
        if isinstance(support, type(constraints.unit_interval)):
            return cls("fraction")
        return cls(
            "positive"
            if isinstance(support, type(constraints.positive) | type(constraints.nonnegative))
            else "real"
        )

    @property
    def are_discrete(self) -> bool:
        return self.kind in ("classes", "counts")
