"""Writing files so that a failure or Ctrl-C leaves the old ones whole and no partial new one."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

_scratch: set[str] = set()
_published: set[tuple[int, int, int]] = set()


def _cannot_write(path: Path, error: OSError) -> InputError:
    cause = error.strerror or str(error)
    return InputError(f"Cannot write {path}: {cause}. Make room there, or choose another path.")


def cache_folder() -> Path:
    """Where toolchains and the results of earlier runs are kept."""
    if chosen := os.environ.get("NPUOPT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "npuopt"


def digest_of(file: Path) -> str:
    """The SHA-256 of a file of any size."""
    total = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            total.update(block)
    return total.hexdigest()


@contextmanager
def scratch_folder(prefix: str = "npuopt-", parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder. One that Windows will not delete, for a mapped file, is no failure."""
    with tempfile.TemporaryDirectory("", prefix, parent, ignore_cleanup_errors=True) as folder:
        _scratch.add(folder)
        yield Path(folder)
    _scratch.discard(folder)


def remove_scratch_folders() -> None:
    """For a process that must end without unwinding."""
    for folder in list(_scratch):
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A scratch folder beside `path`, so that `publish` can move its files in one step each."""
    try:
        with scratch_folder(".npuopt-", path.parent) as folder:
            yield folder
    except OSError as error:
        raise _cannot_write(path, error) from None


def publish(staged: Path, path: Path) -> None:
    """Put a staged file or folder in place."""
    _published.add(_identity(staged))
    if not (staged.is_dir() and path.is_dir()):
        staged.replace(path)
        return
    old = staged.with_name(staged.name + ".old")
    try:
        shutil.move(path, old)
        staged.replace(path)
    finally:
        if not path.exists():  # It failed or was interrupted between the two.
            shutil.move(old, path)


def is_as_published(path: Path) -> bool:
    """Whether this process put it there, and no other has replaced it since."""
    return _identity(path) in _published


def _identity(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_mtime_ns


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at. It becomes `path` if the block succeeds."""
    with staging(path) as folder:
        yield folder / path.name
        publish(folder / path.name, path)


def require_writable(path: Path, *, keep: Sequence[Path] = ()) -> None:
    """Fail now, before any long work, if `path` cannot be written or is one of the inputs."""
    try:
        exists = path.exists()
    except OSError as error:
        raise _cannot_write(path, error) from None
    if exists and any(other.exists() and path.samefile(other) for other in keep):
        raise InputError(f"{path} is an input, and would be overwritten. Choose another path.")
    if exists and not path.is_file():
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise InputError(f"Cannot write {path}: it is {kind}. Give a file name.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist. Make it.")
    if exists and not os.access(path, os.W_OK):
        raise InputError(f"Cannot write {path}: it is read-only. Choose another path.")
    with staging(path):
        pass
