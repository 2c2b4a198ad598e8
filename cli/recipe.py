"""Recipes: the flags of one build or of several, as a TOML file. Its keys are the option rows."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from ..driver.rows import OptionRow
from ..errors import InputError, unknown_name
from ..frontend.arguments import parse_numbers
from ..frontend.texts import parse_names
from .flags import RECIPE_ROWS

FORMAT_VERSION = 1
_MOST_BYTES = 256 << 10
_ROWS = {row.flag.removeprefix("--"): row for row in RECIPE_ROWS}
_OF_THE_MODEL = ("model", "origin", "licence", "sha256")
_KEYS = (*_OF_THE_MODEL, "target", *_ROWS)


@dataclass(frozen=True)
class ModelRecipe:
    """What a recipe says of one model."""

    model: Path
    targets: list[str]
    flags: dict[str, Any]  # By the rows' names, as the parser gives them.
    origin: str = ""  # Where to get the model.
    licence: str = ""
    sha256: str = ""


def read_recipe(path: Path) -> list[ModelRecipe]:
    """Each model of the recipe, with paths that lead from the working folder."""
    if not path.is_file():
        raise InputError(f"There is no recipe {path}. Name one, or write one with --save-recipe.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"{path} is too big for a recipe. For a model, run `npuopt MODEL -t CHIP`."
        )
    try:
        return _models(tomlkit.parse(path.read_text("utf-8-sig")).unwrap(), path.parent)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (TOMLKitError, RecursionError) as error:
        raise InputError(
            f'{path} is not TOML: {error}. Write lines such as data = "photos/day" and std = 255.'
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _models(document: Mapping[str, Any], folder: Path) -> list[ModelRecipe]:
    shared = _by_key(document, ("version", "models", *_KEYS))
    version = shared.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"This npuopt reads recipes of version {FORMAT_VERSION}, and not {version}. Upgrade it."
        )
    listed = _as_list(shared.pop("models", [])) or [{}]
    tables = [_by_key(x if isinstance(x, dict) else {"model": x}, _KEYS) for x in listed]
    if "model" in shared and all("model" in table for table in tables):
        raise InputError("`model` at the top would not be built. Move it under [[models]].")
    return [_model(shared | table, folder) for table in tables]


def _by_key(table: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    found = {}
    for typed, value in table.items():
        key = typed.strip().lower().replace("_", "-").lstrip("-")
        if key not in known:
            raise unknown_name("key", typed, known, "npuopt --help-all")
        if key in found:
            raise InputError(f"`{key}` is given twice. Leave one out.")
        found[key] = value
    return found


def _model(table: Mapping[str, Any], folder: Path) -> ModelRecipe:
    given = {key: value for key, value in table.items() if value is not False and value != []}
    if "model" not in given:
        raise InputError('It names no model. Add a line such as model = "model.onnx".')
    about = {key: _text(key, given[key]) for key in _OF_THE_MODEL if key in given}
    model = Path(_located(about.pop("model"), folder))
    targets = parse_names(_text("target", name) for name in _as_list(given.get("target", [])))
    flags = {row.name: _flag(key, given[key], folder) for key, row in _ROWS.items() if key in given}
    return ModelRecipe(model, targets, flags, **about)


def _flag(key: str, value: Any, folder: Path) -> Any:
    """What the parser would give for the flag."""
    row = _ROWS[key]
    if not row.metavar:
        if value is not True:
            raise InputError(f"`{key}` is true or false, without quotes, and not {value!r}.")
        return not row.default
    if row.several_words:
        return [_texts(key, words) for words in _as_list(value)]
    texts = _texts(key, value) if row.many else [_text(key, value)]
    texts = [_located(text, folder) if _is_path(row, text, folder) else text for text in texts]
    if row.read in (int, float):
        try:
            return row.read(texts[0])
        except ValueError:
            kind = "a whole number" if row.read is int else "a number"
            raise InputError(f"`{key}` takes {kind}, and not {value!r}.") from None
    return texts if row.many else texts[0]


def _texts(key: str, value: Any) -> list[str]:
    """One text for each time that the flag is given. A table stands for NAME=VALUE pairs."""
    if isinstance(value, dict):
        return [f"{name}={_paired(each)}" for name, each in value.items()]
    return [_text(key, each) for each in _as_list(value)]


def _paired(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)


def _text(key: str, value: Any) -> str:
    if _is_numbers(value):
        return ",".join(map(str, value))
    if type(value) not in (str, int, float) or not str(value).strip():
        hint = " For several, use [[models]]." if key == "model" else ""
        raise InputError(f"`{key}` takes one text or number, and not {value!r}.{hint}")
    if any(char < " " for char in str(value)):
        raise InputError(f"`{key}` has a control character: {value!r}. In a path, write / for \\.")
    return str(value)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) in (int, float) for x in value)


def _as_list(value: Any) -> list[Any]:
    """A list of numbers is one value, such as a shape."""
    return value if isinstance(value, list) and not _is_numbers(value) else [value]


def _is_path(row: OptionRow, text: str, folder: Path) -> bool:
    may_be_a_module = row.metavar.endswith("MODULE") and not text.endswith(".py")
    return row.is_path and (not may_be_a_module or os.path.isfile(folder / text))  # noqa: PTH113


def _located(text: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(text))  # noqa: PTH111 (Path's raises for ~nobody.)


def recipe_text(args: argparse.Namespace, path: Path) -> str:
    """The recipe that repeats this call, once it is saved at `path`."""
    folder = path.parent.resolve()
    document = tomlkit.document().add(tomlkit.comment("`npuopt build` repeats this run."))
    document.update(version=FORMAT_VERSION, model=_relative(args.model, folder), target=args.target)
    for key, row in _ROWS.items():
        if (value := getattr(args, row.name)) is None:
            continue
        values = [_saved(row, each, folder) for each in (value if row.many else [value])]
        document[key] = values if values[1:] or row.several_words else values[0]
    text = tomlkit.dumps(document)
    if text.encode(errors="replace").decode() != text:
        raise InputError("A recipe is UTF-8, and one of these file names is not. Rename that file.")
    return text


def _saved(row: OptionRow, value: Any, folder: Path) -> Any:
    if not row.metavar:
        return True
    if row.read is parse_numbers:
        return list(parse_numbers(value))
    if row.several_words and len(value) == 1:
        return value[0]
    return _relative(value, folder) if _is_path(row, value, Path()) else value


def _relative(text: str, folder: Path) -> str:
    """The last name stays as it is, even for a link: what lies beside it belongs to it."""
    path = Path(text)
    try:
        relative = Path(os.path.relpath(path.parent.resolve() / path.name, folder)).as_posix()
    except ValueError:  # It is on another drive.
        return path.absolute().as_posix()
    return f"./{relative}" if relative.startswith("~") else relative


def require_replaceable_recipe(path: Path) -> None:
    """--save-recipe replaces the recipe of one build, and no other file."""
    if path.suffix.lower() != ".toml":
        raise InputError(f"A recipe is a .toml file, and {path} is not. Give such as npuopt.toml.")
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        builds = sum(len(each.targets) or 1 for each in read_recipe(path))
    except InputError:
        raise InputError(f"{path} is no recipe, and would be lost. Choose another name.") from None
    if builds > 1:
        raise InputError(f"{path} holds {builds} builds, which would be lost. Choose another name.")
