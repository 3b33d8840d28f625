"""A sweep's overrides as axes."""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString, RangeSweep

from surprise_ppl.errors import InputError

type Number = int | float


class Choice(NamedTuple):
    label: Any
    override: str


class Axes(NamedTuple):
    choices: dict[str, list[Choice]]  # by key; one that is not swept has a single choice
    numbers: dict[str, list[Number]]  # the axes that one program might run over; `choices` has their first


def read_axes(words: Iterable[str], loader: ConfigLoader) -> Axes:
    axes = Axes({}, {})
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(list(words))
    for key, override in {override.key_or_group: override for override in parsed}.items():
        if not override.is_sweep_override():
            axes.choices[key] = [Choice(None, str(override.input_line))]
            continue
        values = _values(override)
        if all(type(value) in (int, float) for value in values):
            values = list(dict.fromkeys(values))
            if key in ("seed", "dataset.seed") or key.startswith(("rule.", "observer.")):
                axes.numbers[key], values = values, values[:1]
            spellings = list(map(repr, values))
        else:
            distinct = dict(zip(override.sweep_string_iterator(), override.sweep_iterator(), strict=True))
            spellings, values = list(distinct), [_label(*pair) for pair in distinct.items()]
        axes.choices[key] = [
            Choice(None if key in axes.numbers else value, f"{override.get_key_element()}={spelling}")
            for value, spelling in zip(values, spellings, strict=True)
        ]
    return axes


def _label(spelling: str, value: Any) -> str:
    """Text without Hydra's quotes and escapes."""
    return value.text if isinstance(value, QuotedString) else value if isinstance(value, str) else spelling


def _values(override: Override) -> list[Any]:
    key, sweep = override.key_or_group, override.value()
    if not override.is_discrete_sweep():
        raise InputError(
            f"An interval has no values. Write '{key}=linspace(FIRST,LAST,COUNT)', or geomspace or range."
        )
    if isinstance(sweep, RangeSweep) and not sweep.step:
        raise InputError(f"The range of {key} needs a step other than 0.")
    if isinstance(sweep, RangeSweep) and not isinstance(sweep.range(), range):
        # In decimals, as typed. Hydra's own steps give 0.30000000000000004, and can pass the end.
        start, stop, step = (Decimal(str(value)) for value in (sweep.start, sweep.stop, sweep.step))
        steps = math.ceil((stop - start) / step)
        values: list[Any] = [float(start + step * taken) for taken in range(steps)]
    else:
        values = list(override.sweep_iterator())
    if not values:
        raise InputError(f"The sweep of {key} has no values.")
    return values
