"""Writing a file so that a reader sees all of it or none of it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from uuid import uuid4

from surprise_ppl.errors import InputError


class WriteError(InputError, OSError):
    """The system refused to write a file."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.errno = code


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block succeeds.

    The block must close the file, since Windows renames none that is open.
    """
    target = Path(path).expanduser()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {target}: the folder {target.parent} does not exist.")
    temporary = target.parent / f".{uuid4().hex}.partial"
    try:
        _require_writable(target, temporary)
        yield temporary
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno and _concerns(error, target, temporary):
            raise WriteError(f"Cannot write {target}: {os.strerror(error.errno)}.", error.errno) from error
        raise
    try:
        temporary.replace(target)
    except OSError as error:
        raise WriteError(
            f"Cannot write {target}, which may be open in another program: {error.strerror or error}. "
            f"The finished file is kept as {temporary}.",
            error.errno,
        ) from error


def _require_writable(target: Path, temporary: Path) -> None:
    """Fails before the work is done, not after it."""
    with suppress(FileNotFoundError):
        target.stat()  # This raises if the name is too long or not allowed.
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "")
    temporary.touch()


def _concerns(error: OSError, *files: Path) -> bool:
    """The block may also read other files, or write them in blocks of its own."""
    return not isinstance(error, WriteError) and (
        not error.filename or str(error.filename) in map(str, files)
    )
