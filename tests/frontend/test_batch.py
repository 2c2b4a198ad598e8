import numpy as np
import pytest
from compiler_graphs import run

import npuopt
from npuopt.errors import InputError
from npuopt.testing import ModelBuilder


def vision_transformer(batch):
    """With the batch in a Resize, in Reshapes, among the heads, after the tokens and in a token."""
    net = ModelBuilder(17)
    x = net.op("Resize", net.input((batch, 4, 2, 3)), sizes=[batch, 4, 4, 3])
    tokens = net.op("Reshape", net.transpose(x, [0, 2, 3, 1]), [batch, -1, 4])
    first = net.op("Expand", net.weight(1, 1, 4), [batch, 1, 4])
    steps = net.op("Transpose", net.concat([first, tokens], 1), perm=[1, 0, 2])
    heads = net.op("Transpose", net.op("Reshape", steps, [13, batch, 2, 2]), perm=[1, 2, 0, 3])
    weights = net.op("Softmax", net.op("Reshape", heads, [batch * 2, 13, 2]), axis=1)
    return net.finish(net.op("Reshape", weights, [batch, -1]))


@pytest.mark.parametrize(("old", "new"), [(2, 1), (1, 3), (2, 5)])
def test_each_item_keeps_its_result(old, new):
    x = np.random.default_rng(0).standard_normal((new, 4, 2, 3), np.float32)

    result = npuopt.optimize(vision_transformer(old), "rk3588", input_shapes=[x.shape])

    wanted = run(vision_transformer(new), {"x0": x})["y0"]
    assert np.allclose(run(result.model, {"x0": x})["y0"], wanted, atol=1e-6)


def test_a_model_that_mixes_its_items_is_refused():
    net = ModelBuilder()
    rows = net.op("Reshape", net.input((2, 3, 4)), [2, 12])
    model = net.finish(net.op("Softmax", rows, axis=0))

    with pytest.raises(InputError, match="batch of 2 is built into"):
        npuopt.optimize(model, "rk3588", input_shapes=[(1, 3, 4)])
