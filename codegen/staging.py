"""The copy of a model that a vendor's compiler gets: same arithmetic, tamer names and interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..frontend.folding import Fold
from ..frontend.normalization import (
    Array,
    InputSpec,
    Normalization,
    Sample,
    normalizations,
    normalize,
)
from ..irgraph.edit import Splicer
from ..irgraph.inline import constant_of
from ..irgraph.names import all_values
from ..irgraph.pictures import TO_CHANNELS_FIRST
from ..irgraph.query import operand, producer, static_shape, use_count
from .channels_last import keep_channel_first, put_channels_first
from .names import Namer, Origins
from .port_types import take_real_numbers, widen_bfloat16
from .request import Request
from .toolchain import Toolchain


@dataclass(frozen=True)
class Port:
    """An input or output of the user's model."""

    name: str
    shape: tuple[int, ...] | None
    dtype: np.dtype[np.generic]
    source: str  # The tensor that holds its value, past any Identity.
    is_turned: bool = False  # An NHWC picture, which the vendor's copy of the model takes as NCHW.

    @property
    def staged_shape(self) -> tuple[int, ...]:
        """Its shape in the vendor's copy."""
        sizes = self.shape or ()
        return tuple(sizes[axis] for axis in TO_CHANNELS_FIRST) if self.is_turned else sizes

    def as_staged(self, array: Array) -> Array:
        """An array with this port's axes, in the order that the vendor's copy has them."""
        return array.transpose(TO_CHANNELS_FIRST) if self.is_turned else array

    @classmethod
    def of(cls, value: ir.Value, source: ir.Value) -> Port:
        if value.dtype is None:
            raise InputError(f"{value.name!r} is not a tensor of a known type, as a chip needs.")
        return cls(str(value.name), static_shape(value), value.dtype.numpy(), str(source.name))


@dataclass
class Staged:
    """A staged model, and how its interface maps to the user's."""

    model: ir.Model
    request: Request
    by_input: Mapping[str, Normalization]
    runtime_normalizes: bool  # If not, mean and std are the model's first nodes.
    calibration: Sequence[Sample]  # Empty unless the vendor is to calibrate.
    inputs: list[Port] = field(default_factory=list)  # Those that the compiled file takes.
    outputs: list[Port] = field(default_factory=list)  # Those that it gives.
    all_outputs: list[Port] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    float_tensors: list[str] = field(default_factory=list)  # Our own, for mean and std.
    origins: Origins = field(default_factory=Origins)
    notes: list[str] = field(default_factory=list)

    def feed(self, sample: Sample) -> list[Array]:
        """A sample as the compiled file takes it."""
        arrays = []
        for port, value in zip(self.inputs, self.model.graph.inputs):
            if port.name not in sample:
                raise InputError(f"A sample has no value for the input {port.name!r}.")
            array = np.asarray(sample[port.name], port.dtype)
            if array.shape != port.shape:
                raise InputError(
                    f"A sample for {port.name!r} has shape {list(array.shape)}, "
                    f"but the model takes {list(port.shape or ())}."
                )
            array = port.as_staged(array).astype(value.dtype.numpy() if value.dtype else port.dtype)
            arrays.append(np.ascontiguousarray(array))  # Also gives a scalar one axis.
        return arrays

    def results(self, arrays: Sequence[Array], sample: Sample) -> dict[str, Array]:
        """The compiled file's outputs under the user's names, in their order and shapes."""
        known = normalize(sample, self.by_input) | self.constants
        for port, array in zip(self.outputs, arrays, strict=True):
            # Vendors add and drop axes of length 1. Any other change of shape is a fault to show.
            same = port.shape is not None and [d for d in port.shape if d != 1] == [
                d for d in array.shape if d != 1
            ]
            known[port.source] = array.reshape(port.shape or ()) if same else array
        return {port.name: np.asarray(known[port.source]) for port in self.all_outputs}


def stage(model: ir.Model, backend: Toolchain, request: Request, *, calibrates: bool) -> Staged:
    """Edit `model` in place."""
    graph, new = model.graph, Splicer(model)
    ports = [Port.of(value, value) for value in graph.inputs]
    specs = [InputSpec(port.name, port.shape or (), port.dtype) for port in ports]
    by_input = normalizations(specs, request.mean, request.std)
    staged = Staged(model, request, by_input, False, request.calibration if calibrates else ())
    _settle_outputs(staged)
    new.editor.remove_all_dead()
    _settle_inputs(staged)
    for name in widen_bfloat16(graph):
        staged.notes.append(f"The compiler has no bfloat16 port, so it gets {name!r} as float32.")
    if backend.normalizes_images:
        _settle_pictures(staged, new)
    labels = {node: node.name or str(node.outputs[0].name) for node in graph}
    in_float: list[ir.Value] = []
    for port, value in zip(staged.inputs, graph.inputs):
        new.anchor, new.nodes, x = graph[0], [], value
        if value.shape == ():  # Both toolchains trip over an input of rank 0.
            value.shape = ir.Shape([1])
            x = new.op("Squeeze", x)
            staged.notes.append(
                f"The compiled file takes the scalar {value.name!r} with shape [1]."
            )
        is_applied = staged.runtime_normalizes or request.is_folded
        by = None if is_applied else staged.by_input.get(str(value.name))
        by = by and Normalization(port.as_staged(by.mean), port.as_staged(by.std))
        # Shorter floats would lose the small weights, or the sum beside its large bias.
        fold = (
            Fold.of(value, by)
            if by and request.precision == "fp32" and not request.ranges
            else None
        )
        if fold and fold.is_free:
            fold.apply(new)
        elif by:
            centred = new.op("Sub", x, by.mean)
            x = new.op("Mul", centred, 1 / by.std)
            in_float += [centred, x]
        if new.nodes:
            new.editor.redirect(value, x, new.nodes)
            labels |= dict.fromkeys(new.nodes, f"mean and std of {value.name}")
    new.editor.remove_all_dead()
    _tame_names(staged, backend, labels)
    staged.float_tensors = [str(value.name) for value in in_float]
    return staged


