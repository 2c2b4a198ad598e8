"""Finding the layers at which a simulator parts from the Q/DQ model, and building without them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from ...codegen import Compiler
from ...codegen.request import WEIGHTS_ONLY
from ...frontend.normalization import Array, Sample, normalize
from ...frontend.onnx_file import read_onnx
from ...irgraph.names import Names, origin
from ...irgraph.query import static_shape
from ...irgraph.shapes import refresh
from ...quantize.network import FusedLayer, Network, is_real
from ...report.record import warning
from ...verify import Runnable
from ...verify.agreement import distance
from ..fitted import Fitted
from ..job import Job
from ..settings import Settings
from ..yardstick import Yardstick
from .agreement import are_apart
from .compiling import Compiled, compile_parts
from .part_build import PartBuild
from .quantizing import Scaled, quantize_parts
from .shortening import shorten_weights

_MOST_REBUILDS = 2
_MOST_SECONDS = 120  # For one simulation. With every tensor shown, it can be far slower.
# A right layer is off by a step where a rounding falls the other way, and by two or three where
# the chip multiplies by a number of 8 bits.
_TYPICAL_STEPS, _MOST_STEPS = 2, 8
_FLOAT_ERROR = 0.05  # A compiler may store a float layer's result in integers.


def quantize_and_compile(
    job: Job, fitted: Fitted, stick: Yardstick | None, asked: Settings
) -> tuple[Scaled, Compiled]:
    """Quantise and compile, and again without each layer that the compiler gets wrong."""
    barred: dict[str, FusedLayer] = {}
    notes: list[str] = []

    def reroutes(build: PartBuild, bisects: bool) -> bool:
        with Compiler(build.target, build.backend) as compiler:
            probe = _Probe(build, compiler)
            wrong = [probe.first_apart()] if bisects else probe.wrong_alone()
        cures = [layer for each in wrong for layer in probe.cures(each)]
        barred.update({layer.name: layer for layer in cures})
        if wrong and not cures:
            notes.append(warning(f"the simulator parts from the INT8 model at {_listed(wrong)}."))
        return bool(cures)

    for rebuilds_left in range(_MOST_REBUILDS, -1, -1):
        known, hook = len(barred), reroutes if rebuilds_left else None
        scaled = quantize_parts(job, fitted, stick, asked, barred) if asked.quantizes else Scaled()
        if asked.precision in WEIGHTS_ONLY:
            scaled = shorten_weights(job, fitted, stick, asked)
        if not asked.build:
            return scaled, Compiled()
        compiled = compile_parts(job, fitted, stick, scaled, asked, hook)
        if len(barred) == known:
            break
    if barred and (chip := fitted.plan.target.integers):
        notes.append(
            f"The simulator parted from the INT8 model at {_listed(list(barred.values()))}."
            f" The model was built again with {chip.finer} there."
        )
    return scaled, replace(compiled, notes=[*compiled.notes, *dict.fromkeys(notes)])


def _listed(layers: Sequence[FusedLayer]) -> str:
    more = f" and {len(layers) - 3} more" if layers[3:] else ""
    return ", ".join(f"{origin(x.head)} ({x.head.op_type})" for x in layers[:3]) + more


class _Probe:
    """Builds the same model with other outputs, and simulates it on its worst sample."""

    def __init__(self, build: PartBuild, compiler: Compiler) -> None:
        assert build.made and build.build and build.target.integers
        self.build, self.compiler, self.made = build, compiler, build.made
        self.unrounded = read_onnx(build.made.in_floats()).model
        for node in self.unrounded.graph:
            refresh(node)
        self.network = Network(self.unrounded.graph, build.target.integers)
        floats, request = set(self.made.floats), build.request
        self.integer = {layer for layer in self.network.layers if layer.name not in floats}
        gaps = [
            max(_gap(expected[name], found[name]) for name in build.names)
            for expected, found in zip(request.expected, build.build.outputs)
        ]
        feed = request.feeds[int(np.argmax(gaps))]
        self.request = replace(
            request,
            feeds=[feed],
            expected=(),
            probe=None,
            simulation_timeout=min(request.simulation_timeout, _MOST_SECONDS),
        )
        self.sample = normalize(feed, build.feeds.by_input)
        self.unrounded_sample = feed if self.made.is_folded else self.sample

    def cures(self, layer: FusedLayer) -> list[FusedLayer]:
        """The layers to keep in floats. One that is in floats may be misreading integers."""
        makers = [self.network.maker.get(value) for value in layer.inputs]
        suspects = [layer] if layer in self.integer else filter(None, makers)
        chip = self.network.chip
        return [x for x in suspects if x in self.integer and chip.lifts(x.head.op_type)]

    def wrong_alone(self) -> list[FusedLayer]:
        """One build shows every tensor, so each layer is judged on the simulator's own inputs."""
        found = self._simulate(list(self.network.maker))
        expected = self._tensors(self.made.runnable(), self.sample, found)

        def is_wrong(layer: FusedLayer, name: str) -> bool:
            span = self.made.spans.get(name) if layer in self.integer else None
            if span is None or expected[name].shape != found[name].shape:
                return _gap(expected[name], found[name]) > _FLOAT_ERROR
            steps = np.abs(found[name] - expected[name]) * 255 / np.ptp(span)
            return not (np.sqrt(np.mean(steps**2)) <= _TYPICAL_STEPS and steps.max() <= _MOST_STEPS)

        shown = {
            layer: [x for x in layer.outputs if x.name in found] for layer in self.network.layers
        }
        return [x for x, values in shown.items() if any(is_wrong(x, str(v.name)) for v in values)]

    def first_apart(self) -> FusedLayer:
        """Bisects, for a fault in how layers are fused, which hides once every tensor is shown."""
        layers, rounded = self.network.layers, self._tensors(self.made.runnable(), self.sample, {})
        exact = self._tensors(Runnable(lambda: self.unrounded), self.unrounded_sample, {})

        def parts_within(count: int) -> bool:
            wanted = {*self.network.graph.outputs, *(x for y in layers[count:] for x in y.inputs)}
            found = self._simulate([x for y in layers[:count] for x in y.outputs if x in wanted])
            return any(
                are_apart(_gap(rounded[x], found[x]), _gap(rounded[x], exact[x])) for x in found
            )

        return layers[bisect_left(range(1, len(layers)), True, key=parts_within)]

    def _tensors(
        self, model: Runnable, sample: Sample, given: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Each layer's result, where the layers after it read those of `given` in its place."""
        names, found = {value.name for value in self.network.maker}, {}

        def swap(value: ir.Value, data: Array) -> Array:
            if value.name in names:
                found[str(value.name)] = data
            other = given.get(str(value.name), data)
            return other.astype(data.dtype) if other.shape == data.shape else data

        model.interpret(sample, swap)
        return found

    def _simulate(self, values: Sequence[ir.Value]) -> dict[str, Array]:
        """Those of the tensors that are floats. Empty if that model does not build."""
        assert isinstance(self.build.source, onnx.ModelProto)
        computed = {name for node in self.made.model.graph.node for name in node.output}
        shown = [x for x in values if is_real(x) and static_shape(x) and x.name in computed]
        if not shown:
            return {}
        self.build.job.options.progress("Finding where the simulator parts", None)
        model = _showing(self.build.source, shown)
        names = {str(value.name): port.name for value, port in zip(shown, model.graph.output)}
        outputs = self.compiler.build(model, request=self.request).outputs
        return {name: outputs[0][port] for name, port in names.items()} if outputs else {}


def _showing(source: onnx.ModelProto, values: Sequence[ir.Value]) -> onnx.ModelProto:
    """A copy with these outputs. Compilers fail on a DequantizeLinear that is read and shown."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph, makers = model.graph, {name: node for node in source.graph.node for name in node.output}
    names = Names(makers)
    del graph.output[:]
    graph.output.extend(map(ir.serde.serialize_value, values))
    for port in graph.output:
        if (maker := makers[port.name]).op_type == "DequantizeLinear":
            port.name = names.fresh(f"{port.name}.shown")
            graph.node.add(op_type=maker.op_type, input=maker.input, output=[port.name])
    return model


def _gap(expected: Array, found: Array) -> float:
    """The relative error, which is infinite for NaN or another shape."""
    if expected.shape != found.shape:
        return np.inf
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(distance([expected], [found]).error, nan=np.inf))
