"""One job of a sweep."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Job:
    name: str
    labels: dict[str, Any]  # the swept settings that tell it from the others
    folder: str = ""  # which ends in its fingerprint
    settings: dict[str, Any] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    error: str = ""  # why it can't start, if it can't


class Failure(NamedTuple):
    message: str
    traceback: str = ""  # if it is a bug
