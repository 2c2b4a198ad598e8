import math

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

from npuopt.frontend.source import Source
from npuopt.irgraph.interval_bounds import Holds
from npuopt.irgraph.intervals import interval
from npuopt.irgraph.names import all_values
from npuopt.irgraph.shapes import refresh
from npuopt.irgraph.steps import mark_steps, rounding_matters
from npuopt.testing import ModelBuilder


def tensors(proto):
    graph = Source(proto).load().graph
    for node in graph:
        refresh(node)
    mark_steps(graph)
    return {value.name: value for value in all_values(graph)}


_UNARY = "Abs Neg Relu Floor Ceil Round Sign Sqrt Exp Log Sigmoid Tanh Softmax Softplus".split()
_BINARY = "Add Sub Mul Div Max Min".split()


@given(st.data(), st.sampled_from([np.uint8, np.int8, np.bool_]))
def test_every_tensor_stays_in_its_interval(data, kind):
    net = ModelBuilder()
    made = [net.op("Cast", net.input([16, 16], kind), to=1)]
    for op_type in data.draw(st.lists(st.sampled_from(_UNARY + _BINARY), min_size=4, max_size=8)):
        earlier = st.integers(0, len(made) - 1).map(made.__getitem__)
        other = [data.draw(earlier | st.sampled_from([-3.0, 0.1, 41.0]))] * (op_type in _BINARY)
        made.append(net.op(op_type, data.draw(earlier), *other))
    proto = net.finish(*made)

    x = np.arange(256).reshape(16, 16).astype(kind)
    results = ort.InferenceSession(proto.SerializeToString()).run(None, {"x0": x})

    known = tensors(proto)
    for index, result in enumerate(results):
        found, numbers = interval(known[f"y{index}"]), result[np.isfinite(result)].astype(float)
        slack = 1e-5 * (1 + np.abs(numbers))
        assert (numbers + slack >= found.low).all() and (numbers - slack <= found.high).all()
        assert not found.is_whole or (numbers == np.rint(numbers)).all()


@pytest.mark.parametrize(
    ("body", "bounds", "is_whole", "holds"),
    [
        ("a = ArgMax<axis=1>(x) y = Cast<to=1>(a)", (0, 7), True, Holds.FINITE),
        ("a = Sigmoid(x) y = Mul(a, k)", (0, 41), False, Holds.FINITE),
        ("a = Sigmoid(x) y = Log(a)", (-math.inf, 0), False, Holds.INFINITIES),
        ('y = Clip(x, "", k)', (-math.inf, 41), False, Holds.INFINITIES),
        ("y = Sqrt(x)", (0, math.inf), False, Holds.NAN),
        ("y = MatMul(x, w)", (-math.inf, math.inf), False, Holds.FINITE),
        ("a = Cast<to=2>(x) y = Add(a, a)", (0, 255), True, Holds.FINITE),  # It wraps.
    ],
)
def test_what_is_known(body, bounds, is_whole, holds):
    found = interval(tensors(model("float[1,8] x", body, 14, k=41.0, w=(8, 8)))["y"])

    assert ((found.low, found.high), found.is_whole, found.holds) == (bounds, is_whole, holds)


@pytest.mark.parametrize(
    ("body", "matters"),
    [
        ("t = Div(x, k) y = Floor(t)", True),
        ("t = Div(x, k) a = Add(t, k) y = Cast<to=7>(a)", True),
        ("t = Div(x, k) a = Log(t) y = Greater(a, k)", True),
        ("t = Div(x, k) y = Relu(t)", False),
        ("t = Div(x, k) a = MatMul(t, w) y = ArgMax(a)", False),
        ("a = MatMul(x, w) t = Div(a, k) y = Floor(t)", False),
        ("a = MatMul(x, w) b = Round(a) t = Div(b, k) y = Floor(t)", True),
    ],
)
def test_rounding_matters_between_exact_numbers_and_a_step(body, matters):
    known = tensors(model("float[1,8] x", body, k=41.0, w=(8, 8)))

    assert rounding_matters(known["t"]) is matters
