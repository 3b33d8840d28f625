"""What a run records of itself, so that it can be repeated."""

import platform
import re
from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from typing import Any

import yaml
from omegaconf import OmegaConf

from surprise_ppl import __version__
from surprise_ppl.drivers.batching.devices import Device, Devices
from surprise_ppl.experiments.groups import HYDRA_SETTINGS

_PACKAGES = ("jax", "jaxlib", "numpyro", "numpy", "scipy", "pandas", "xarray", "hydra-core")


def config_text(settings: Mapping[str, Any]) -> str:
    """A primary config that needs no group, since every setting is written out."""
    return OmegaConf.to_yaml(_escaped({"defaults": [HYDRA_SETTINGS, "_self_"], **settings}))


def versions_text(command: str, seed: Any, device: Device) -> str:
    record = {
        "command": command,
        "finished": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seed": seed,
        "surprise-ppl": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in _PACKAGES},
        "platform": platform.platform(),
        "device": str(Devices.of(device)),
    }
    return yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=float("inf"))


def _escaped(value: Any) -> Any:
    """Text that holds `${` must not be taken for an interpolation when it is read back."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
