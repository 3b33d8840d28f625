"""The observer's outputs that a response model reads.

Beside those of `observe` it may read `<summary>_last`: the belief as the last trial left it, which a rule
has yet to forget or to mix with the prior. On a first trial that is the prior.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from surprise_ppl.responses.readouts import BEFORE, LAST


def sources(name: str, available: Collection[str]) -> tuple[str, ...]:
    """The outputs that an input is made from. A column has none."""
    if name in available:
        return (name,)
    stem = name.removesuffix(LAST)
    return (stem, stem + BEFORE) if name.endswith(LAST) and stem + BEFORE in available else ()


def read(names: Iterable[str], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the inputs that come from these outputs, which are (sequences, trials, …)."""

    def value(after: Any, before: Any = None) -> Any:
        return (
            after
            if before is None
            else after.__array_namespace__().concat([before[:, :1], after[:, :-1]], axis=1)
        )

    found = {name: sources(name, outputs) for name in names}
    return {name: value(*(outputs[part] for part in parts)) for name, parts in found.items() if parts}
