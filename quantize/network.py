"""A graph as the chip sees it: layers, with one rounding at the end of each."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ..irgraph.kinds import ARITHMETIC, SETTINGS, UNARY
from ..irgraph.query import (
    Declined,
    argument,
    is_constant,
    is_op,
    is_tensor,
    operand,
    reads,
    sole_reader,
    static_shape,
    used_outputs,
)
from ..irgraph.views import Pad, Resize
from ..rewrite.fusions import bias_adder, cap_of, layers_of
from ..rewrite.integers import Integers
from ..verify.runtime import Data, run_node
from .linear import OPERATORS, Linear
from .tokens import among_tokens

Values = dict[ir.Value, Data]

_CURVES = ("Clip", "Elu", "HardSigmoid", "HardSwish", "Sigmoid", "Softplus", "Tanh")


@dataclass(frozen=True, eq=False)
class FusedLayer:
    """Nodes that the chip runs as one, such as a Conv and its Relu, or the two of a SiLU."""

    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]  # All that it reads, but for constants.
    outputs: tuple[ir.Value, ...]
    linear: Linear | None
    has_integer_form: bool
    keeps_scale: bool
    is_table: bool  # One function of each element on its own.
    cap: float | None  # A last Relu gives infinity, and a Clip from zero its upper bound.

    @property
    def head(self) -> ir.Node:
        """The first node."""
        return self.nodes[0]

    @property
    def name(self) -> str:
        """The name of its first result."""
        return str(self.outputs[0].name)

    @property
    def epilogue(self) -> tuple[ir.Node, ...]:
        """The nodes after a linear layer's sum."""
        return self.nodes[self.nodes.index(self.linear.last) + 1 :] if self.linear else ()

    def run(self, values: Mapping[ir.Value, Data], summed: Data = None) -> list[Data]:
        """The outputs, in floats. `summed` takes the place of a linear layer's sum and bias."""
        known, nodes = dict(values), self.nodes
        if self.linear and summed is not None:
            known[self.linear.last.outputs[0]], nodes = summed, self.epilogue
        for node in nodes:
            arguments = {
                v: known[v] if v.const_value is None else v.const_value.numpy() for v in reads(node)
            }
            known.update(zip(node.outputs, run_node(node, arguments)))
        return [known[value] for value in self.outputs]


def is_real(value: ir.Value) -> bool:
    """Whether this is a tensor of single-precision floats, which alone are quantised."""
    return is_tensor(value) and value.dtype is ir.DataType.FLOAT


class Network:
    """The layers of a sorted graph. It never changes the graph."""

    def __init__(self, graph: ir.Graph, chip: Integers) -> None:
        self.graph, self.chip = graph, chip
        self.layers = [_layer(nodes, chip) for nodes in layers_of(graph) if used_outputs(nodes[-1])]
        self.among_tokens = among_tokens(graph) if chip.float_products else set()
        self.layers = [self._beside_tokens(layer) for layer in self.layers]
        ends = [(x.linear, v) for x in self.layers if x.linear for v in (x.linear.x, x.outputs[0])]
        # The tensors of more than two axes whose channels are the last, as dense layers have them.
        self.sequences = {value for _, value in ends if len(value.shape or ()) > 2}
        self.sequences -= {value for linear, value in ends if linear.window}
        self.maker = {value: layer for layer in self.layers for value in layer.outputs}
        self.tensors = [v for v in (*graph.inputs, *self.maker) if is_real(v)]
        self.readers: dict[ir.Value, list[FusedLayer]] = {
            v: [] for v in (*graph.inputs, *self.maker)
        }
        for layer in self.layers:
            for value in layer.inputs:
                self.readers[value].append(layer)
        # Tensors that a trained layer reads, at once or further on.
        self._before_weights: set[ir.Value] = set()
        for layer in reversed(self.layers):
            weighs = layer.linear is not None and layer.linear.is_trained
            if weighs or not self._before_weights.isdisjoint(layer.outputs):
                self._before_weights.update(layer.inputs)

    def _beside_tokens(self, layer: FusedLayer) -> FusedLayer:
        """Among tokens, only products and the activation between two of them run in integers.

        Norms and attention run in floats, so integers around them would spare no conversion, and
        a few loud channels leave the residual stream no steps.
        """
        if layer.linear or layer.head not in self.among_tokens:
            return layer
        if layer.is_table and self.chip.batched_products:
            before = layer.inputs[0].producer()
            is_after = before is not None and (
                Linear.of(before) or any(bias_adder(x) is before for x in before.predecessors())
            )
            if is_after and all(map(Linear.of, layer.outputs[0].consumers())):
                return layer
        return replace(layer, has_integer_form=False, keeps_scale=False)

    def is_result(self, value: ir.Value) -> bool:
        """Whether only decoding lies between the tensor and the outputs."""
        return value not in self._before_weights

    def feeds(self, sample: Mapping[str, Any]) -> Values:
        """A sample by value, and the outputs that no layer computes."""
        stored = {v: v.const_value.numpy() for v in self.graph.outputs if v.const_value is not None}
        return {value: sample[str(value.name)] for value in self.graph.inputs} | stored

    def walk(self, runs: Sequence[Values], start: int = 0) -> Iterator[FusedLayer]:
        """The layers from `start` on. Drops from each of `runs` what no later layer reads."""
        layers = self.layers[start:]
        remaining = Counter(value for layer in layers for value in layer.inputs)
        remaining.update(self.graph.outputs)
        for layer in layers:
            yield layer
            remaining.subtract(layer.inputs)
            for value in layer.inputs:
                for values in () if remaining[value] else runs:
                    del values[value]

    def outputs(self, values: Values) -> list[Data]:
        """The graph's outputs, from a run that has ended."""
        return [values[value] for value in self.graph.outputs]


