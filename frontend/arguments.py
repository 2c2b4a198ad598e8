"""Shapes, values and number lists, as people type and paste them."""

from __future__ import annotations

import math
import re

from ..errors import InputError

__all__ = ["parse_input_shape", "parse_input_value", "parse_numbers"]

Number = int | float | bool

# Character for character, so positions still match the original. NFKC would also turn the
# superscript in "224²" into a digit.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u3000\u00a0\u3001\u3010\u3011\u00d7\u2212\u2018\u2019\u201c\u201d", "  ,[]x-''\"\""
)
_PAIRS = ("[]", "()", "{}", "''", '""')
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,18})")
_FLOAT = re.compile(r"[+-]?(([0-9]+\.[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|[0-9]+e[+-]?[0-9]+|inf)")
_SEVERAL_SHAPES = re.compile(r"[:=][\[(]?[0-9]+([,x] ?[0-9]+)+[\])]?[,; ]")


def _unwrap(text: str) -> tuple[str, bool]:
    """Strip enclosing brackets and quotes, and say whether there were brackets."""
    text, bracketed = text.strip(), False
    while len(text) >= 2 and text[0] + text[-1] in _PAIRS:
        bracketed |= text[0] not in "'\""
        text = text[1:-1].strip()
    return text, bracketed


def _unquote(text: str) -> str:
    """Strip quotes that a shell left in, as cmd.exe does with single ones."""
    text = text.strip()
    plain = text.translate(_TO_ASCII)
    quoted = len(text) >= 2 and plain[0] in "'\"" and plain.find(plain[0], 1) == len(text) - 1
    return text[1:-1].strip() if quoted else text


def _split_name(text: str) -> tuple[str | None, str]:
    """Split at the last ':' or '=', since names hold both and numbers neither."""
    text = _unquote(text)
    plain = text.translate(_TO_ASCII)
    at = max(plain.rfind(":"), plain.rfind("="))
    if at < 0:
        return None, plain
    return _unquote(text[:at]), plain[at + 1 :]


def _items(text: str, separators: str) -> list[str]:
    """Split on one kind of separator only: a mixture, as in "0,5 0,5", has no sure meaning."""
    for separator in separators:
        if separator in text:
            body = text.removesuffix(",") if separator == "," else text
            return [item.strip() for item in body.split(separator)]
    return text.split()


def _number(text: str) -> int | float | None:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and (math.isfinite(float(text)) or text.endswith("inf")):
        return float(text)
    return None


def parse_input_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    """Read `[NAME:]1,3,224,224`. `NAME:` and `[]` are a scalar's empty shape."""

    def bad(cause: str) -> InputError:
        return InputError(
            f"Cannot read --input-shape {text!r}: {cause}. "
            "Write it as 1,3,224,224 or NAME:1,3,224,224, with one --input-shape for each input."
        )

    name, rest = _split_name(text)
    if name == "":
        raise bad("the name is empty")
    if name and _SEVERAL_SHAPES.search(name.translate(_TO_ASCII)):
        raise bad("it holds more than one shape")
    body, bracketed = _unwrap(rest.strip().lower().removeprefix("torch.size"))
    if name is None and not body and not bracketed:
        raise bad("it is empty")
    items = _items(body, ",x*;")
    for item in items:
        if not item:
            raise bad("a size is missing")
        if not _INTEGER.fullmatch(item) or not 0 < int(item) < 2**63:
            raise bad(f"{item!r} is not a whole number above 0, and an NPU needs fixed sizes")
    return name, tuple(int(item) for item in items)


def parse_input_value(text: str) -> tuple[str, list[Number] | Number]:
    """Read `NAME:16000`, `NAME:true` or `NAME:1,2,3`. Brackets or a comma make a list."""

    def bad(cause: str) -> InputError:
        return InputError(
            f"Cannot read --input-value {text!r}: {cause}. "
            "Write it as NAME:16000, NAME:true or NAME:0.5,0.25."
        )

    name, rest = _split_name(text)
    if not name:
        raise bad("it does not name an input")
    body, bracketed = _unwrap(rest.lower())
    values: list[Number] = []
    for item in _items(body, ",;"):
        value = item == "true" if item in ("true", "false") else _number(item)
        if value is None:
            raise bad(f"{item!r} is not a number, true or false")
        values.append(value)
    if not values and not bracketed:
        raise bad("the value is missing")
    return name, values if bracketed or len(values) > 1 or "," in body else values[0]


def parse_numbers(text: str) -> tuple[float, ...]:
    """Read the finite numbers of --mean or --std."""

    def bad(cause: str) -> InputError:
        return InputError(
            f"Cannot read {text!r} as numbers: {cause}. "
            "Write one number, or one for each channel, as in 123.675,116.28,103.53."
        )

    numbers = []
    for item in _items(_unwrap(text.translate(_TO_ASCII).lower())[0], ",;"):
        value = _number(item)
        if value is None or not math.isfinite(value):
            raise bad(f"{item!r} is not a number")
        numbers.append(float(value))
    if not numbers:
        raise bad("there are none")
    return tuple(numbers)
