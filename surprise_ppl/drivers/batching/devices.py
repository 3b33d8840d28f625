"""The devices that a batch runs on."""

import os
from typing import Any, Literal, NamedTuple

import jax

from surprise_ppl.errors import InputError, suggest

type Device = Literal["auto", "cpu", "gpu", "tpu"]
_KINDS = ("auto", "cpu", "gpu", "tpu")


def cores() -> int:
    return os.process_cpu_count() or 1


class Devices(NamedTuple):
    """All local devices of one kind."""

    members: tuple[Any, ...]

    @classmethod
    def of(cls, kind: Device) -> Devices:
        if kind not in _KINDS:
            raise InputError(f"There is no device {kind!r}. {suggest(kind, _KINDS)}")
        try:
            return cls(tuple(jax.local_devices(backend=None if kind == "auto" else kind)))
        except RuntimeError:
            cure = "surprise-ppl's `cuda` extra" if kind == "gpu" else "jax[tpu]"
            raise InputError(
                f"JAX finds no {kind.upper()} here, only {jax.default_backend()}. "
                f"If there is one, install {cure}."
            ) from None

    @property
    def is_cpu(self) -> bool:
        return self.members[0].platform == "cpu"

    @property
    def threads(self) -> int:
        """How many tiles run at once. A tile keeps one core of each CPU device busy."""
        return max(1, cores() // len(self.members)) if self.is_cpu else 1

    def __str__(self) -> str:
        return f"{len(self.members)} × {self.members[0].device_kind}"
