"""The config: its groups and their keys, the spelling of overrides, and the copy that a run saves."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeGuard

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from surprise_ppl.errors import InputError, suggest

# A wheel holds conf/ inside this package. A checkout has it at the top.
_PACKAGED = Path(__file__).parent / "conf"
CONF = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "conf"
GROUPS = ("job", "observer", "dataset", "rule", "engine", "experiment")
HYDRA_SETTINGS = "surprise_ppl_command"
TARGET = "_target_"
CUSTOM = "custom"  # The option that stands for the user's own code.
ADDRESS_KEYS = {"observer": "model", "rule": TARGET}  # The key that names that code, in each group.
# A learner has no rule and no engine, so these settings replace whatever the config has.
OF_A_LEARNER = {"rule": {TARGET: "surprise_ppl.rules.Bayes"}, "engine": {"name": "auto"}}
_ADDRESS = re.compile(r"(.+\.py|[\w.]+):[^\W\d]\w*")
_BETWEEN_CHOICES = re.compile(r",(?![^()]*\))")  # A comma within Beta(2,2) separates nothing.
_SPACED = re.compile(r"(lin|geom)space\((.*)\)")
_SPACED_DIGITS = 6  # These are few enough to retype in `.sel`.
typed_command = ContextVar("typed_command", default="surprise-ppl")
_DIGEST_LENGTH = 16  # The length is in hexadecimal digits.


def is_address(value: Any) -> TypeGuard[str]:
    """Whether the value names Python code, as FILE.py:NAME or MODULE:NAME."""
    return isinstance(value, str) and bool(_ADDRESS.fullmatch(value))


def options_of(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def keys_in(name: str) -> list[str]:
    """Return the top-level keys of a built-in config, such as "rule/smile", or none for any other name."""
    file = CONF / f"{name}.yaml"
    return [str(key) for key in OmegaConf.load(file) if key != "defaults"] if file.is_file() else []


def require_known(group: str, keys: Iterable[str], known: Collection[str], owner: str) -> None:
    for key in keys:
        if key not in known:
            homes = [f"{group}={name}" for name in options_of(group) if key in keys_in(f"{group}/{name}")]
            hint = f"It belongs to {' or '.join(homes)}." if homes else suggest(key, known)
            raise InputError(f"{group}.{key} is not a setting of {owner}. {hint}")


def refuse_overrides(overrides: Iterable[str], keys: Collection[str], owner: str) -> None:
    """Refuse what was typed for any of these top-level keys, which the `owner` does not read."""
    for override in overrides:
        if re.split(r"[.=]", override.lstrip("+~"))[0] in keys:
            raise InputError(f"{override.lstrip('+')} has no effect on {owner}.")


def as_override(word: str, in_sweep: bool) -> str:
    """Spell KEY=VALUE for Hydra, adding the `+` and the quotes that the user may leave out."""
    if word.startswith("~") and not word.startswith("~/"):
        return word
    key, equals, value = word.partition("=")
    if not equals:
        hint = "For a table, write dataset=table dataset.path=FILE." if Path(word).exists() else ""
        raise InputError(f"{word!r} is not of the form KEY=VALUE. {hint or 'See surprise-ppl --help.'}")
    group, dot, _ = key.lstrip("+").partition(".")
    if group in GROUPS:
        # Keys within a group are checked later, against the arguments of the function that takes them.
        key = "++" * bool(dot) + key.lstrip("+")
    elif group == "hydra" and value.startswith("~"):
        value = str(Path(value).expanduser())
    if spaced := _SPACED.fullmatch(value):
        return f"{key}=[{','.join(_spaced(word, *spaced.groups()))}]"
    texts = _BETWEEN_CHOICES.split(value)
    texts = texts if in_sweep and all(texts) else [value]
    for spelling in (value, ",".join(QuotedString(text, Quote.single).with_quotes() for text in texts)):
        try:
            OverridesParser.create().parse_override(f"{key}={spelling}")
        except HydraException:
            if value.startswith(("[", "{", "'", '"')):
                break
        else:
            return f"{key}={spelling}"
    raise InputError(
        f"Cannot read {word!r}. Write KEY=VALUE, KEY=[a,b] or KEY={{a:b}} as one shell word, with unusual "
        "values in quotes; keys with unusual characters need a YAML file."
    )


def _spaced(word: str, kind: str, arguments: str) -> list[str]:
    """Return the values of linspace(first, last, count) or geomspace(first, last, count)."""
    forward, back = (math.log, math.exp) if kind == "geom" else (float, float)
    try:
        first, last, count = arguments.split(",")
        start, stop, steps = forward(float(first)), forward(float(last)), int(count) - 1
        values = [back((start * (steps - step) + stop * step) / steps) for step in range(max(steps, 0) + 1)]
        if steps > 0 and all(map(math.isfinite, values)):
            return list(dict.fromkeys(f"{value:.{_SPACED_DIGITS}g}" for value in values))
    except ValueError, ZeroDivisionError:
        pass
    ends = "positive ends" if kind == "geom" else "finite ends"
    raise InputError(
        f"Cannot read {word!r}. Write {kind}space(FIRST,LAST,COUNT), with {ends} and a count from 2."
    )


def config_text(settings: Mapping[str, Any]) -> str:
    """Write out every setting as YAML, which can be run again without any config group."""
    return OmegaConf.to_yaml(_escaped({"defaults": [HYDRA_SETTINGS, "_self_"], **settings}))


def _escaped(value: Any) -> Any:
    """Escape `${` in text, so that it is not taken for an interpolation when it is read back."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def digest(value: Any) -> str:
    """Return a short hash of anything that YAML can hold. The order of a mapping's keys does not matter."""
    return hashlib.sha256(json.dumps(_ordered(value), default=repr).encode()).hexdigest()[:_DIGEST_LENGTH]


def _ordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {repr(key): _ordered(value[key]) for key in sorted(value, key=repr)}
    return [*map(_ordered, value)] if isinstance(value, list | tuple) else value
