import pytest
from fault_models import chain, conv, correlate, model_of, one
from hypothesis import given
from hypothesis import strategies as st

from npuopt.passes.faults import computed_weights as rules
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types

FEW = st.integers(1, 3)


def add_computed_conv(net, group=1, channels=2, size=1, axes=2):
    x = net.input((2, group * channels, *[5] * axes))
    weight = net.input((2 * group, channels, *[size] * axes))
    how = {"group": group, "pads": [1, 0] * axes, "strides": [2] * axes, "dilations": [2] * axes}
    return net.op("Conv", x, weight, net.weight(2 * group), **how)


@given(builders(), FEW, FEW, FEW, st.integers(1, 2))
def test_a_computed_kernel_becomes_a_matmul(net, group, channels, size, axes):
    model = net.finish(add_computed_conv(net, group, channels, size, axes))

    result = assert_rewrites(rules.multiply_by_computed_kernel, model, target="bm1684")

    assert "Conv" not in op_types(result.model)


@given(builders(), st.sampled_from([one("Mul", 0.3), one("Div", 3.0), one("Neg")]), st.booleans())
def test_a_scale_moves_to_the_weights(net, scaling, is_moved):
    y = add_computed_conv(net)
    y = net.op("Flatten", net.transpose(y, [0, 2, 3, 1])) if is_moved else y

    model = net.finish(scaling(net, y))
    result = assert_rewrites(rules.scale_computed_weights, model, target="bm1684")

    assert op_types(result.model)[-1] == ("Flatten" if is_moved else "Conv")


@given(builders(), FEW, st.booleans())
def test_two_convs_are_parted(net, group, is_first):
    if is_first:
        y = conv(net, add_computed_conv(net, group))
    else:
        y = net.op("Conv", conv(net, net.input((1, 2, 3, 3))), net.input((group, 8, 1, 1)))
    model = net.finish(y)

    result = assert_rewrites(rules.part_two_convs, model, target="bm1684")

    assert op_types(result.model) == ["Conv", "LeakyRelu", "Conv"]


@pytest.mark.parametrize(
    ("rule", "layers", "reason"),
    [
        (rules.multiply_by_computed_kernel, one("Conv", (4, 16, 3, 3)), None),
        (rules.part_two_convs, chain(conv, conv), None),
        (rules.scale_computed_weights, chain(conv, one("Mul", 2.0)), None),
        (rules.scale_computed_weights, chain(correlate(16, 1), one("Mul", (4, 1, 1))), None),
        (rules.scale_computed_weights, chain(correlate(2, 1), one("Mul", (1,) * 5)), "broadcasts"),
    ],
)
def test_near_misses(rule, layers, reason):
    assert_declines(rule, model_of(layers), reason, target="bm1684")
