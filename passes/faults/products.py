"""Matrix products that a compiler fuses wrongly with the nodes beside them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.patterns import untransposed
from ...irgraph.query import (
    argument,
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    other_operand,
    producer,
    rank,
    readers,
    shape,
    used_once,
)
from ...irgraph.views import Conv, Window, permutation
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from .gemms import reads_transpose


@constraint("MatMul")
def batched_transposed_product(node: ir.Node) -> str | None:
    """A MatMul of a transposed matrix has a batch axis, or it may become a Gemm with transA."""
    return "it has none" if set(map(rank, node.inputs)) == {2} and reads_transpose(node) else None


@rule("MatMul", mends=batched_transposed_product)
def give_product_a_batch(node: ir.Node, new: Builder) -> Replacement:
    """Multiply two matrices with a batch axis of 1."""
    left, right = operand(node), operand(node, 1)
    product = new.op("MatMul", new.reshape(left, (1, *shape(left))), right)
    return new.reshape(product, shape(node.outputs[0]))


def _keys_of_one_head(product: ir.Node) -> ir.Value | None:
    transpose = producer(product.inputs[1], "Transpose")
    if transpose is None or permutation(transpose) != [0, 2, 3, 1]:
        return None
    leading = {shape(factor)[:-2] for factor in product.inputs}
    return operand(transpose) if leading == {(shape(transpose.outputs[0])[0], 1)} else None


@constraint("MatMul")
def unmoved_lone_head(node: ir.Node) -> str | None:
    """Attention with one head has no Transpose that moves the head's axis of the keys."""
    return None if _keys_of_one_head(node) is None else "it has one"


@rule("MatMul", mends=unmoved_lone_head)
def drop_lone_head(node: ir.Node, new: Builder) -> Replacement:
    """Multiply the queries and the keys of one head without the head's axis."""
    if (keys := _keys_of_one_head(node)) is None:
        return None
    batch, tokens, _, width = shape(keys)
    queries = new.reshape(operand(node), (batch, shape(node.inputs[0])[2], width))
    turned = new.op("Transpose", new.reshape(keys, (batch, tokens, width)), perm=[0, 2, 1])
    return new.reshape(new.op("MatMul", queries, turned), shape(node.outputs[0]))


@constraint("Add")
def no_false_bias(node: ir.Node) -> str | None:
    """A constant that is added to a MatMul, and could be taken for its bias, is a row."""
    for product in filter(None, node.inputs):
        if producer(product, "MatMul") and is_constant(term := other_operand(node, product)):
            sizes, result = shape(term), shape(product)
            count, is_row = math.prod(sizes), math.prod(sizes[:-1]) == 1
            if not is_row and ((count,) == result[-1:] or (len(sizes) == 2 and sizes == result)):
                return f"it has the shape {list(sizes)}"
    return None


@rule("Add", mends=no_false_bias)
def subtract_the_negative(node: ir.Node, new: Builder) -> Replacement:
    """Write the addition of a constant as a Sub, which is never taken for a bias."""
    index = int(is_constant(node.inputs[1]))
    return new.op("Sub", operand(node, 1 - index), -constant(node.inputs[index]))


def reshaped_product(add: ir.Node) -> ir.Node | None:
    """The product by a constant whose reshaped result this Add gives a bias, if there is one."""
    x, bias = sorted(operands(add), key=is_constant)
    reshape = producer(x, *RESHAPES) if is_constant(bias) and used_once(x) else None
    product = None if reshape is None else producer(reshape.inputs[0], "MatMul", "Gemm")
    if product is None or not is_constant(product.inputs[1]) or not used_once(product.outputs[0]):
        return None
    columns, count = shape(product.outputs[0])[-1:], math.prod(shape(bias))
    is_row = shape(bias)[-1:] == shape(x)[-1:] == columns
    is_bias = (count,) == columns and (is_row or count == math.prod(shape(x)))
    is_whole = math.prod(shape(add.outputs[0])) == math.prod(shape(x))
    return product if is_bias and is_whole and count > 1 else None


@constraint("Add")
def no_reshaped_bias(node: ir.Node) -> str | None:
    """A MatMul gets its bias before any Reshape, or the compiler may lose a Relu after it."""
    return "a Reshape stands between them" if reshaped_product(node) else None


@rule("Add", mends=no_reshaped_bias)
def add_bias_before_reshape(node: ir.Node, new: Builder) -> Replacement:
    """Give a MatMul its bias first, and reshape the sum."""
    product, bias = reshaped_product(node), next(filter(is_constant, node.inputs))
    if product is None:
        return None
    total = new.op("Add", product.outputs[0], constant(bias).ravel())
    return new.reshape(total, shape(node.outputs[0]))


