"""One compiled file for all of a bundle's sizes, where the vendor can make one."""

from __future__ import annotations

import copy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from ...environments import Environment
from ...files import scratch_folder
from ..backend import Backend, CannotCombine
from .folder import write_manifest


def share_files(folder: Path, manifest: dict[str, Any], backend: Backend, timeout: float) -> str:
    """Have the sizes share each compiled file, if the self-test then passes, or say why not."""
    shared, python = copy.deepcopy(manifest), Environment(backend).require()
    chains = [[part for part in size["parts"] if part["on_npu"]] for size in shared["sizes"]]
    if len(set(map(len, chains))) > 1:
        return "they are split in different ways"
    replaced = [folder / part["file"] for chain in chains for part in chain]
    with scratch_folder() as scratch:

        def run(command: list[str]) -> None:
            environment = Environment(backend).variables(python)
            settings: dict[str, Any] = {"env": environment, "cwd": scratch, "timeout": timeout}
            subprocess.run(command, capture_output=True, check=True, **settings)

        (place := folder / "all").mkdir()
        try:
            for parts in zip(*chains):
                file = Path(place.name, Path(parts[0]["file"]).name)
                builds = [(folder / part["file"], folder / part["build"]) for part in parts]
                source = backend.combine(builds, folder / file, run)
                for part in parts:
                    part["file"] = file.as_posix()
                    if source:
                        part["compiled_from"] = source.relative_to(folder).as_posix()
            write_manifest(folder, shared)
            test = ["--self-test", "--on", "simulator", "--python", str(python)]
            run([sys.executable, str(folder / "run.py"), *test])
        except (CannotCombine, subprocess.SubprocessError) as error:
            shutil.rmtree(place)
            write_manifest(folder, manifest)
            is_known = isinstance(error, CannotCombine)
            return str(error) if is_known else f"a shared one failed in {backend.title}"
    for file in replaced:
        file.unlink()
    return ""
