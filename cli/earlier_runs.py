"""A run that nothing has changed for is not repeated: its files and reports are in the cache."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ..driver.cache import Cache, StepCache
from ..driver.fingerprints import Contents, code_key, key_of, named_toolchains, toolchains_key
from ..driver.rows import OptionRow
from ..errors import InputError
from ..files import digest_of, is_as_published, staging
from ..report.record import TidyingNote
from ..report.stored import Report
from .call import Call
from .flags import RECIPE_ROWS


class _File(msgspec.Struct):
    name: str  # Within the published folder, or "." for a published file.
    digest: str  # Empty for a folder.
    is_program: bool


class _Run(msgspec.Struct):
    inputs: list[tuple[bytes, str]]  # Each path that the run read or looked for, and its digest.
    toolchains: str
    reports: list[str]
    published: dict[str, list[_File]]


@dataclass(frozen=True)
class EarlierRuns:
    """The cache, for one call."""

    call: Call
    cache: Cache
    contents: Contents
    key: str | None  # None if only steps can be cached.
    for_quantiser: StepCache

    @classmethod
    def of(cls, call: Call) -> EarlierRuns | None:
        """None for a run that takes only seconds, or whose result no key can vouch for."""
        is_slow = any(call.options.get(name) for name in ("quantize", "compile", "tune"))
        if not (is_slow and call.uses_cache) or call.options.get("plugins"):
            return None
        if not (cache := Cache.of_user()).limit:
            return None
        contents, rows = Contents(), [row for row in RECIPE_ROWS if row.name in call.flags]
        try:
            cache.make_private()
            code = code_key()
            steering = [row for row in rows if not (row.after_quantizing or row.is_written)]
            context = key_of(code, _facts(call, steering, contents))
            key = None if any(row.runs_code for row in rows) else _key(call, code, contents)
        except OSError:  # If that is about an input, the run will say so.
            return None
        return cls(call, cache, contents, key, StepCache(cache, context, contents))

    def repeat(self) -> list[Report] | None:
        """The reports of the same run, once its files are in place. None if it must be made."""
        if self.key is None or (record := self.cache.record(self.key)) is None:
            return None
        with suppress(OSError, InputError):
            run = msgspec.json.decode(record, type=_Run)
            inputs = {Path(os.fsdecode(path)): digest for path, digest in run.inputs}
            if any(self.contents.of(path) != digest for path, digest in inputs.items()):
                return None
            if run.toolchains != toolchains_key():
                return None
            reports = [Report.from_json(text) for text in run.reports]
            if all(_is_in_place(Path(path), files) for path, files in run.published.items()):
                return reports
            if not any(report.exit_code for report in reports):
                self._publish(self.key, run, reports, list(inputs))
                return reports
        return None

    def _publish(self, key: str, run: _Run, reports: list[Report], inputs: list[Path]) -> None:
        from ..driver.steps.publishing import publish_again

        with ExitStack() as stack:
            drafts = {}
            for path, files in ((Path(name), each) for name, each in run.published.items()):
                drafts[path] = stack.enter_context(staging(path)) / path.name
                for file in files:
                    self._fetch(key, file, drafts[path] / file.name)
            publish_again(reports, drafts, inputs, self.call.flags.get("ranges"))

    def _fetch(self, key: str, file: _File, path: Path) -> None:
        if not file.digest:
            path.mkdir()
            return
        self.cache.fetch(key, file.digest, path)
        if file.is_program:
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)

    def keep(self, reports: Sequence[Report], inputs: Iterable[Path]) -> None:
        """Store a run that would end the same way again."""
        if self.key is None or not all(map(_is_repeatable, reports)):
            return
        paths = [path for report in reports for path in report.published]
        has_bundle = any(report.bundle for report in reports)
        if paths[0].parent != self.call.output.parent or has_bundle != bool(self.call.bundle):
            return  # It failed, and has stood aside for an earlier result.
        with suppress(OSError, UnicodeError):
            read = [(os.fsencode(x), self.contents.of(x)) for x in self._looked_for(inputs)]
            published = {str(path): list(_files_of(path)) for path in paths}
            if self.contents.have_changed() or self.key != _key(
                self.call, code_key(), self.contents
            ):
                return
            if not all(map(is_as_published, paths)):
                return
            texts = [
                replace(x, notes=_lasting(x.notes)).to_json(with_pictures=True) for x in reports
            ]
            record = msgspec.json.encode(_Run(read, toolchains_key(), texts, published))
            copies = {
                file.digest: Path(path, file.name)
                for path, files in published.items()
                for file in files
                if file.digest and not any(report.exit_code for report in reports)
            }
            self.cache.store(self.key, record, copies)

    def _looked_for(self, inputs: Iterable[Path]) -> list[Path]:
        """A list's entry is looked for beside the list first, where it may yet appear."""
        paths = list(inputs)
        lists = [Path(x) for x in self.call.flags.get("data", ()) if Path(x).is_file()]
        folders = dict.fromkeys(each.parent for each in lists)
        return list(dict.fromkeys([*paths, *(each / path for each in folders for path in paths)]))


def _key(call: Call, code: str, contents: Contents) -> str:
    """Of a whole run. Its report names paths, so they count beside what they hold."""
    rows = [x for x in RECIPE_ROWS if x.name in call.flags and x.name not in ("report", "output")]
    paths = [call.model, call.output, *(x for row in rows for x in _paths(call, row))]
    places = [Path.cwd(), *(path.parent.resolve() / path.name for path in paths)]
    model = contents.of(call.model)
    return key_of(code, model, places, _facts(call, rows, contents), named_toolchains())


def _facts(call: Call, rows: Iterable[OptionRow], contents: Contents) -> dict[str, Any]:
    facts: dict[str, Any] = {"target": call.target}
    for row in rows:
        if not row.is_path:
            facts[row.name] = call.flags[row.name]
        elif not (row.is_written or row.runs_code):
            facts[row.name] = [contents.of(path) for path in _paths(call, row)]
    return facts


def _paths(call: Call, row: OptionRow) -> list[Path]:
    value = call.flags[row.name]
    return list(map(Path, value if row.many else [value])) if row.is_path else []


def _is_repeatable(report: Report) -> bool:
    """A toolchain may fail or run out of time by chance."""
    if report.tuning and not (report.tuning.ok and report.tuning.finished):
        return False
    ended = (x.ok and (x.checked or x.declined or x.losses) for x in report.compilations)
    return report.legal and all(ended)


def _lasting(notes: Sequence[str]) -> list[str]:
    return [note for note in notes if not isinstance(note, TidyingNote)]


def _files_of(published: Path) -> Iterator[_File]:
    for path in (published, *sorted(published.rglob("*"))):
        name = path.relative_to(published).as_posix()
        is_program = bool(path.stat().st_mode & stat.S_IXUSR)
        yield _File(name, "" if path.is_dir() else digest_of(path), is_program)


def _is_in_place(published: Path, files: Iterable[_File]) -> bool:
    """What the user has added to a folder was made from these same files, and may stay."""
    places = ((published / file.name, file.digest) for file in files if file.digest)
    return all(path.is_file() and digest_of(path) == digest for path, digest in places)
