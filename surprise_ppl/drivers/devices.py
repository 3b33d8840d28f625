"""The machine that a batch runs on: its devices, its cores and its memory."""

import os
from typing import Any, Literal, NamedTuple

import jax

from surprise_ppl.errors import InputError, suggest

type Device = Literal["auto", "cpu", "gpu", "tpu"]
_KINDS = ("auto", "cpu", "gpu", "tpu")
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
_SURELY_FITS = 2**28  # This many bytes need no check.
_USABLE_SHARE = 0.8
_WAYS_OUT = (
    "Ask for fewer `outputs`, stream them to a file with `store`, or keep summaries with sp.summarise."
)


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
        """How many chunks run at once. A chunk keeps one core of each CPU device busy."""
        return max(1, cores() // len(self.members)) if self.is_cpu else 1

    def __str__(self) -> str:
        return f"{len(self.members)} × {self.members[0].device_kind}"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def require_memory(size: int, what: str, cure: str) -> None:
    if size > _SURELY_FITS:
        import psutil

        if size > _USABLE_SHARE * (free := psutil.virtual_memory().available):
            raise InputError(
                f"{what} would take {gigabytes(size)}, and {gigabytes(free)} of memory is free. {cure}"
            )


def require_arrays_fit(size: int) -> None:
    require_memory(size, "The result", _WAYS_OUT)
