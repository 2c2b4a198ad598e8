import pytest
from fault_models import CAP, chain, conv, deconv, model_of, one, pool
from hypothesis import given
from hypothesis import strategies as st

import npuopt
from npuopt.passes.faults import caps, layers
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types

LOSE_THE_CAP = [
    pool("MaxPool", 2, 2),
    chain(pool("AveragePool", 2, 2), one("Relu")),
    one("GlobalAveragePool"),
    one("Resize", None, [1.0, 1.0, 2.0, 2.0], mode="nearest"),
    deconv(4),
    chain(one("MatMul", (6, 3)), one("Add", (3,))),
]


@given(builders(), st.sampled_from(LOSE_THE_CAP))
def test_a_cap_is_parted_from_a_layer_that_would_lose_it(net, layer):
    model = net.finish(CAP(net, layer(net, net.input((1, 16, 4, 6)))))

    result = assert_rewrites(layers.copy_curve_input, model, target="bm1684")

    assert op_types(result.model)[-2:] == ["LeakyRelu", "Clip"]


@pytest.mark.parametrize(
    "steps",
    [
        (conv, CAP),
        (CAP,),
        (pool("MaxPool", 2, 2), one("Clip", -1.0, 1.0)),
        (pool("MaxPool", 2, 2), one("Clip", 0.0)),
        (one("Resize", scales=[1, 1, 2, 2], mode="linear"), CAP),
    ],
)
def test_other_clips_get_no_copy(steps):
    assert_declines(layers.copy_curve_input, model_of(chain(*steps)), target="bm1684")


@given(builders(), st.sampled_from(["Mul", "Div"]), st.floats(0.125, 6, width=32), st.booleans())
def test_a_scale_moves_before_the_cap(net, op_type, number, is_reshaped):
    capped = CAP(net, conv(net, net.input((1, 3, 4, 5))))
    model = net.finish(
        net.op(op_type, net.reshape(capped, (8, 20)) if is_reshaped else capped, number)
    )

    result = assert_rewrites(caps.scale_before_cap, model, target="bm1684")

    assert op_types(result.model)[:3] == ["Conv", op_type, "Clip"]


@pytest.mark.parametrize(
    "steps",
    [
        (conv, CAP, one("Mul", -2.0)),
        (conv, CAP, one("Mul", (8, 1, 1))),
        (conv, CAP, lambda net, x: net.op("Div", 2.0, x)),
        (conv, one("Clip", -1.0, 1.0), one("Mul", 2.0)),
        (conv, CAP, lambda net, x: net.op("Add", x, net.op("Mul", x, 2.0))),
        (one("Sin"), CAP, one("Mul", 2.0)),
    ],
)
def test_other_scales_stay_after_the_clip(steps):
    assert_declines(caps.scale_before_cap, model_of(chain(*steps)), target="bm1684")


@pytest.mark.parametrize(("low", "stays"), [(0.0, False), (-1.0, True)])
def test_a_relu_after_a_cap_goes(low, stays):
    model = model_of(chain(conv, one("Clip", low, 6.0), one("Relu")))

    assert (
        "Relu" in op_types(npuopt.optimize(model, "bm1684", skip=["restore-layers"]).model)
    ) == stays
