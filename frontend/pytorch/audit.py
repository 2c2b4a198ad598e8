"""Whether a TorchScript or torch.export archive holds code as well as a graph. No torch needed.

torch.export.load unpickles without restriction, and passes strings from the file to eval.
"""

from __future__ import annotations

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ...errors import InputError
from .. import foreign, pickles
from ..sniff import ZIP_ERRORS, Kind

_SCRIPT_NAMES = ("__torch__.", "torch.jit._pickle.")
_FILE_OPERATOR = re.compile(r"\b(?:torch|aten)\s*\.\s*(save|from_file)\b")
_OPERATOR = re.compile(
    r"torch\.ops\.\w+\.\w+(\.\w+)?|torch\.(sym_\w+|_sym_\w+)|math\.\w+"
    r"|_operator\.(getitem|add|sub|mul|(true|floor)div|mod|pow|neg|pos|[lr]shift"
    r"|eq|ne|[lg][te]|and_|or_|not_|xor)"
)
# The words of size expressions and guards: sympy's classes, and a little arithmetic.
_WORD = re.compile(
    r"[A-Z]\w*|[a-z]{1,2}[0-9]+|floor|ceil(ing)?|trunc|sqrt|round|abs|min|max|int|float|(int_)?oo"
    r"|true|false|inf|math|torch|_?sym_\w+|size|shape|stride|storage_offset"
)


def code_in(path: Path, kind: Kind) -> list[str]:
    """Everything in the archive that only --trust-pickle may load."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = _in_script(archive) if kind is Kind.TORCHSCRIPT else _in_program(archive)
            return list(dict.fromkeys(found))
    except (*ZIP_ERRORS, LookupError, AttributeError, TypeError):
        raise InputError(f"{path} is {kind.value}, but damaged. {foreign.AGAIN}") from None


def _in_script(archive: zipfile.ZipFile) -> Iterator[str]:
    for member in archive.infolist():
        name = member.filename.lower()
        if name.endswith(("/data.pkl", "/constants.pkl")):
            with archive.open(member) as stream:
                yield from (n for n in pickles.scan(stream).code if not n.startswith(_SCRIPT_NAMES))
        elif "/code/" in name and not name.endswith("pkl"):
            source = archive.read(member).decode(errors="replace")
            yield from (f"torch.{operator}" for operator in _FILE_OPERATOR.findall(source))


def _in_program(archive: zipfile.ZipFile) -> Iterator[str]:
    pickled = set()
    for member in archive.infolist():
        name = member.filename.lower()
        if name.endswith("_config.json") and "/data/" in name and "aotinductor" not in name:
            for entry in json.loads(archive.read(member))["config"].values():
                if entry.get("use_pickle"):
                    pickled.add(entry["path_name"].lower().rpartition("/")[2])
        elif "/models/" in name or name == "serialized_exported_program.json":
            yield from _in_json("", json.loads(archive.read(member)))
    for member in archive.infolist():
        base = member.filename.lower().rpartition("/")[2]
        if member.file_size and (base in pickled or re.search(r"\.(pt|pkl)$|^\w+_obj_", base)):
            with archive.open(member) as stream:
                yield from _in_saved_object(stream)


def _in_saved_object(stream: IO[bytes]) -> Iterator[str]:
    data = stream.read()
    if not data.startswith(b"PK"):
        yield from pickles.scan(io.BytesIO(data)).code or ["a bare pickle"]
        return
    with zipfile.ZipFile(io.BytesIO(data)) as saved:
        for member in saved.infolist():
            if member.filename.lower().endswith(".pkl"):
                with saved.open(member) as inner:
                    yield from pickles.scan(inner).code


def _in_json(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            if name != "metadata":
                yield from _in_json(name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _in_json(key, item)
    elif isinstance(value, str) and not _is_harmless(key, value):
        yield value[:80]


def _is_harmless(key: str, text: str) -> bool:
    if key in ("expr_str", "guards_code"):
        return _is_arithmetic(text)
    if key in ("target", "as_operator"):
        return bool(_OPERATOR.fullmatch(text)) and not _FILE_OPERATOR.search(text)
    if key in ("in_spec", "out_spec"):  # These two kinds of container import a module.
        return "default_factory_module" not in text and "__enum__" not in text
    if key.endswith(("name", "names")):  # Names are pasted into generated Python.
        return not re.search(r"""["'\\\n()=;#]""", text)
    return True


def _is_arithmetic(text: str) -> bool:
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, MemoryError):
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not _WORD.fullmatch(node.id):
            return False
        if isinstance(node, ast.Attribute) and not re.fullmatch(r"_?[a-z_]+", node.attr):
            return False
        if isinstance(node, ast.Attribute) and not _WORD.fullmatch(node.attr):
            return False
        if isinstance(node, ast.Constant) and not re.fullmatch(r"\w*|[-+.e0-9]+", str(node.value)):
            return False
    return not re.search(r"[#\n\\]", text)
