"""What a model may do with labels, which reach it as the numbers 0, 1, 2 and so on."""

import math
from collections.abc import Mapping
from typing import Any

import numpyro.distributions as dist
import pandas as pd

from surprise_ppl.drivers.plan import Plan
from surprise_ppl.errors import InputError, listed


def count_classes(plan: Plan) -> int | None:
    """How many labels the observation can take, if it takes labels."""
    site = plan.program.observed[0]
    if site.kind in (dist.BernoulliProbs, dist.BernoulliLogits):
        return 2
    if site.kind in (dist.CategoricalProbs, dist.CategoricalLogits):
        return math.prod(plan.program.graph.shape(site.parameters[0][1])[-1:])
    return None


def require_meaningful_labels(plan: Plan, categories: Mapping[str, list[Any]]) -> None:
    """Labels are numbered in order. Those numbers must be classes, indices or a 0/1 flag, never amounts."""
    for name, labels in categories.items():
        holds = f"{name} holds the labels {listed(labels)}"
        if name in plan.program.observation_arguments:
            site, classes = plan.program.observed[0], count_classes(plan)
            if classes is None:
                raise InputError(f"{holds}, but site {site.name!r} ({site.label}) needs numbers.")
            if classes != len(labels):
                cure = "Drop or merge labels with `where` or `recode`"
                if classes > len(labels):
                    cure = "List them all in `categories`"
                raise InputError(f"{holds}, but site {site.name!r} has {classes} classes. {cure}.")
        elif plan.program.arguments[name].kind == "integer":
            sizes = [max(each.limits) + 1 for each in plan.program.lookups if each.arguments == (name,)]
            if sizes and len(labels) < min(sizes):
                raise InputError(
                    f"{holds}, but it chooses among {min(sizes)} entries. List them all in `categories`."
                )
        elif len(labels) != 2 or _are_amounts(labels):
            raise InputError(f"{holds}, but the model uses it as a number.")


def _are_amounts(labels: list[Any]) -> bool:
    numbers = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce")
    return bool(numbers.notna().all()) and numbers.tolist() != [0, 1]
