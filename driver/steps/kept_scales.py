"""The quantiser's result in the cache, so that a retry of the compiler need not wait for it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx

from ...files import digest_of
from ...quantize.export import FloatForm, Quantized
from ...quantize.ranges import Table
from ...report.accuracy import Accuracy
from ...report.record import WarningNote
from ..cache import StepCache
from ..chain import Part
from ..fingerprints import key_of
from ..fitted import Fitted
from ..job import Job
from ..rows import rows_of
from ..settings import Settings
from ..yardstick import Yardstick
from .advice import Outlook


@dataclass(frozen=True)
class Scales:
    """All that the quantiser's search gives."""

    made: Mapping[Part, Quantized]
    accuracy: Accuracy
    outlook: Outlook
    notes: list[str]


class _StoredPart(msgspec.Struct):
    model: bytes
    table: Table
    spans: dict[str, tuple[float, float]]
    has_integers: bool
    is_folded: bool
    float_model: bytes
    floats: list[str]

    @classmethod
    def of(cls, made: Quantized) -> _StoredPart:
        model, in_floats = made.model.SerializeToString(), made.in_floats().SerializeToString()
        return cls(
            model, made.table, made.spans, made.has_integers, made.is_folded, in_floats, made.floats
        )

    def restored(self) -> Quantized:
        def float_form() -> FloatForm:
            return FloatForm(onnx.load_from_string(self.float_model), self.floats)

        model = onnx.load_from_string(self.model)
        return Quantized(
            model, self.table, self.spans, self.has_integers, self.is_folded, float_form
        )


class _Stored(msgspec.Struct):
    parts: list[_StoredPart]
    accuracy: Accuracy
    outlook: Outlook
    notes: list[tuple[str, bool]]  # And whether each is a warning.


@dataclass(frozen=True)
class KeptScales:
    """The place in the cache for one run's scales."""

    step: StepCache
    key: str
    parts: list[Part]

    @classmethod
    def of(cls, job: Job, fitted: Fitted, stick: Yardstick, asked: Settings) -> KeptScales | None:
        """None if the run has no cache."""
        if (step := asked.options.cache) is None:
            return None
        try:
            inputs = [step.contents.of(path) for path in job.inputs]
        except OSError:
            return None
        parts = [digest_of(file) for file in fitted.files]
        rows = [getattr(asked.accuracy, x.name) for x in rows_of(asked.accuracy) if not x.is_path]
        key = key_of(step.context, inputs, parts, rows, stick.roles, stick.limits)
        return cls(step, key, fitted.on_npu)

    def load(self) -> Scales | None:
        """None unless an earlier run has left them whole."""
        with suppress(msgspec.DecodeError):
            stored = msgspec.msgpack.decode(self.step.cache.record(self.key) or b"", type=_Stored)
            made = {part: each.restored() for part, each in zip(self.parts, stored.parts)}
            notes = [WarningNote(text) if warns else text for text, warns in stored.notes]
            return Scales(made, stored.accuracy, stored.outlook, notes)
        return None

    def keep(self, scales: Scales) -> None:
        """Store them, unless a file has changed since the key was made of it."""
        with suppress(OSError, UnicodeError):
            if self.step.contents.have_changed():
                return
            parts = [_StoredPart.of(scales.made[part]) for part in self.parts]
            notes = [(note, isinstance(note, WarningNote)) for note in scales.notes]
            stored = _Stored(parts, scales.accuracy, scales.outlook, notes)
            self.step.cache.store(self.key, msgspec.msgpack.encode(stored, enc_hook=_plain), {})


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, str) else np.asarray(value).tolist()
