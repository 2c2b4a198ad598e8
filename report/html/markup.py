"""Building HTML so that text is escaped unless it is known to be markup."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from ..text import printable


class Markup(str):
    """HTML that `tag` made. Every other string is text."""


Content = str | Iterable["Content"] | None


def _escaped(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape(printable(content))
    return "".join(map(_escaped, content or ()))


def tag(name: str, *content: Content, **attributes: str | float) -> Markup:
    """An element. "p.a.b" is a paragraph of the classes a and b. `_` in a keyword means `-`."""
    name, *classes = name.split(".")
    if any(classes):
        attributes["class"] = " ".join(filter(None, classes))
    pairs = "".join(
        f' {key.replace("_", "-")}="{_escaped(_number(value))}"'
        for key, value in attributes.items()
    )
    if name == "img":  # It has no end tag.
        return Markup(f"<{name}{pairs}>")
    return Markup(f"<{name}{pairs}>{_escaped(content)}</{name}>")


def _number(value: str | float) -> str:
    return value if isinstance(value, str) else f"{round(value, 1):g}"


def table(
    heads: Sequence[str], rows: Iterable[Sequence[Content]], numbers: Sequence[int] = ()
) -> Markup:
    """A table. `numbers` holds the positions of the columns that align to the right."""

    def row(kind: str, cells: Sequence[Content]) -> Markup:
        return tag("tr", (tag(kind + ".n" * (i in numbers), x) for i, x in enumerate(cells)))

    body = tag("tbody", (row("td", cells) for cells in rows))
    return tag("div.scroll", tag("table", tag("thead", row("th", heads)), body))


def folded(summary: Content, *content: Content) -> Markup:
    """Closed at first. A browser lays out nothing inside it until it is opened."""
    return tag("details", tag("summary", summary), content)


def section(name: str, title: str, *content: Content) -> Markup:
    """A part of the page that the list at the top links to."""
    return tag("section", tag("h2", title), content, id=name)


def figures(*entries: tuple[str, str, str]) -> Markup:
    """A row of cards, each with a label, a figure and a remark."""
    cards = (tag("div", tag("span", a), tag("strong", b), tag("small", c)) for a, b, c in entries)
    return tag("div.figures", cards)


def count(number: int, noun: str) -> str:
    """Such as "1 node" and "2,000 nodes"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def sizes(shape: Sequence[int] | None) -> str:
    """A shape as people write it."""
    return "dynamic" if shape is None else "\u00d7".join(map(str, shape)) or "scalar"
