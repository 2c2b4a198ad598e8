"""The values of flags that take names, limits or a vendor's options."""

from __future__ import annotations

import ast
import unicodedata
from collections.abc import Iterable

from ..errors import InputError


def parse_names(texts: Iterable[str]) -> list[str]:
    """Each name, from texts that may hold several between commas."""
    parts = (part.strip() for text in texts for part in text.replace("\uff0c", ",").split(","))
    return [part for part in parts if part]


def parse_limit(text: str) -> tuple[str, int | None]:
    """NAME=NUMBER or NAME=off."""
    name, _, value = unicodedata.normalize("NFKC", text).lower().partition("=")
    name, value = name.strip().replace("-", "_"), value.strip()
    if value in ("off", "none"):
        return name, None
    try:
        return name, int(value)
    except ValueError:
        raise InputError(
            f"Cannot read --limit {text!r}. Write NAME=NUMBER or NAME=off, such as"
            " max_depthwise_kernel=31."
        ) from None


def parse_vendor_option(text: str) -> tuple[str, object]:
    """A value is read as Python where it can be, and as text otherwise. A bare name is True."""
    name, equals, value = (part.strip() for part in text.partition("="))
    spelled = {"true": "True", "false": "False"}.get(value.lower(), value) if equals else "True"
    try:
        return name.lstrip("-"), ast.literal_eval(spelled)
    except (ValueError, SyntaxError):
        return name.lstrip("-"), value
