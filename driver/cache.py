"""Results of earlier runs, by a key of all that they depend on. Runs may share it at any time.

An entry is a folder that appears in one step. It has a record, and files named by their digests,
so that a reader notices one that is damaged, or was removed under it.
"""

from __future__ import annotations

import hashlib
import math
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..files import cache_folder, digest_of, scratch_folder
from .fingerprints import Contents

LIMIT_VARIABLE = "NPUOPT_CACHE_GB"
_DEFAULT_GB = 5
_FORMAT = "version 1"
_RECORD = "record"
_ABANDONED_SECONDS = 24 * 3600


class DamagedError(OSError):
    """A file of an entry is not what was stored."""


@dataclass(frozen=True)
class Cache:
    """The entries that were used longest ago go first, once all are over `limit` bytes."""

    folder: Path
    limit: int

    @classmethod
    def of_user(cls) -> Cache:
        """Beside the toolchains, with the limit that the environment sets."""
        text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GB)
        with suppress(ValueError):
            if 0 <= float(text) < math.inf:
                return cls(cache_folder() / "results", int(float(text) * 1e9))
        raise InputError(f"{LIMIT_VARIABLE} is {text!r}. Set it to a number, or to 0 for no cache.")

    def make_private(self) -> None:
        """Raises OSError if the folder cannot be this user's alone."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)

    def record(self, key: str) -> bytes | None:
        """The entry's record, if it is there and whole."""
        try:
            head, _, record = (self.folder / key / _RECORD).read_bytes().partition(b"\n")
            os.utime(self.folder / key)
        except OSError:
            return None
        return record if head == _head(key, record) else None

    def fetch(self, key: str, digest: str, path: Path) -> None:
        """Copy one of the entry's files to `path`. Raises OSError if it is gone or damaged."""
        _copy(self.folder / key / digest, path, digest)

    def store(self, key: str, record: bytes, files: Mapping[str, Path]) -> None:
        """Keep a record, and files by their digests. A full disk costs only the entry."""
        with suppress(OSError):
            if len(record) + sum(file.stat().st_size for file in files.values()) > self.limit:
                return
            with scratch_folder(".", self.folder) as scratch:
                (entry := scratch / "new").mkdir()
                for digest, file in files.items():
                    _copy(file, entry / digest, digest)
                (entry / _RECORD).write_bytes(_head(key, record) + b"\n" + record)
                with suppress(FileNotFoundError):
                    (self.folder / key).rename(scratch / "old")
                entry.rename(self.folder / key)
            self.shrink(self.limit)

    def entries(self) -> list[tuple[Path, int]]:
        """Each entry and its bytes. The one that was used last comes first."""
        found = []
        for entry in self.folder.glob("[0-9a-f]" * 64):
            with suppress(OSError):  # Another run may be removing it.
                size = sum(file.stat().st_size for file in entry.iterdir())
                found.append((entry.stat().st_mtime_ns, entry, size))
        return [(entry, size) for _, entry, size in sorted(found, reverse=True)]

    def shrink(self, limit: int) -> None:
        """Remove entries down to `limit` bytes, and what killed runs have left."""
        total = 0
        for entry, size in self.entries():
            total += size
            if total > limit or not limit:
                shutil.rmtree(entry, ignore_errors=True)
        for scratch in self.folder.glob(".*"):
            with suppress(OSError):
                if not limit or time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(scratch)


@dataclass(frozen=True)
class StepCache:
    """The cache, for a step of one run."""

    cache: Cache
    context: str  # A digest of the code, and of the settings and files that the step may read.
    contents: Contents


def _head(key: str, record: bytes) -> bytes:
    return f"{_FORMAT} {key} {hashlib.sha256(record).hexdigest()}".encode()


def _copy(file: Path, to: Path, digest: str) -> None:
    shutil.copyfile(file, to)
    if digest_of(to) != digest:
        raise DamagedError
