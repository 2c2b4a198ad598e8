"""RKNN-Toolkit2, for Rockchip's chips since the RK3566."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ....codegen.backend import CRuntime, Handover, LayerTime, Shell
from ....codegen.estimate import Estimate
from ....codegen.folder import write_dataset
from ....codegen.interface import describe_interface
from ....codegen.names import Origins
from ....codegen.request import WEIGHTS_ONLY
from ....codegen.staging import Staged
from ....report.compilation import Interface
from ....rewrite.target import Target
from ..backend import Rockchip, statistics
from .artifact import read_artifact
from .faults import KNOWN_ERRORS
from .log import read_layer_table, read_layer_times
from .sizes import build_for_all

_SMALL_CHIPS = ("rk2118", "rv1103", "rv1103b", "rv1106", "rv1106b")


class Toolkit2(Rockchip):
    name = "rknn2"
    title = "RKNN-Toolkit2"
    version = "2.5.0"
    python = "3.10"
    known_errors = KNOWN_ERRORS
    platforms = (
        *("rk2118", "rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rk3588s"),
        *("rv1103", "rv1103b", "rv1106", "rv1106b", "rv1126b"),
    )
    calibration_file = "model.quantization.cfg"
    takes_quantised_graph = True
    calibration_methods = ("normal", "mmse", "kl_divergence", "gdq")

    def stage(self, staged: Staged, folder: Path) -> Mapping[str, object]:
        if staged.request.precision in WEIGHTS_ONLY:  # It wants a sample, and has no use for it.
            zeros = {port.name: np.zeros(port.shape or (), port.dtype) for port in staged.inputs}
            write_dataset(replace(staged, calibration=[zeros]), folder, " ")
        write_dataset(staged, folder, " ")
        request, renamed = staged.request, staged.renamed
        ranges = {} if request.floats is None else request.ranges
        if request.ranges and not ranges:
            staged.notes.append(
                "The trained ranges are not applied: RKNN-Toolkit2 takes them only from a quantised"
                " graph, which --quantize int8 writes unless --calibration is the vendor's."
            )
        return statistics(staged) | {
            "method": request.method,
            **({"keeps_ranges": True} if request.probe else {}),
            "ranges": {renamed.get(name, name): ends for name, ends in ranges.items()},
            "floats": [renamed.get(name, name) for name in request.floats or ()],
        }

    def ways_to_quantise(self, graph: ir.Graph) -> Sequence[Handover]:
        # A table names only the tensors that it keeps, and it rounds the weights again.
        return ["pairs", "table"]

    def read_estimate(self, log: str, folder: Path, origins: Origins) -> Estimate | None:
        return read_layer_table(log, origins)

    def read_interface(self, log: str, artifact: Path, staged: Staged) -> Interface | None:
        shapes = [port.staged_shape for port in (*staged.inputs, *staged.outputs)]
        found = read_artifact(artifact.read_bytes(), shapes)
        return found and describe_interface(staged, *found, channels_last=True)

    def c_runtime(self, target: Target) -> CRuntime:
        library = "librknnmrt.so" if self.platform(target) in _SMALL_CHIPS else "librknnrt.so"
        return CRuntime(sorted(self.folder.glob("c/*")), library)

    def read_layer_times(self, table: str) -> list[LayerTime]:
        return read_layer_times(table)

    def combine(self, builds: Sequence[tuple[Path, Path]], file: Path, run: Shell) -> Path | None:
        return build_for_all([folder for _, folder in builds], file, run)


BACKEND = Toolkit2()
