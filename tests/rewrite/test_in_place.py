"""A rule that edits the graph itself goes round the check, so the run must stop."""

import numpy as np
import onnx_ir as ir
import pytest
from text_models import model

import npuopt
from npuopt import constant, producer

BEFORE = model(
    "float[1,3,4,4] x",
    "a = Conv(x, w) b = LeakyRelu<alpha=0.1>(a) c = Tanh(b) d = Identity(c) y = Clip(d, low, high)",
    w=(3, 3, 1, 1),
    low=0.0,
    high=0.5,
)


def far(clip):
    node = clip
    while node.op_type != "LeakyRelu":
        node = node.inputs[0].producer()
    return node


def weight(clip):
    return producer(far(clip).inputs[0], "Conv").inputs[1]


EDITS = {
    "its input": lambda n: n.replace_input_with(2, None),
    "a far operator": lambda n: setattr(far(n), "op_type", "Elu"),
    "a far attribute": lambda n: far(n).attributes.add(ir.AttrFloat32("alpha", 0.100001)),
    "a far edge": lambda n: far(n).replace_input_with(0, n.graph.inputs[0]),
    "a tensor": lambda n: setattr(weight(n), "const_value", ir.tensor(constant(weight(n)) * 2)),
    "an array": lambda n: np.copyto(constant(weight(n)), 1),
    "a shape": lambda n: setattr(far(n).outputs[0], "shape", ir.Shape([1, 3, 2, 8])),
    "a new node": lambda n: n.graph.node("Tanh_c").append(ir.node("Neg", n.inputs[:1], version=13)),
    "an output": lambda n: n.graph.outputs.append(far(n).outputs[0]),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("then_proposes", [False, True])
def test_an_edit_in_place_names_the_rule(edit, then_proposes):
    done = []

    @npuopt.rule("Clip")
    def meddle(node, new):
        if not done:
            done.append(EDITS[edit](node))
            return new.like(node) if then_proposes else None
        return None

    with pytest.raises(npuopt.InputError, match="meddle"):
        npuopt.optimize(BEFORE, npuopt.Target(name="takes anything"), rules=[meddle])
