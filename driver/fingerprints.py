"""Digests of what a result depends on: files, npuopt's code, and the packages of each Python."""

from __future__ import annotations

import hashlib
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from ..files import cache_folder, digest_of
from ..frontend.sample_files import walk

_PACKAGE = Path(__file__).parents[1]
_ANSWER_SECONDS = 20


def key_of(*facts: object) -> str:
    """One digest for plain values."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


class Contents:
    """What files hold. Each is read once, and watched from then on."""

    def __init__(self) -> None:
        self._start = time.time_ns()
        self._digests: dict[Path, str] = {}

    def of(self, path: Path) -> str:
        """The digest of a file, or of a folder with its names. Empty for anything else."""
        if not path.is_dir():
            return self._of_file(path)
        return key_of(*((str(x.relative_to(path)), self._of_file(x)) for x in walk(path, set())))

    def _of_file(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = digest_of(path) if path.is_file() else ""
        return self._digests[path]

    def have_changed(self) -> bool:
        """Whether one was written meanwhile, so that a run may have read something else."""
        for path, digest in self._digests.items():
            if path.is_file() != bool(digest):
                return True
            for stat in (path.stat(), path.lstat()) if digest else ():
                times = stat.st_ctime_ns, stat.st_mtime_ns
                if any(self._start <= each <= time.time_ns() for each in times):
                    return True
        return False


def code_key() -> str:
    """npuopt's own files, and what they run on."""
    folders = [each.parent for each in _PACKAGE.glob("*/__init__.py")]
    files = [*_PACKAGE.glob("*.py"), *(x for each in folders for x in each.rglob("*"))]
    sources = sorted(x for x in files if x.is_file() and "__pycache__" not in x.parts)
    digests = [(x.relative_to(_PACKAGE).as_posix(), digest_of(x)) for x in sources]
    return key_of(digests, sys.version, platform.machine(), _packages(sys.path))


def named_toolchains() -> dict[str, str]:
    """The variables that name a toolchain of the user's."""
    names = (x for x in sorted(os.environ) if x.startswith("NPUOPT_") and x.endswith("_PYTHON"))
    return {name: os.environ[name] for name in names if os.environ[name]}


def toolchains_key() -> str:
    """Those that npuopt has installed, and the user's. Raises OSError if one does not answer."""
    marks = sorted(cache_folder().glob("toolchains/*/*.json"))
    folders = sorted(cache_folder().glob("toolchains/*/lib/*/site-packages"))
    own = [(x.parent.name, digest_of(x)) for x in marks], _packages(map(str, folders))
    return key_of(own, [_packages(_search_path(x)) for x in named_toolchains().values()])


def _search_path(python: str) -> list[str]:
    path = Path(python).expanduser()
    program = path / "bin" / "python" if path.is_dir() else path
    call = [str(program), "-E", "-c", "import sys; print('\\n'.join(sys.path))"]
    try:
        told = subprocess.check_output(
            call, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_ANSWER_SECONDS
        )
    except subprocess.SubprocessError as error:
        raise OSError(f"{python} is no Python") from error
    return os.fsdecode(told).splitlines()


def _packages(search_path: Iterable[str]) -> list[tuple[str, int]]:
    """A package's folder of metadata has its version in its name, and is new after any install."""
    folders = [Path(each) for each in search_path if each and Path(each) != Path.cwd()]
    found = (x for folder in folders for x in sorted(folder.glob("*.*-info")))
    return [(x.name, x.stat().st_mtime_ns) for x in found]
