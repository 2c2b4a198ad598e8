"""RKNN-Toolkit 1.x, for the RK1808 family. It was not run: this follows its user guide."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ....codegen.backend import CRuntime
from ....codegen.folder import write_dataset
from ....codegen.interface import describe_interface
from ....codegen.staging import Staged
from ....errors import InputError
from ....irgraph.query import operands
from ....report.compilation import Interface, Stored
from ....rewrite.target import Target
from ..backend import Rockchip, statistics


class Toolkit1(Rockchip):
    name = "rknn1"
    title = "RKNN-Toolkit"
    version = "1.x"
    source = "github.com/rockchip-linux/rknn-toolkit"
    platforms = ("rk1806", "rk1808", "rk3399pro", "rv1109", "rv1126")
    odd_characters = r"^[^A-Za-z0-9.]+|[^\w./-]"  # It turns names into TensorFlow scopes.
    takes_integer_layers = True
    calibration_methods = ("normal", "mmse", "kl_divergence")

    def stage(self, staged: Staged, folder: Path) -> Mapping[str, object]:
        write_dataset(staged, folder, " ", channels_last=True)
        staged.notes.append(
            "The board compiles this file's graph each time that it loads it, which is slow for"
            " a large one. With a board connected, `python build.py --precompile` in the build"
            " folder writes one that loads in under a second, on that version of the driver."
        )
        request = staged.request
        if request.ranges and request.precision != "int8":
            staged.notes.append("The trained ranges are not applied, since the build is not INT8.")
        layers = _layers(staged) if request.ranges and request.precision == "int8" else {}
        if layers and "rknn_batch_size" in request.vendor_options:
            raise InputError(
                "RKNN-Toolkit 1.x takes rknn_batch_size only when it chooses the scales itself."
                " Add --calibration vendor, or set the batch with --input-shape."
            )
        is_quantised = any("QLinear" in node.op_type for node in staged.model.graph)
        if is_quantised:
            staged.notes.append(
                "Rockchip documents QLinear layers only as onnxruntime 1.5 writes them, and from"
                " toolkit 1.7.0. If the build fails, add --dequantize."
            )
        more = {"method": request.method, "layers": layers, "quantised": is_quantised}
        return statistics(staged) | more

    def c_runtime(self, target: Target) -> CRuntime:
        return CRuntime(sorted(self.folder.glob("c/*")), "librknn_api.so")

    def read_interface(self, log: str, artifact: Path, staged: Staged) -> Interface | None:
        """From the user guide. The scales are known only to the runtime's rknn_query."""
        kind = {"int8": "uint8", "int16": "int16"}.get(str(staged.request.precision), "float16")
        graph = staged.model.graph
        stored = [Stored(str(value.name), kind) for value in (*graph.inputs, *graph.outputs)]
        runtime = "an NPU driver at least as new as the toolkit"
        return describe_interface(staged, stored, runtime, channels_last=True)


def _layers(staged: Staged) -> dict[str, object]:
    """For each input and node: the ranges of its results, and the tensor that its bias follows."""
    request, graph = staged.request, staged.model.graph
    ranges = {staged.renamed.get(name, name): ends for name, ends in request.ranges.items()}
    floats = {staged.renamed.get(name, name) for name in request.floats or ()}
    places = {value: (node.name, i) for node in graph for i, value in enumerate(node.outputs)}
    layers: dict[str, object] = {}
    if staged.runtime_normalizes or not staged.by_input:  # Or else the range is of a later tensor.
        places |= {value: (value.name, 0) for value in graph.inputs}
        layers |= {str(v.name): {"ranges": [ranges.get(str(v.name))]} for v in graph.inputs}
    for node in graph:
        layers[str(node.name)] = {
            "operator": node.op_type,
            "ranges": [ranges.get(str(value.name)) for value in node.outputs],
            "reads": next((places.get(value) for value in operands(node)), None),
            "float": any(value.name in floats for value in node.outputs),
        }
    return layers


BACKEND = Toolkit1()