def _settle_pictures(staged: Staged, new: Splicer) -> None:
    """Have the runtime take each picture as a camera gives it, and give each mask as it is."""
    for value in staged.model.graph.outputs:
        keep_channel_first(value, new)
    for index, (port, value) in enumerate(zip(staged.inputs, staged.model.graph.inputs)):
        staged.inputs[index] = replace(port, is_turned=put_channels_first(value, new))
    if all(len(x.staged_shape) == 4 and x.staged_shape[1] <= 4 for x in staged.inputs):
        for port, value in zip(staged.inputs, staged.model.graph.inputs):
            if by := take_real_numbers(value, new):
                staged.by_input = {**staged.by_input, port.name: by}
    staged.runtime_normalizes = all(_is_nchw_image(x, staged.by_input) for x in staged.inputs)


def _is_nchw_image(port: Port, by_input: Mapping[str, Normalization]) -> bool:
    """A runtime normalises for free, but only along axis 1 of images with up to 4 channels."""
    sizes = port.staged_shape
    if port.name not in by_input or len(sizes) != 4 or sizes[1] > 4:
        return False
    mean = port.as_staged(by_input[port.name].mean)
    return mean.size in (1, sizes[1]) and mean.shape[3] == 1


def _settle_outputs(staged: Staged) -> None:
    """Keep the outputs that the chip computes, each once. The compilers choke on the rest."""
    graph = staged.model.graph
    kept: dict[ir.Value, ir.Value] = {}
    for value in graph.outputs:
        source = value
        while copy := producer(source, "Identity"):
            source = operand(copy)
        port, node = Port.of(value, source), producer(source, "Constant")
        staged.all_outputs.append(port)
        if (tensor := constant_of(node) if node else source.const_value) is not None:
            staged.constants[port.source] = tensor.numpy()
            why = "is a constant"
        elif source in kept:
            why = f"repeats the output {kept[source].name!r}"
        elif source.producer() is None:
            why = f"is the input {source.name!r}"
        else:
            kept[source] = value
            staged.outputs.append(port)
            continue
        staged.notes.append(f"The compiled file leaves out the output {value.name!r}, which {why}.")
    if not kept:
        raise InputError("There is nothing to compile: each output is an input or a constant.")
    graph.outputs.clear()
    graph.outputs.extend(kept.values())


def _settle_inputs(staged: Staged) -> None:
    """Drop the inputs that no output needs, as the compilers would without a word."""
    graph = staged.model.graph
    for value in list(graph.inputs):
        if not use_count(value):
            staged.notes.append(f"The compiled file leaves out the unused input {value.name!r}.")
            graph.inputs.remove(value)
        elif static_shape(value) is None:
            raise InputError(f"The input {value.name!r} has no fixed shape. Give --input-shape.")
        else:
            staged.inputs.append(Port.of(value, value))


def _tame_names(staged: Staged, backend: Toolchain, labels: Mapping[ir.Node, str]) -> None:
    graph = staged.model.graph
    values = list(all_values(graph))
    namer = Namer([*(str(x.name) for x in values), *labels.values()], backend.odd_characters)
    # TPU-MLIR calls a node's result "<tensor>_<operator>", which may be another tensor's name.
    derived = {f"{value.name}_{node.op_type}" for node in graph for value in node.outputs}
    for value in values:
        if not namer.is_plain(name := str(value.name)) or name in derived:
            wish = name.replace("_", ".") if name in derived else name
            value.name = staged.renamed[name] = namer.fresh(wish)
    for port in (*staged.inputs, *staged.outputs):
        if new := staged.renamed.get(port.name):
            staged.notes.append(f"In the compiled file, {port.name!r} is called {new!r}.")
    seen: set[str | None] = set()
    for node in graph:
        if node.name in seen or not namer.is_plain(node.name or ""):
            node.name = namer.fresh(node.name or f"{node.op_type}.{len(seen)}")
        seen.add(node.name)
        staged.origins.add(str(node.name), labels[node])
    for node in graph:
        for name in filter(None, (value.name for value in node.outputs)):
            staged.origins.add(name, labels[node])
