import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuopt
from npuopt.passes.restore.activations import restore_activation
from npuopt.testing import (
    ModelBuilder,
    assert_declines,
    assert_rewrites,
    assert_same_outputs,
    op_types,
)


def spellings(net, x, k):
    """By exporter and activation: the nodes that it should become, and how to spell it out."""
    op = net.op

    def relu6(v):
        return op("Min", op("Max", v, 0.0), 6.0)

    def above_zero():
        return op("Greater", x, 0.0)

    def erfc():
        return op("Sub", 1.0, op("Erf", op("Mul", op("Neg", x), math.sqrt(0.5))))

    return {
        "tensorflow prelu": (
            "PRelu",
            lambda: op(
                "Add", op("Relu", x), op("Mul", op("Mul", k, op("Sub", x, op("Abs", x))), 0.5)
            ),
        ),
        "keras prelu": (
            "PRelu",
            lambda: op("Add", op("Relu", x), op("Mul", -k, op("Relu", op("Neg", x)))),
        ),
        "flax prelu": ("PRelu", lambda: op("Where", above_zero(), x, op("Mul", k, x))),
        "paddle prelu": (
            "PRelu",
            lambda: op("Add", op("Max", x, 0.0), op("Mul", op("Min", x, 0.0), k)),
        ),
        "leaky relu": ("LeakyRelu", lambda: op("Max", x, op("Mul", x, 0.1))),
        "jax relu": ("Relu", lambda: op("Max", x, 0.0)),
        "jax relu6": ("Clip", lambda: relu6(x)),
        "hard sigmoid": (
            "HardSigmoid",
            lambda: op("Div", op("Clip", op("Add", x, 3.0), min=0.0, max=6.0), 6.0),
        ),
        "jax elu": (
            "Elu",
            lambda: op("Where", above_zero(), x, op("Sub", op("Exp", op("Min", x, 0.0)), 1.0)),
        ),
        "sigmoid": ("Sigmoid", lambda: op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1.0))),
        "swish": ("Sigmoid Mul", lambda: op("Div", x, op("Add", op("Exp", op("Neg", x)), 1.0))),
        "jax gelu": ("Div Erf Add Mul Mul", lambda: op("Mul", op("Mul", x, 0.5), erfc())),
    }


@pytest.mark.parametrize("name", spellings(ModelBuilder(), None, None))
@settings(max_examples=3)
@given(st.sampled_from([(2, 6), (1, 6, 5), (2, 6, 3, 4), (1, 6, 2, 3, 2)]), st.integers(11, 20))
def test_a_spelled_out_activation_is_restored(name, sizes, opset):
    net = ModelBuilder(opset)
    slopes = net.weight(6, *[1] * (len(sizes) - 2))
    wanted, build = spellings(net, net.input(sizes), slopes)[name]

    result = assert_rewrites(restore_activation, net.finish(build()))

    assert op_types(result.model) == wanted.split()


def prelu(net, x, slopes):
    return net.op("Add", net.op("Relu", x), net.op("Mul", net.op("Min", x, 0.0), slopes))


def test_near_misses_are_left():
    def with_notch(net, x):
        distance = net.op("Abs", net.op("Mul", net.op("Sub", x, 0.37), 1e4))
        return [net.op("Add", net.op("Relu", x), net.op("Relu", net.op("Sub", 1.0, distance)))]

    def with_shared_half(net, x):
        half = net.op("Relu", x)
        return [half, net.op("Add", half, net.op("Mul", net.op("Min", x, 0.0), 0.1))]

    for build in (
        with_notch,
        with_shared_half,
        lambda net, x: [net.op("Min", net.op("PRelu", x, net.weight(4, 1, 1)), 1e20)],
        lambda net, x: [prelu(net, x, net.weight(5))],
        lambda net, x: [net.op("Min", net.op("Tanh", net.op("Relu", x)), 0.5)],
        lambda net, x: [net.op("Floor", prelu(net, x, 0.1))],
    ):
        net = ModelBuilder()
        assert_declines(restore_activation, net.finish(*build(net, net.input((1, 4, 5, 5)))))


@pytest.mark.parametrize("chip", ["rk1808", "rk3588", "rv1106", "bm1684"])
def test_a_channels_last_prelu_between_convs_ends_as_one_node(chip):
    net = ModelBuilder()
    x = net.transpose(net.conv(net.input((1, 8, 6, 5)), net.weight(8, 8, 1, 1)), [0, 2, 3, 1])
    y = net.transpose(prelu(net, x, net.weight(8)), [0, 3, 1, 2])
    model = net.finish(net.conv(y, np.ones((4, 8, 1, 1), np.float32)))

    result = npuopt.optimize(model, chip)

    assert op_types(result.model) == ["Conv", "PRelu", "Conv"]
    assert_same_outputs(model, result.model)
