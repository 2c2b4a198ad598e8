import numpy as np
import onnxruntime
import pytest
from speech_models import parsed, weights

from npuopt.codegen import Request
from npuopt.frontend.source import Source
from npuopt.irgraph.store import to_proto
from npuopt.quantize.weights_only import round_compensated, round_to_nearest, short_layers
from npuopt.rewrite.progress import silent
from npuopt.targets import get_target

MODES = [("bm1684x", "w8f16"), ("bm1688", "w4f16"), ("rk3576", "w4a16"), ("rv1126b", "w4a16")]


def layers():
    """Widths that groups divide and do not, a group with no negative weight, and Convs."""
    first = weights(128, 128)
    first[:64, 0] = np.abs(first[:64, 0]) + 0.1
    return parsed(
        """(float[1,16,128] x) => (float[1,16,64] y, float[1,32,2,2] z) {
        a = MatMul(x, A)  b = Relu(a)  c = MatMul(b, B)  d = Tanh(c)  y = MatMul(d, C)
        m = Reshape(x, map)  n = Conv(m, P)  o = Tanh(n)  z = Conv(o, K) }""",
        A=first,
        B=weights(128, 72),
        C=weights(72, 64),
        P=weights(128, 32).T.reshape(32, 128, 1, 1),
        K=weights(288, 32).T.reshape(32, 32, 3, 3),
        map=[1, 128, 4, 4],
    )


def samples(count, seed):
    """Their channels are correlated, as a network's are."""
    sources = np.random.default_rng(seed).standard_normal((count, 1, 16, 12), np.float32)
    return [{"x": each @ weights(12, 128)} for each in sources]


def rounded(chip, precision, *, compensates=True):
    model, form = Source(layers()).load(), get_target(chip).short_weights[precision]
    if compensates:
        round_compensated(model.graph, form, samples(48, 0), silent)
    else:
        round_to_nearest(model.graph, form)
    return model, form


def results(proto, sample):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, sample)


@pytest.mark.parametrize(("chip", "precision"), MODES[:3])
def test_compensation_beats_plain_rounding_on_unseen_samples(chip, precision):
    [sample] = samples(1, 1)
    exact = results(layers(), sample)[0]
    models = (to_proto(rounded(chip, precision, compensates=x)[0]) for x in (False, True))
    plain, compensated = (np.std(results(model, sample)[0] - exact) for model in models)
    assert 0 < compensated < 0.7 * plain


@pytest.mark.parametrize(("chip", "precision"), MODES[:3])
def test_rounding_again_changes_nothing(chip, precision):
    model, form = rounded(chip, precision)
    before = [layer.weights.matrix for layer in short_layers(model.graph, form)]

    round_to_nearest(model.graph, form)

    assert len(before) == (5 if precision == "w4a16" else 2)
    for old, layer in zip(before, short_layers(model.graph, form)):
        np.testing.assert_allclose(layer.weights.matrix, old, atol=1e-6)
        assert len(np.unique(old[0, 1, : form.group])) <= 2**form.bits


@pytest.mark.vendor
@pytest.mark.parametrize(("chip", "precision"), MODES[1:3])
def test_the_compiler_shortens_plain_weights_and_keeps_ours(compiler_for, chip, precision):
    [sample], ours = samples(1, 1), to_proto(rounded(chip, precision)[0])

    def error(model):
        build = compiler_for(chip).build(model, request=Request(precision, feeds=[sample]))
        assert build.ok, build.cause
        pairs = zip(build.outputs[0].values(), results(model, sample))
        return max(np.std(got - want) / np.std(want) for got, want in pairs)

    assert error(ours) < 0.003 and error(layers()) > 0.03
