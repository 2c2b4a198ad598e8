import pytest
from fault_models import anchor_head, anchor_heads
from hypothesis import given
from hypothesis import strategies as st
from legalizing import leaves, mends

from npuopt import get_target
from npuopt.passes.faults.ranks import end_with_a_layer
from npuopt.testing import ModelBuilder, builders, op_types

SMALL = get_target("rv1106").with_limits({"max_bare_anchors": 70})


@given(builders(), st.sampled_from([8, 12]), st.sampled_from([4, 8]))
def test_joined_heads_end_with_a_layer(net, height, width):
    heads = net.finish(anchor_heads(net, net.input((1, 4, height, width))))

    assert op_types(mends(end_with_a_layer, heads, SMALL))[-2:] == ["Concat", "LeakyRelu"]


NEAR_MISSES = {
    "few anchors": lambda net: anchor_heads(net, net.input((1, 4, 4, 4))),
    "no output": lambda net: net.op("Tanh", anchor_heads(net, net.input((1, 4, 8, 8)))),
    "another part": lambda net: net.concat(
        [anchor_head(net, net.input((1, 4, 8, 8))), net.input((1, 9, 6))], 1
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_concats_stay(name):
    net = ModelBuilder()
    leaves(end_with_a_layer, net.finish(NEAR_MISSES[name](net)), target=SMALL)
