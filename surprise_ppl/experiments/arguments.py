"""From what the user typed to what Hydra is given."""

import re
from pathlib import Path
from typing import NamedTuple, NoReturn

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from surprise_ppl import __version__
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.groups import GROUPS

_DEMONSTRATION = "experiment=smile_vs_delta"
_VARIES_DEMONSTRATION = re.compile(r"\+*(hydra[./]|dataset\.|job\.|save\.|seed=|units=)")


class Arguments(NamedTuple):
    for_hydra: list[str]
    swept_options: dict[str, list[str]]  # of the groups that a multirun sweeps


def read_arguments(typed: list[str]) -> Arguments:
    parser = get_args_parser()
    parser.error = _refuse  # type: ignore[method-assign]
    if "--version" in typed:
        print(f"surprise-ppl {__version__}")
        raise SystemExit(0)
    options = parser.parse_intermixed_args(typed)
    flags = [word for word in typed if word not in options.overrides]
    words = list(options.overrides)
    is_configured = options.config_name or options.multirun
    if words and "=" not in words[0] and words[0].endswith(".yaml"):
        flags += _config_flags(Path(words.pop(0)))
        is_configured = True
    if not is_configured and all(map(_VARIES_DEMONSTRATION.match, words)):
        words.insert(0, _DEMONSTRATION)

    overrides = [_override(word) for word in words]
    swept = {
        override.key_or_group: list(override.sweep_string_iterator())
        for override in OverridesParser.create().parse_overrides(overrides)
        if override.key_or_group in GROUPS and override.is_choice_sweep()
    }
    return Arguments([*overrides, *flags], swept)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"{message}. Settings are written KEY=VALUE; see surprise-ppl --help.")


def _config_flags(file: Path) -> list[str]:
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if file.stem in ("main", "command"):
        raise InputError(f"Rename {file}: Hydra would take the built-in config of that name.")
    if "defaults" not in OmegaConf.load(file):
        raise InputError(f"{file} needs the line `defaults: [main, _self_]`, for the settings it leaves out.")
    return ["--config-dir", str(file.parent), "--config-name", file.name]


def _override(word: str) -> str:
    """The override with no need for Hydra's `+`, nor for quotes around a path or a column's name."""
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
    for spelling in (value, QuotedString(value, Quote.single).with_quotes()):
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
