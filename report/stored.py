"""A run's record as a file: JSON that every later release reads, or a page."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import InputError
from ..files import atomic
from .data import RunRecord
from .record import WarningNote

FORMAT_VERSION = 2


@dataclass
class Report(RunRecord):
    """The record of one run. `to_json` and `Report.load` store and read it."""

    def to_json(self, *, with_pictures: bool = False) -> str:
        """The report as JSON, with its format's version first."""
        import msgspec

        warnings = [note for note in self.notes if isinstance(note, WarningNote)]
        head = {"version": FORMAT_VERSION, "legal": self.legal, "exit_code": self.exit_code}
        whole = head | vars(self) | {"warnings": warnings}
        if self.accuracy and not with_pictures:
            whole["accuracy"] = replace(self.accuracy, examples=[])
        return (
            msgspec.json.format(msgspec.json.encode(whole, enc_hook=str), indent=1).decode() + "\n"
        )

    def to_html(self) -> str:
        """The report as one page that needs no network."""
        from .html import render

        return render(self)

    def save(self, path: str | Path) -> None:
        """Write the report as JSON or HTML, by the file's name."""
        path = Path(path)
        require_report_name(path)
        text = self.to_html() if path.suffix.lower() == ".html" else self.to_json()
        with atomic(path) as staged:
            staged.write_text(text, encoding="utf-8", errors="backslashreplace")

    @classmethod
    def load(cls, path: str | Path) -> Report:
        """Read a JSON report of this or any earlier release."""
        try:
            return cls.from_json(Path(path).read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "The text") -> Report:
        """The reverse of `to_json`. `name` is what an error calls the text."""
        import msgspec

        try:
            data = json.loads(text)
            if data["version"] > FORMAT_VERSION:
                raise InputError(f"{name} was written by a newer npuopt. Upgrade to read it.")
            report = msgspec.convert(data, cls)
            if data["version"] == 1:  # It tells a note's level by its first word.
                data["warnings"] = [note for note in report.notes if note.startswith("Warning")]
            report.notes = [WarningNote(x) if x in data["warnings"] else x for x in report.notes]
        except (ValueError, LookupError, TypeError, msgspec.ValidationError):
            raise InputError(f"{name} is not a report. Write one with --report.") from None
        return report


def require_report_name(path: Path) -> None:
    """Refuse a name that does not say which form of report is wanted."""
    if path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"A report is a .json or an .html file, and {path} is neither.")
