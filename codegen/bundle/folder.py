"""Writing a bundle's runners and its manifest."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files import digest_of, require_writable
from ...rewrite.target import Target
from ..backend import Backend
from .constants import constants_text
from .probes import TEST_PICTURE, write_test_picture
from .script import runner_text
from .sessions import MANIFEST_VERSION, read_manifest
from .transcriber import TOKEN_TEXTS

C_SOURCES = Path(__file__).with_name("c")


def require_room(folder: Path, backend: Backend, keep: list[Path]) -> None:
    """Fail now, before any long work, if a bundle cannot be written there."""
    if not (backend.folder / "runtime.py").is_file():
        raise InputError(f"{backend.title}'s backend has no runtime.py, so it makes no bundles.")
    for path in keep:
        if path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} would be inside the bundle. Give --bundle a new folder.")
    if not folder.exists():
        require_writable(folder)
    elif not folder.is_dir() or (any(folder.iterdir()) and not _is_bundle(folder)):
        raise InputError(f"{folder} is in the way, and is no bundle. Give --bundle a new folder.")


def _is_bundle(folder: Path) -> bool:
    """By what its manifest says, since a user's project may have files of the same names."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError):
        return False
    keys = manifest.keys() if isinstance(manifest, dict) else set()
    is_ours = {"version", "chip", "toolchain", "sha256"} <= keys
    return is_ours and ("sizes" in keys or "speech" in keys)


def write_runners(folder: Path, backend: Backend, target: Target) -> dict[str, Any]:
    """Write all that does not depend on the model. Returns the manifest's entries for it."""
    (folder / "run.py").write_text(runner_text(backend), encoding="utf-8")
    write_test_picture(folder)
    runtime = backend.c_runtime(target)
    if runtime:
        # File by file, so that the copies can be written to even if npuopt's own cannot.
        files = [(x, x.relative_to(C_SOURCES)) for x in C_SOURCES.rglob("*") if x.is_file()]
        for source, name in files + [(x, Path(x.name)) for x in runtime.files]:
            (folder / "c" / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(source, folder / "c" / name)
    return {
        "chip": backend.platform(target),
        "chip_cores": target.cores,
        "toolchain": f"{backend.title} {backend.version}",
        "library": runtime and runtime.library,
        "test_picture": TEST_PICTURE,
    }


def write_transcriber(
    folder: Path, backend: Backend, rules: Mapping[str, Any], texts: Sequence[bytes]
) -> None:
    """Make one bundle of the two in its folders encoder/ and decoder/."""
    (folder / "run.py").write_text(runner_text(backend, transcribes=True), encoding="utf-8")
    (folder / TOKEN_TEXTS).write_text(json.dumps([text.hex() for text in texts]))
    decoder = read_manifest(folder / "decoder")
    manifest = {key: decoder[key] for key in ("version", "chip", "toolchain")}
    manifest |= {"speech": rules, "sha256": {TOKEN_TEXTS: digest_of(folder / TOKEN_TEXTS)}}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def _needed_files(manifest: Mapping[str, Any]) -> Iterator[str]:
    for part in (part for size in manifest["sizes"] for part in size["parts"]):
        yield from (part["file"], *part.get("weights", ()), *part["samples"])
        if part["on_npu"]:
            yield from (f"{part['compiled_from']}/{x}" for x in ("model.onnx", "build.json"))


def write_manifest(folder: Path, entries: Mapping[str, Any]) -> None:
    """Write the manifest and its twin in C, with the checksums of what decides the results."""
    files = dict.fromkeys(_needed_files(entries))
    sums = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in files}
    manifest = {"version": MANIFEST_VERSION, **entries, "sha256": sums}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
    if manifest["library"]:
        (folder / "c/constants.c").write_text(constants_text(folder, manifest))