def is_activation(network: Network, layer: FusedLayer) -> bool:
    """Whether the layer and all after it, up to dense layers, treat each number on its own."""
    pending, seen = [layer], set[FusedLayer]()
    while pending:
        seen.add(each := pending.pop())
        stored = (x for node in each.nodes for x in reads(node) if is_constant(x))
        is_alike = len({static_shape(x) for x in (*each.inputs, *each.outputs)}) == 1
        is_pointwise = all(is_op(node, "Pow", *ARITHMETIC, *UNARY) for node in each.nodes)
        if not (is_alike and is_pointwise and all(static_shape(x) in ((), (1,)) for x in stored)):
            return False
        if each.outputs[0].is_graph_output():
            return False
        pending += [x for x in network.readers[each.outputs[0]] if not x.linear and x not in seen]
    return True


def _layer(nodes: tuple[ir.Node, ...], chip: Integers) -> FusedLayer:
    head, inner = nodes[0], {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in reads(node))
    inputs = tuple(value for value in read if value not in inner and not is_constant(value))
    outputs = tuple(used_outputs(nodes[-1]))
    linear = Linear.of(head) if is_real(outputs[0]) else None
    is_gate = len(nodes) > 1 and not is_op(head, *OPERATORS) and cap_of(nodes[-1]) is None
    is_table = len(inputs) == 1 and (is_gate or (is_op(head, *_CURVES) and len(nodes) == 1))
    try:
        fits = is_gate or _has_integer_form(head, linear, chip)
    except Declined:
        fits = False
    fits = fits and all(map(is_real, outputs)) and any(map(is_real, inputs))
    moves = head.op_type in chip.keeps_scale and not is_gate and is_real(operand(head))
    keeps_scale = fits and (moves or (linear is not None and linear.only_selects))
    return FusedLayer(
        nodes, inputs, outputs, linear, fits, keeps_scale, is_table, cap_of(nodes[-1])
    )


def _has_integer_form(node: ir.Node, linear: Linear | None, chip: Integers) -> bool:
    settings = [node.inputs[i] for i in SETTINGS.get(node.op_type, ()) if i < len(node.inputs)]
    if node.domain or not all(value is None or is_constant(value) for value in settings):
        return False
    if chip.only_integers:
        return True
    sizes = static_shape(node.inputs[0]) or () if node.inputs else ()
    if node.op_type not in chip.operators:
        return False
    if node.op_type in OPERATORS:
        ranks = (2, 3, 4) if chip.batched_products else (2,)
        return linear is not None and (
            bool(linear.window) or len(operand(node).shape or ()) in ranks
        )
    if is_op(node, "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"):
        window = math.prod(argument(node, "kernel_shape") or sizes[2:])
        return chip.largest_pool is None or window <= chip.largest_pool
    if is_op(node, "Resize", "Upsample") and not chip.blends_in_resize:
        resize = Resize.of(node)
        factors = set(resize.scales[2:])
        return resize.mode == "nearest" and len(factors) == 1 and factors.pop().is_integer()
    if is_op(node, "Pad"):
        return Pad.of(node).fill == 0
    # An attention mask would leave the scores no steps.
    return not (is_op(node, "Add") and sole_reader(node.outputs[0], "Softmax"))
