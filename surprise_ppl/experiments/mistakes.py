"""Reporting a user's mistake in one line, with options spelt as they are on the command line."""

import errno
import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.experiments.config import GROUPS, keys_in

_MISTAKES = (InputError, HydraException, OmegaConfBaseException, YAMLError, OSError, MemoryError)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TABLE_OPTIONS = (
    "columns|groups|where|recode|categories|events|repeated|subjects|new_run|sheet|header|footer|decimal"
    "|blank_rows|encoding"
)
_LAUNCHER_EXTRAS = {"joblib": "joblib", "submitit": "slurm"}
_SPELLINGS = {
    r"give read_trials ": "give ",
    rf"`({_TABLE_OPTIONS})`": r"dataset.\1",
    rf"(?<![\w.])({_TABLE_OPTIONS})=": r"dataset.\1=",
    r"""(reference|engine|dataset\.\w+)=['"]([\w.,-]+)['"]""": r"\1=\2",
    r"with `store`": "with job.stream=true",
    r"with sp\.summarise": "with job=summarise",
    r"Use sp\.observe": "Use job=observe",
    r"`(outputs|seed)`": r"\1",
    r"`params`": "the observer.* settings",
    r"sp\.fixed\(\[\.\.\.\]\)": "{fixed:[...]}",
}


class Mistake(BaseException):
    """An error that the user can put right. It is no Exception, since Hydra would add lines to one."""


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Raise what the user can put right as a Mistake. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except Exception as error:
        if isinstance(error, _MISTAKES) or _is_refusal_by_hydra(error):
            raise Mistake(_one_line(_cause(error))) from error
        raise


@contextmanager
def warnings_at_the_end(label: str = "") -> Iterator[None]:
    """Print each warning once if the block succeeds, so that an error's line stands alone."""
    with warnings.catch_warnings(record=True) as caught:
        for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)  # They concern libraries, not the user.
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        if "persistent compilation cache" not in message:  # Without it, JAX only compiles again.
            print(f"warning: {label}{_one_line(message)}", file=sys.stderr)


def escape_unprintable() -> None:
    """Print a character that the console's encoding lacks as an escape, as Python does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def is_out_of_room(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def first_line(error: Exception) -> str:
    """Describe an unexpected error by its type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


def _is_refusal_by_hydra(error: Exception) -> bool:
    """Hydra raises a plain ValueError for some bad flags and overrides."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return isinstance(error, ValueError) and frame.f_globals.get("__name__", "").startswith("hydra.")


def _one_line(message: str) -> str:
    for python, command in _SPELLINGS.items():
        message = re.sub(python, command, message)
    return re.sub(r"\s*\n\s*", " ", message.strip())


def _cause(error: BaseException) -> str:
    message = str(error)
    if isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if group == "hydra/launcher" and (extra := _LAUNCHER_EXTRAS.get(option.partition("_")[0])):
            return f"This launcher is not installed. Install it with: pip install 'surprise-ppl[{extra}]'"
        if error.options:
            return f"There is no {group} {option!r}. {suggest(option, error.options)}"
        return message.partition("Config search path")[0]
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} needs a value: add {error.full_key}=... to the command."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {message.partition('\n')[0]}"
    if isinstance(error, YAMLError):
        return f"Invalid YAML: {message}"
    if isinstance(error, MemoryError):
        return f"The job does not fit in memory. {message}"
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return f"Cannot write the results: {os.strerror(error.errno)}. Make room, and run the command again."
    if isinstance(error, HydraException):
        return _hydra_cause(message) + (
            f" {_cause(error.__cause__)}" if not message and error.__cause__ else ""
        )
    return message


def _hydra_cause(message: str) -> str:
    if unknown := re.match(r"Could not override '([^']*)'\.\s+To append", message):
        head = unknown[1].partition(".")[0]
        known = [*GROUPS, *keys_in("main"), "hydra"]
        return f"There is no setting {unknown[1]!r}. " + (
            suggest(head, known) if head not in known else "--cfg all prints every one."
        )
    if ambiguous := re.match(r"Ambiguous value for argument '\+*([^=]*)=(.*)'", message):
        key, values = ambiguous.groups()
        as_list = (
            ""
            if key in GROUPS
            else f"Write '{key}=[{values}]' for a list, or '{key}=\"{values}\"' for text. "
        )
        return f"{key} has several values. {as_list}Add -m to sweep them."
    return message
