"""What compilers run as one layer: the one account that the cost models and the quantiser read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum

import onnx_ir as ir

from ..irgraph.kinds import ARITHMETIC, RESHAPES, UNARY, WEIGHTED, operators
from ..irgraph.patterns import gelu_around, is_part_of_gelu, normalization_ending_at, with_scalar
from ..irgraph.query import (
    Array,
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    other_operand,
    producer,
    rank,
    readers,
    scalar,
    sole_reader,
    used_once,
)
from ..irgraph.views import clip_bounds, reduced_axes

# Activations that need a table or a series, and those that only compare and scale.
_CURVES = operators("""
    Celu Elu Erf Exp Gelu HardSigmoid HardSwish Mish Selu Sigmoid Softplus Swish Tanh
""")
_RECTIFIERS = operators("Relu LeakyRelu PRelu Clip")
NORMS = operators("LayerNormalization InstanceNormalization GroupNormalization RMSNormalization")

# In a spelled-out LayerNorm, what reads each kind of node on the way to the last Div.
_NEXT_IN_NORM = {
    "ReduceMean": ("Sub", "Add"),
    "Sub": ("Div",),
    "Pow": ("ReduceMean",),
    "Mul": ("ReduceMean",),
    "Add": ("Sqrt",),
    "Sqrt": ("Div",),
}
_TAKES_RELU = WEIGHTED | operators("Add BatchNormalization Mul Sub")
_LONGEST_GATE = 4  # Nodes between an activation's input and its Mul, as in GELU.
_MOST_ADJUSTMENTS = 5  # Nodes between attention's first product and its Softmax.


class Epilogue(Enum):
    """What a node can be at the end of the layer before it. A vendor says which layers take it."""

    CURVE = "an activation that needs a table or a series"
    SCALING = "a constant factor or bias"
    SUM = "the Add of a second computed tensor"
    RECTIFIER = "an activation that only compares and scales"


def epilogue_of(node: ir.Node) -> Epilogue | None:
    """None if no compiler fuses such a node into another."""
    if is_curve(node):
        return Epilogue.CURVE
    if is_scaling(node):
        return Epilogue.SCALING
    if is_op(node, "Add") and not any(map(is_constant, node.inputs)):
        return Epilogue.SUM
    return Epilogue.RECTIFIER if node.op_type in _RECTIFIERS else None


def _ramp_of(node: ir.Node | None) -> ir.Value | None:
    """x, if this is the Clip in x * clip(x + 3, 0, 6), a spelled-out HardSwish."""
    if node is None or not is_op(node, "Clip"):
        return None
    x = with_scalar(producer(node.inputs[0], "Add"), 3)
    return x if any(x in each.inputs for each in readers(node.outputs[0], "Mul")) else None


def is_curve(node: ir.Node) -> bool:
    """Whether the node pays for an activation that needs a table or a series."""
    return node.op_type in _CURVES or _ramp_of(node) is not None


def argument_of(curve: ir.Node) -> ir.Value:
    """The tensor that an activation acts on, from the node that pays for it."""
    gelu = gelu_around(curve)
    return gelu.x if gelu else _ramp_of(curve) or operand(curve)


def _is_round_a_gate(node: ir.Node) -> bool:
    """Whether this is the Mul of x * gate(x), as in SiLU, or another part of a HardSwish."""
    if is_op(node, "Add"):
        return any(map(_ramp_of, readers(node.outputs[0], "Clip")))
    if is_op(node, "Div"):
        product = producer(node.inputs[0], "Mul")
        return product is not None and any(_ramp_of(x.producer()) for x in operands(product))
    gates = filter(None, (producer(x, "Sigmoid", "HardSigmoid", "Clip") for x in node.inputs))
    return is_op(node, "Mul") and any(argument_of(gate) in node.inputs for gate in gates)


def is_absorbed(node: ir.Node) -> bool:
    """Whether the node is a part of a spelled-out activation or norm that another node pays for."""
    if is_op(node, *ARITHMETIC) and (_is_round_a_gate(node) or is_part_of_gelu(node)):
        return True
    later: ir.Node | None = node
    while later is not None and later.op_type in _NEXT_IN_NORM:
        later = next(iter(readers(later.outputs[0], *_NEXT_IN_NORM[later.op_type])), None)
    norm = None if later is None or later is node else normalization_ending_at(later)
    return norm is not None and node in norm.nodes


def is_norm(node: ir.Node) -> bool:
    """Whether the node is a norm, or the one that pays for a spelled-out LayerNorm."""
    return node.op_type in NORMS or normalization_ending_at(node) is not None


def is_spatial_mean(node: ir.Node) -> bool:
    """Whether the node is a global average pool, under either name."""
    if is_op(node, "ReduceMean"):
        return rank(node.inputs[0]) == 4 and reduced_axes(node) == [2, 3]
    return is_op(node, "GlobalAveragePool")


def is_scaling(node: ir.Node) -> bool:
    """Whether the node scales or shifts by a constant with at most one long axis."""
    if not is_op(node, *ARITHMETIC):
        return is_op(node, "BatchNormalization")
    stored = [value.const_value for value in operands(node) if value.const_value is not None]
    return len(stored) == 1 and stored[0].size == max(stored[0].shape.numpy(), default=1)


def is_private(value: ir.Value, node: ir.Node) -> bool:
    """Whether one layer alone reads the tensor. A proposal and the graph do not see each other."""
    others = [each for each in readers(value) if each is not node and each.graph is node.graph]
    return not value.is_graph_output() and all(map(is_absorbed, others))


def _has_weights(product: ir.Node) -> bool:
    """Whether a MatMul or Gemm has a stored operand."""
    return any(map(is_constant, product.inputs[:2]))


def scores_behind(value: ir.Value) -> ir.Node | None:
    """The product of two computed tensors that `value` is, once scaled, masked or reshaped."""
    pending = [value]
    for _ in range(_MOST_ADJUSTMENTS):
        for each in pending:
            if (product := producer(each, "MatMul")) and not _has_weights(product):
                return product
        nodes = [node for each in pending if (node := producer(each, *ARITHMETIC, *RESHAPES))]
        pending = [each for node in nodes for each in operands(node)]
    return None


def _leads_to_softmax(node: ir.Node) -> bool:
    """Whether a Softmax reads the node's result, once scaled, masked or reshaped."""
    for _ in range(_MOST_ADJUSTMENTS):
        found = readers(node.outputs[0], "Softmax", *ARITHMETIC, *RESHAPES)
        if not found or is_op(node := found[0], "Softmax"):
            return bool(found)
    return False


