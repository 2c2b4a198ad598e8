"""The flags of every command."""

from __future__ import annotations

import argparse
import difflib
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..driver.options import FitOptions, InputOptions, RewriteOptions
from ..driver.rows import rows_of
from ..report.text import printable
from .flags import CALL, ROWS, add_flag, add_flags, rows_named

COMMANDS = {
    "build": "build what a recipe names: any models, for any chips",
    "check": "list what a target would refuse or run on its CPU; writes nothing",
    "compare": "say whether two models compute the same, and where they part",
    "reduce": "shrink a failure of the vendor's compiler to the nodes that cause it",
    "benchmark": "show what a bundle measured on a board, beside the estimate",
    "targets": "list the targets, or one target's limits with their sources",
    "passes": "list the passes and their rules",
    "cache": "show or clear the results that are kept of earlier runs",
    "toolchain": "install or list the vendors' compilers",
}

MAIN_ROWS = rows_named(
    "output", "input_shapes", "data", "mean", "std", "quantize", "compile", "bundle", "save_recipe"
)
COMMAND_ROWS = {
    "check": rows_of(RewriteOptions),
    "cache": [],
    "compare": rows_of(InputOptions),
    "reduce": [*rows_of(FitOptions), *rows_named("quantize", "min_cosine", "timeout")],
}

_EXIT_CODES = """exit codes:
  0  legal for the target, and checked
  1  equivalent, but the target refuses some nodes, or the whole model could not be run
  2  a bad call or input; nothing is written
  3  the results differ, or the rules loop; nothing is written
  4  the vendor's toolchain is missing or failed, or its simulator disagrees
  5  the result loses more accuracy than is allowed; the files are kept
  6  its accuracy is unknown, and the message says what would settle it; the files are kept"""


_NUMBERS = re.compile(r"[\s\[(,;\u2212+-]*\.?\d[\d\s.,;eE\])\u2212\uff0c+-]*|[\[\](),;]")


class _Last(argparse.Action):
    """The last value counts, as is usual, but not without a word."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if (old := getattr(args, self.dest)) not in (self.default, value):
            args.overridden += (f"{flag} was given twice: {value} counts, and {old} does not.",)
        setattr(args, self.dest, value)


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        _main_parser(shows_all=True).print_help()
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Last)
        self.set_defaults(overridden=())

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            word = message.split(": ", 1)[1].split()[0].split("=")[0]
            if nearest := difflib.get_close_matches(word, self._option_string_actions, n=1):
                message += f". Did you mean {nearest[0]}?"
        self.exit(2, f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.\n")


def split_command(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The command, which flags may come before, and the other words as argparse needs them.

    The numbers after --mean or --std become one word, since argparse would take a negative one for
    a flag, and the model after them for one more number.
    """
    actions = _main_parser()._option_string_actions
    rest: list[str] = []
    name, has_operand, takes_value = None, False, False
    for word in words:
        flag, is_joined, _ = (rest[-1] if rest else "").partition("=")
        if flag in ("--mean", "--std") and (
            _NUMBERS.fullmatch(word) or not (is_joined or word.startswith("--"))
        ):
            rest[-1] += f" {word}" if is_joined else f"={word}"
        elif word in COMMANDS and not (has_operand or takes_value):
            name, has_operand = word, True
        else:
            has_operand |= not (takes_value or word.startswith("-"))
            rest.append(word)
        takes_value = word in actions and actions[word].nargs != 0
    return name, rest


def make_parser(command: str | None) -> argparse.ArgumentParser:
    """The parser of a command, or of the main call for None."""
    if command is None:
        return _main_parser()
    parser = _Parser(prog=f"npuopt {command}", description=COMMANDS[command], allow_abbrev=False)
    if command == "build":
        return _build_parser(parser)
    if command in ("check", "reduce"):
        _add_model(parser)
    if command == "compare":
        parser.add_argument("first", metavar="A")
        parser.add_argument("second", metavar="B")
    elif command == "reduce":
        parser.epilog = "Exits 0 with a small model that fails, and 1 if nothing fails."
        text = "default: MODEL's stem + .TARGET.reduced.onnx"
        parser.add_argument("-o", "--output", metavar="OUT.onnx", help=text)
    elif command == "toolchain":
        from .toolchain import add_arguments

        add_arguments(parser)
    elif command == "cache":
        parser.add_argument("action", nargs="?", choices=["show", "clear"])
    elif command == "benchmark":
        parser.add_argument("files", nargs="+", metavar="FILE.json")
    elif command == "targets":
        parser.add_argument("name", nargs="?", metavar="NAME")
    add_flags(parser, COMMAND_ROWS.get(command, rows_named("plugins")))
    return parser


def _build_parser(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.epilog = "Any other flag of `npuopt --help-all` takes the place of the recipe's."
    add = parser.add_argument
    add("file", nargs="?", default="npuopt.toml", metavar="FILE", help="default: npuopt.toml")
    add("-t", "--target", action="append", help="build for these chips instead; repeatable")
    add("--allow-code", action="store_true", help="let the recipe run code, such as a plugin")
    for row in ROWS:
        if row.name != "save_recipe":
            add_flag(parser, row, shown=row.group == CALL)
    return parser


def _main_parser(*, shows_all: bool = False) -> argparse.ArgumentParser:
    others = "\n".join(f"  npuopt {name:<10} {summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        prog="npuopt",
        usage="npuopt MODEL -t TARGET [-o OUT.onnx] [options]",
        description="Rewrite, quantise and compile a model for an edge NPU, checking every step.",
        epilog=f"other commands:\n{others}\n\n{_EXIT_CODES if shows_all else _other_flags()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every flag")
    text = "show the version" if shows_all else argparse.SUPPRESS
    parser.add_argument("--version", action="version", version=f"npuopt {__version__}", help=text)
    _add_model(parser)
    if shows_all:
        add_flags(parser, ROWS)
    else:
        for row in ROWS:
            add_flag(parser, row, shown=row in MAIN_ROWS)
    return parser


def _other_flags() -> str:
    flags = " ".join([*(row.flag for row in ROWS if row not in MAIN_ROWS), "--version"])
    lines = textwrap.wrap(flags, 78, break_on_hyphens=False)
    return "\n  ".join(["--help-all gives the exit codes, and explains:", *lines])


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an ONNX or PyTorch file, or Whisper's folder"
    )
    parser.add_argument("-t", "--target", required=True, help="a chip; see `npuopt targets`")
