"""The config groups: where they are, which keys their options have, and what their `_target_` builds."""

import inspect
import pkgutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from surprise_ppl.errors import InputError, suggest

# A wheel holds conf/ inside this package. A checkout has it at the top.
_PACKAGED = Path(__file__).parent / "conf"
CONF = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "conf"
GROUPS = ("job", "observer", "dataset", "rule", "engine", "experiment")
HYDRA_SETTINGS = "surprise_ppl_command"
TARGET = "_target_"


def keys_in(name: str) -> list[str]:
    """The top-level keys of a built-in config, such as "rule/smile". Other names have none."""
    file = CONF / f"{name}.yaml"
    return [str(key) for key in OmegaConf.load(file) if key != "defaults"] if file.is_file() else []


def require_known(group: str, keys: Iterable[str], known: Collection[str], owner: str) -> None:
    for key in keys:
        if key not in known:
            options = sorted(file.stem for file in (CONF / group).glob("*.yaml"))
            homes = [f"{group}={option}" for option in options if key in keys_in(f"{group}/{option}")]
            hint = f"It belongs to {' or '.join(homes)}." if homes else suggest(key, known)
            raise InputError(f"{group}.{key} is not a setting of {owner}. {hint}")


def call_target(group: str, settings: Mapping[str, Any], *leading: Any) -> Any:
    """Calls the group's `_target_` with the `leading` arguments, and the other settings as keywords."""
    try:
        target = pkgutil.resolve_name(settings[TARGET])
    except (ImportError, AttributeError, ValueError, KeyError) as error:
        raise InputError(f"{group}.{TARGET} names nothing that can be imported: {error}.") from error
    keywords = {key: value for key, value in settings.items() if key != TARGET}
    signature = inspect.signature(target)
    require_known(group, keywords, list(signature.parameters)[len(leading) :], f"this {group}")
    try:
        signature.bind(*leading, **keywords)
    except TypeError as error:
        raise InputError(f"The {group} is {error}.") from error
    return target(*leading, **keywords)
