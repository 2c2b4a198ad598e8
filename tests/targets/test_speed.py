"""The speed passes, against the real compilers' estimates and simulators."""

import pytest
from compiler_graphs import error, normal, run
from speed_blocks import block
from text_models import model

import npuopt
from npuopt.codegen import Request

pytestmark = pytest.mark.vendor

FASTER = {
    "rk3588": ["stem", "patches", "dead taps", "causal block", "groups", "shuffles"],
    "bm1684": ["wide dilation", "mixed depthwise", "spp", "upsampling head", "odd attention"],
}
FASTER_IN_INT8 = {
    "rk3588": [
        *("stem", "detector head", "csp stage", "squeeze and excite", "unfolded patches"),
        *("wide kernel", "narrow depthwise", "odd attention", "class token"),
    ],
    "bm1684": ["shuffles", "detector head", "narrow depthwise", "squeeze and excite"],
}


def without_and_with(compiler, name, precision=None):
    """The estimate and the simulator's error, without the chip's preferred passes and with them."""
    before, sizes = block(name)
    feed, target = {"x0": normal(*sizes)}, compiler.target
    for skip in (list(target.preferences), []):
        request = Request(precision, [feed] if precision else (), feeds=[feed])
        build = compiler.build(npuopt.optimize(before, target, skip=skip).model, request=request)
        assert build.outputs, build.cause or build.not_simulated
        yield build.estimate, error(build.outputs[0]["y0"], run(before, feed)["y0"])


def speed_up(chip, before, after):
    engine = npuopt.get_target(chip).engine
    return before.microseconds(engine) / after.microseconds(engine)


@pytest.mark.parametrize(("chip", "name"), [(c, n) for c in FASTER for n in FASTER[c]])
def test_the_estimate_falls_and_the_result_stays(compiler_for, chip, name):
    (before, _), (after, deviation) = without_and_with(compiler_for(chip), name)

    assert speed_up(chip, before, after) > 1.1
    assert len(after.cpu_layers) <= len(before.cpu_layers)
    assert deviation < 0.003


@pytest.mark.parametrize("name", ["strided slice", "maximum", "uneven average", "space to depth"])
def test_a_layer_leaves_the_cpu(compiler_for, name):
    (before, _), (after, deviation) = without_and_with(compiler_for("rk3588"), name)

    assert (len(before.cpu_layers), len(after.cpu_layers)) == (1, 0)
    assert deviation < 0.003


@pytest.mark.parametrize(
    ("chip", "name"), [(chip, name) for chip, names in FASTER_IN_INT8.items() for name in names]
)
def test_int8_is_faster_and_no_less_exact(compiler_for, chip, name):
    (before, old_error), (after, new_error) = without_and_with(compiler_for(chip), name, "int8")

    assert speed_up(chip, before, after) > 1.05
    assert new_error < 1.1 * old_error


def test_attention_as_convs_is_still_right_in_int8(compiler_for):
    _, (_, deviation) = without_and_with(compiler_for("bm1684"), "odd attention", "int8")
    assert deviation < 0.04


def test_a_shared_weight_beside_a_numbered_one_compiles(compiler_for):
    body = "a = Conv(x, w) b = Relu(a) c = Conv(b, w) d = Relu(c) y = Conv(d, w_1)"
    before, compiler = (
        model("float[1,4,4,4] x", body, w=(4, 4, 1, 1), w_1=(2, 4, 1, 1)),
        compiler_for("bm1684"),
    )

    assert "cloneTensor" in compiler.build(before).cause
    assert compiler.build(npuopt.optimize(before, "bm1684").model).ok