@constraint("Add")
def no_twin_products(node: ir.Node) -> str | None:
    """Two MatMuls of one tensor by constants are not added together."""
    first, second = (producer(term, "MatMul") for term in node.inputs)
    if first is None or second is None or first.inputs[0] is not second.inputs[0]:
        return None
    weights = first.inputs[1], second.inputs[1]
    is_alike = all(map(is_constant, weights)) and shape(weights[0]) == shape(weights[1])
    return "it adds two" if is_alike and first is not second else None


@rule("Add", mends=no_twin_products)
def add_weights_first(node: ir.Node, new: Builder) -> Replacement:
    """Write x @ A + x @ B as x @ (A + B)."""
    first, second = filter(None, (producer(term, "MatMul") for term in node.inputs))
    return new.op("MatMul", operand(first), constant(first.inputs[1]) + constant(second.inputs[1]))


@constraint("MatMul")
def no_outer_product(node: ir.Node) -> str | None:
    """A MatMul of computed matrices sums over several elements, or a scale beside it is lost."""
    left, right = map(shape, node.inputs)
    is_outer = min(len(left), len(right)) > 1 and left[-1] == 1
    return "it sums over one" if is_outer and not any(map(is_constant, node.inputs)) else None


@rule("MatMul", mends=no_outer_product)
def outer_product_as_mul(node: ir.Node, new: Builder) -> Replacement:
    """Write the product of a column and a row as a Mul that broadcasts."""
    return new.op("Mul", *node.inputs)


@constraint("MatMul")
def no_bare_projections(node: ir.Node) -> str | None:
    """In attention of one head, a bias or a copy stands between the projections and the scores."""
    if set(map(rank, node.inputs)) != {3} or any(map(is_constant, node.inputs)):
        return None
    makers = [untransposed(x)[0].producer() for x in operands(node)]
    if any(is_op(maker, "Add", "LeakyRelu", "Softmax") for maker in makers):
        return None
    is_bare = any(x and is_op(x, "MatMul") and is_constant(x.inputs[1]) for x in makers)
    return "they have neither" if is_bare else None


def _keeps_three_axes(x: ir.Value) -> bool:
    """Whether the compiler leaves the tensor as it is. It gives most results a fourth axis."""
    node = x.producer()
    if is_op(node, "Concat") and node is not None:
        return any(map(_keeps_three_axes, operands(node)))
    if is_op(node, "Gather") and node is not None:
        return is_constant(node.inputs[0])
    return node is None and not is_constant(x)


@constraint("Conv", "MatMul", "Gemm")
def no_bare_column(node: ir.Node) -> str | None:
    """A dense layer reads [..., channels, 1] only from another layer, and with no Reshape."""
    x, *weights = sorted(operands(node), key=is_constant)
    if not all(map(is_constant, weights)):
        return None
    if is_op(node, "Conv") and (argument(node, "group") > 1 or max(shape(weights[0])[2:]) > 1):
        return None
    reshape = producer(x, *RESHAPES)
    x = x if reshape is None else operand(reshape)
    if rank(x) < 3 or shape(x)[-1] != 1 or shape(x)[-2] not in set(shape(weights[0])[:2]) - {1}:
        return None
    if reshape is not None and is_op(node, "Conv"):
        return "it reads one through a Reshape"
    return "it reads an input or an embedding" if rank(x) == 3 and _keeps_three_axes(x) else None


@constraint("Conv", reads_consumers=True)
def no_seeming_selection(node: ir.Node) -> str | None:
    """Between a Concat and a Conv, a 1x1 Conv whose filters each sum to 1 only picks channels."""
    if not producer(node.inputs[0], "Concat") or not all(map(is_constant, operands(node)[1:])):
        return None
    conv = Conv.of(node)
    if max(conv.kernel) > 1 or conv.bias().any() or not readers(node.outputs[0], "Conv", "Concat"):
        return None
    weight = conv.weight().reshape(conv.group, -1, conv.in_channels // conv.group)
    if not np.allclose(weight.sum(2), 1):
        return None
    if np.count_nonzero(weight) > conv.out_channels or weight.sum(1).max() > 1:
        return "it mixes or repeats channels"
    return None if conv.window == Window.plain(conv.kernel) else "it has strides or pads"


@rule(
    "Conv",
    "MatMul",
    "Gemm",
    mends=(no_bare_column, no_seeming_selection, no_bare_projections),
)
def copy_column(node: ir.Node, new: Builder) -> Replacement:
    """Give a dense layer a copy of its input, by a LeakyRelu of slope 1."""
    index = int(is_constant(node.inputs[0]))
    return new.like(node, {index: new.op("LeakyRelu", operand(node, index), alpha=1.0)})
