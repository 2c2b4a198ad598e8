"""Models that run one after another, joined by the names of their tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ...verify.interpreter import Disturb
from ...verify.models import Results, Runnable
from ...verify.runtime import Data

HOST_PARTS = ("pre", "post")
# In a host part's metadata, so that a later run knows which files are its own to remove.
_MARK = "npuopt.host_part"


@dataclass(frozen=True)
class Link:
    """One model of a chain, and the file that it was saved to, if any."""

    model: ir.Model
    file: Path | None = None


class Chain(Runnable):
    """Each model takes its inputs by name from the sample and from the models before it."""

    def __init__(self, links: Sequence[Link]) -> None:
        super().__init__(lambda: links[-1].model)
        self._steps = [_runnable(link) for link in links]

    def run(self, sample: Mapping[str, Data]) -> Results:
        """The sample, with every model's outputs added to it."""
        known = dict(sample)
        for step in self._steps:
            known |= step.run(inputs_for(step.model, known))
            self.refusal = self.refusal or step.refusal
        return known

    def interpret(self, sample: Mapping[str, Data], disturb: Disturb | None = None) -> Results:
        """The same, node by node."""
        known = dict(sample)
        for step in self._steps:
            known |= step.interpret(known, disturb)
        return known


def _runnable(link: Link) -> Runnable:
    return Runnable(lambda: link.model, link.file)


def inputs_for(model: ir.Model, known: Mapping[str, Data]) -> dict[str, Data]:
    """Those of the known tensors that the model takes."""
    return {str(value.name): known[str(value.name)] for value in model.graph.inputs}


def mark(model: ir.Model, part: str) -> ir.Model:
    """Note in the model which of the host's parts it is."""
    model.metadata_props[_MARK] = part
    return model


def part_path(path: Path, part: str) -> Path:
    """m.onnx gives m.post.onnx."""
    return path.with_name(f"{path.name.removesuffix('.onnx')}.{part}.onnx")


def remove_stale_parts(path: Path, fresh: Sequence[str], keep: Sequence[Path]) -> list[str]:
    """Remove the host parts of an earlier run, which would pass for this one's. Returns notes."""
    notes = []
    for part in HOST_PARTS:
        file = part_path(path, part)
        if part in fresh or not file.is_file() or any(map(file.samefile, keep)):
            continue
        if _is_marked(file, part):
            file.unlink()
            file.with_name(file.name + ".data").unlink(missing_ok=True)
            notes.append(f"{file} belonged to an earlier {path.name}, and was removed.")
        else:
            notes.append(f"Warning: {file} is not npuopt's, and is no part of this result.")
    return notes


def _is_marked(file: Path, part: str) -> bool:
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except (DecodeError, OSError):
        return False
    return any((entry.key, entry.value) == (_MARK, part) for entry in model.metadata_props)
