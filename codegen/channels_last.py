"""Showing a compiler an NHWC picture as NCHW, so that its runtime takes the frame as it is.

Rockchip's runtimes take every map as NHWC, and hand it to the model as NCHW. A model that wants
NHWC would get a frame only after its user had shuffled it to [N, W, C, H].
"""

from __future__ import annotations

import onnx_ir as ir

from ..irgraph.edit import Splicer
from ..irgraph.names import origin
from ..irgraph.pictures import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, converts_type, turns_picture
from ..irgraph.query import (
    is_op,
    operand,
    operands,
    producer,
    scalar,
    shape,
    static_shape,
    use_count,
)
from ..irgraph.shapes import refresh


def put_channels_first(picture: ir.Value, new: Splicer) -> bool:
    """Make the input NCHW, if the graph begins by doing so. Returns whether it did."""
    forms = [picture]  # The picture in each of its types.
    for form in forms:
        for use in form.uses():
            refresh(use.node)
        forms += [use.node.outputs[0] for use in form.uses() if converts_type(use.node)]
    uses = [use for form in forms for use in form.uses() if not converts_type(use.node)]
    turning = [use.node for use in uses if turns_picture(use.node)]
    ends = (*forms, *(node.outputs[0] for node in turning))
    if not turning or any(value.is_graph_output() for value in ends):
        return False
    sizes = [shape(picture)[axis] for axis in TO_CHANNELS_FIRST]
    for form in forms:
        form.shape = ir.Shape(sizes)
    for node, index in uses:
        new.anchor, x = node, operand(node, index)
        if node in turning:
            new.editor.redirect(_past_same_rounding(node.outputs[0], x), x)
        else:
            node.replace_input_with(index, new.op("Transpose", x, perm=TO_CHANNELS_LAST))
    new.editor.remove_all_dead()
    return True


def keep_channel_first(output: ir.Value, new: Splicer) -> None:
    """Give a mask of [N, H, W, 1] as [N, 1, H, W]: the same bytes, and no Transpose on the CPU."""
    sizes, forms = static_shape(output) or (), [output]
    while (node := forms[-1].producer()) is not None and converts_type(node):
        forms.append(operand(node))
    is_mask = len(sizes) == 4 and sizes[3] == 1 and min(sizes[1:3]) > 1
    if not is_mask or not is_op(node, "Reshape") or any(use_count(x) > 1 for x in forms):
        return
    assert node is not None
    turned = [sizes[axis] for axis in TO_CHANNELS_FIRST]
    node.replace_input_with(1, target := new.constant(turned))
    new.editor.store([target], origin(node))
    for form in forms:
        form.shape = None if form.type is None else ir.Shape(turned)


def _past_same_rounding(turned: ir.Value, x: ir.Value) -> ir.Value:
    """`turned` after its Q/DQ pair, if `x` has been through the same one. Or else `turned`."""
    earlier, value = producer(x, "DequantizeLinear"), turned
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        nodes = [use.node for use in value.uses()]
        if earlier is None or len(nodes) != 1 or not is_op(nodes[0], op_type):
            return turned
        if [*map(scalar, operands(nodes[0])[1:])] != [*map(scalar, operands(earlier)[1:])]:
            return turned
        value = nodes[0].outputs[0]
    return turned if value.is_graph_output() else value
