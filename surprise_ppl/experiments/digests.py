"""Short names for content."""

import hashlib
import json
from typing import Any

_LENGTH = 16  # hexadecimal digits


def digest(value: Any) -> str:
    """Of anything that YAML holds. The order of a mapping's keys has no say."""
    return hashlib.sha256(json.dumps(_ordered(value), default=repr).encode()).hexdigest()[:_LENGTH]


def _ordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {repr(key): _ordered(value[key]) for key in sorted(value, key=repr)}
    return [*map(_ordered, value)] if isinstance(value, list | tuple) else value