def is_in_attention(node: ir.Node) -> bool:
    """Whether the node is fused into attention, which its Softmax pays for."""
    if not is_op(node, "MatMul", *ARITHMETIC, *RESHAPES):
        return False
    if is_op(node, "MatMul") and any(producer(value, "Softmax") for value in node.inputs):
        return not _has_weights(node)
    return bool(scores_behind(node.outputs[0])) and _leads_to_softmax(node)


def follows_norm(node: ir.Node) -> bool:
    """Whether this is the scale or the bias of a spelled-out LayerNorm."""
    before = next(filter(None, (producer(each, "Mul", "Div") for each in node.inputs)), None)
    if before is not None and is_op(node, "Add") and is_scaling(before):
        return follows_norm(before)
    return before is not None and is_norm(before)


def layers_of(graph: ir.Graph) -> list[tuple[ir.Node, ...]]:
    """The nodes between one rounding to integers and the next, in the order of their last nodes."""
    ending: dict[ir.Node, tuple[ir.Node, ...]] = {}
    for node in graph:
        inner = _gate_of(node, ending) or _host_of(node, ending)
        ending[node] = (*(n for last in inner for n in ending.pop(last)), node)
    return list(ending.values())


def _host_of(node: ir.Node, ending: Mapping[ir.Node, tuple[ir.Node, ...]]) -> list[ir.Node]:
    """The node whose layer also does this one's work: a Relu, a bias or a GELU's last factor."""
    computed = [value for value in operands(node) if not is_constant(value)]
    if len(computed) != 1 or not used_once(computed[0]):
        return []
    last = computed[0].producer()
    if last is None or len(last.outputs) != 1:
        return []
    nodes = ending[last]
    if cap_of(node) is not None:
        fuses = is_op(nodes[0], *_TAKES_RELU) and (len(nodes) == 1 or is_op(last, "Add"))
    elif is_op(node, "Add"):
        fuses = bias_adder(last) is node
    else:
        is_factor = is_op(node, "Mul") and scalar(other_operand(node, computed[0])) is not None
        fuses = is_factor and is_op(last, "Mul") and len(nodes) > 2
    return [last] if fuses else []


def _gate_of(node: ir.Node, ending: Mapping[ir.Node, tuple[ir.Node, ...]]) -> list[ir.Node]:
    """For the Mul of x * f(x), the nodes of f: a chip looks the whole up in one table."""
    if not is_op(node, "Mul"):
        return []
    for x, value in (operands(node), operands(node)[::-1]):
        gate: list[ir.Node] = []
        while len(gate) < _LONGEST_GATE and used_once(value) and (step := value.producer()):
            computed = [v for v in operands(step) if scalar(v) is None]
            is_known = is_op(step, *UNARY, "Add", "Div", "Mul")
            if len(computed) != 1 or is_constant(computed[0]) or not is_known:
                break
            gate.insert(0, step)
            if (value := computed[0]) is x:
                return [each for each in gate if each in ending]  # A Clip has joined its Add.
    return []


def cap_of(node: ir.Node) -> float | None:
    """Infinity for a Relu, the upper bound of a Clip from zero, and else None."""
    if is_op(node, "Clip") and all(map(is_constant, operands(node)[1:])):
        low, high = clip_bounds(node)
        return None if low != 0 else math.inf if high is None else float(high)
    return math.inf if is_op(node, "Relu") else None


def bias_adder(node: ir.Node) -> ir.Node | None:
    """The Add that follows a MatMul by stored weights, and adds the same to each row."""
    if not is_op(node, "MatMul") or not is_constant(node.inputs[1]):
        return None
    adder = sole_reader(node.outputs[0], "Add")
    if adder is None or not is_constant(added := other_operand(adder, node.outputs[0])):
        return None
    keeps_shape = adder.outputs[0].shape == node.outputs[0].shape
    return adder if keeps_shape and is_row(constant(added)) else None


def is_row(bias: Array) -> bool:
    """Whether a bias is the same for each row of a product."""
    return all(size == 1 for size in bias.shape[:-1])
