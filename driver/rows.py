"""An option is one row, which the library's keywords, the parser and the manual all read."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ..errors import InputError

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given")
Answer = TypeVar("Answer")


class Group(NamedTuple):
    """Options that belong together, and the page of the manual that explains them."""

    title: str
    page: str = ""


@dataclass(frozen=True)
class OptionRow:
    """How one field of a class of options is spelled, read and bounded."""

    name: str
    default: Any
    help: str
    group: Group
    metavar: str = ""  # Empty for a switch.
    spelling: str = ""  # The flag, if that is not the name.
    many: bool = False  # The flag may be repeated.
    read: Callable[[Any], Any] | None = None  # From the flag's text, or the list of its texts.
    within: tuple[float, float] | None = None
    needs: str = ""  # The switch without which it has no use.
    short: str = ""  # A flag of one letter.
    several_words: bool = False  # The flag takes one word or more.
    is_written: bool = False  # It names a file or a folder that the run writes.
    after_quantizing: bool = False  # The quantiser's result does not depend on it.
    runs_code: bool = False  # So a recipe may give it only with --allow-code.

    @property
    def flag(self) -> str:
        """As the command line spells it."""
        return self.spelling or "--" + self.name.replace("_", "-")

    @property
    def is_path(self) -> bool:
        """Whether its values name files or folders."""
        return self.is_written or self.metavar.startswith(("FILE", "DIR", "PATH"))


def option(default: Any, group: Group, metavar: str, *, help: str, **more: Any) -> Any:
    """A field that is also a flag. `more` are the other fields of `OptionRow`."""
    row = {"row": {"default": default, "group": group, "metavar": metavar, "help": help, **more}}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=row)
    return field(default=default, metadata=row)


def rows_of(options: Any) -> list[OptionRow]:
    """The rows of a class of options, or of one of its instances."""
    return [
        OptionRow(each.name, **each.metadata["row"]) for each in fields(options) if each.metadata
    ]


@dataclass(frozen=True)
class Checked:
    """Options that are held to their rows. None stands for the default, and one name for a list."""

    def __post_init__(self) -> None:
        for row in rows_of(self):
            value = getattr(self, row.name)
            if value is None:
                object.__setattr__(self, row.name, row.default)
            elif row.many and isinstance(value, str | os.PathLike):
                object.__setattr__(self, row.name, [value])
            elif row.within and not row.within[0] <= value <= row.within[1]:
                low, high = row.within
                span = (
                    f"from {low:g} to {high:g}" if high < 1e9 else "above 0" if low else "from 0 up"
                )
                raise InputError(f"{row.flag} takes a number {span}, and not {value:g}.")


def taking(
    options: Callable[Keywords, Given],
) -> Callable[[Callable[[Given], Answer]], Callable[Keywords, Answer]]:
    """Turn a function of a class of options into one of its fields, which editors and mypy see."""

    def decorate(function: Callable[[Given], Answer]) -> Callable[Keywords, Answer]:
        @wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Answer:
            return function(options(*arguments, **keywords))

        answer = inspect.signature(function).return_annotation
        shown = inspect.signature(options).replace(return_annotation=answer)
        vars(call)["__signature__"] = shown
        return call

    return decorate
