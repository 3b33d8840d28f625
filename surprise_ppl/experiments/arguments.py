"""From what the user typed to what Hydra is given."""

import argparse
import math
import re
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from surprise_ppl import __version__
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.groups import GROUPS

_SWITCHES = ("--help -h", "--hydra-help", "--resolve", "--run -r", "--multirun -m", "--shell-completion -sc")
_FLAGS_WITH_A_VALUE = ("--package -p", "--config-path -cp", "--config-name -cn", "--config-dir -cd")
_DEMONSTRATION = "experiment=smile_vs_delta"
_VARIES_DEMONSTRATION = re.compile(r"\+*(hydra[./]|dataset\.|job\.|save\.|seed=|units=|device=)")
_SAYS_WHERE_TO_RUN = re.compile(r"\+*(hydra[./](?!sweeper\.params)|device=)")
_BETWEEN_CHOICES = re.compile(r",(?![^()]*\))")  # A comma within Beta(2,2) separates nothing.
_SPACED = re.compile(r"(lin|geom)space\((.*)\)")
_SPACED_DIGITS = 6  # few enough to retype in `.sel`

typed_command = ContextVar("typed_command", default="surprise-ppl")


class Arguments(NamedTuple):
    for_hydra: list[str]
    identity: list[str]  # the same for every way to type, and to launch, the same work


class _Flags(argparse.ArgumentParser):
    """Hydra's flags, declared here to tell them and their values from the overrides."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("overrides", nargs="*")
        self.add_argument("--version", action="version", version=f"surprise-ppl {__version__}")
        self.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
        self.add_argument("--info", "-i", nargs="?")
        for names in _SWITCHES:
            self.add_argument(*names.split(), action="store_true")
        for names in _FLAGS_WITH_A_VALUE:
            self.add_argument(*names.split())

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written KEY=VALUE; see surprise-ppl --help.")


def read_arguments(typed: list[str]) -> Arguments:
    options = _Flags().parse_intermixed_args(typed)
    flags = [word for word in typed if word not in options.overrides]
    words = list(options.overrides)
    config = [options.config_name] if options.config_name else []
    if words and "=" not in words[0] and words[0].endswith(".yaml"):
        config = _config_flags(Path(words.pop(0)))
        flags += config
    if not (config or options.multirun) and all(map(_VARIES_DEMONSTRATION.match, words)):
        words.insert(0, _DEMONSTRATION)

    overrides = [as_override(word, options.multirun) for word in words]
    work = [word.lstrip("+") for word in overrides if not _SAYS_WHERE_TO_RUN.match(word)]
    return Arguments([*overrides, *flags], [*config, *sorted(work)])


def _config_flags(file: Path) -> list[str]:
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if file.stem in ("main", "command"):
        raise InputError(f"Rename {file}: Hydra would take the built-in config of that name.")
    if "defaults" not in OmegaConf.load(file):
        raise InputError(f"{file} needs the line `defaults: [main, _self_]`, for the settings it leaves out.")
    return ["--config-dir", str(file.parent), "--config-name", file.name]


def as_override(word: str, in_sweep: bool) -> str:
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
    """The values of linspace(first, last, count) or geomspace(first, last, count)."""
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
