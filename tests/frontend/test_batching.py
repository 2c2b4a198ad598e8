import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from speech_models import parsed, recurrent, weights

import npuopt
from npuopt.driver.job import started
from npuopt.driver.options import Options
from npuopt.errors import InputError


def classifier(batch="N", flat=(-1, 12)):
    return parsed(
        f"""(float[{batch},3,2,2] x) => (float[{batch},5] y) {{
        r = Reshape(x, flat)  y = MatMul(r, W) }}""",
        flat=flat,
        W=weights(12, 5),
    )


@pytest.mark.parametrize(
    "model", [classifier(), classifier(1), classifier(1, (1, 12)), classifier(2, (2, 12))]
)
def test_each_row_of_the_batch_is_its_own_samples_result(model):
    x = weights(4, 3, 2, 2)
    result = npuopt.optimize(model, "bm1684", batch=4)

    [y] = onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, {"x": x})

    np.testing.assert_allclose(y, x.reshape(4, 12) @ weights(12, 5), atol=1e-5)
    assert result.report.exit_code == 0


def test_the_batch_is_found_by_its_name_and_a_setting_has_none():
    model = parsed(
        """(float[N,4] x, float[2,N,4] h, float[1] gain) => (float[2,N,4] y) {
        s = Add(x, h)  y = Mul(s, gain) }"""
    )
    inputs = npuopt.optimize(model, "rk3588", batch=3).report.after.inputs
    assert [list(sizes) for sizes in inputs.values()] == [[3, 4], [2, 3, 4], [1]]


def test_a_batch_holds_different_pictures(tmp_path):
    for level in range(6):
        Image.new("RGB", (2, 2), (level,) * 3).save(tmp_path / f"{level}.png")
    with started(classifier(), Options(batch=4, data=tmp_path)) as job:
        assert [x["x"][:, 0, 0, 0].tolist() for x in job.samples] == [[0, 1, 2, 3], [4, 5, 0, 1]]


def test_the_time_of_one_sample_is_printed(cli, tmp_path):
    onnx.save(classifier(), tmp_path / "m.onnx")
    assert "for each of 4 samples" in " ".join(cli("m.onnx -t bm1684 --batch 4")[1].split())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (parsed("(float[N,8] x) => (float[N,8] y) { y = Softmax<axis=0>(x) }"), {}, "own result"),
        (parsed("(float[N,8] x) => (float[1,1] y) { y = ReduceMax(x) }"), {}, "own result"),
        (classifier(), {"input_shapes": [2, 3, 2, 2]}, "contradicts"),
        (parsed("(float x) => (float y) { y = Relu(x) }"), {}, "needs a first input"),
        (recurrent(), {"state": "h=next"}, "one sequence at a time"),
    ],
)
def test_refusals_name_the_cause(model, options, message):
    with pytest.raises(InputError, match=message):
        npuopt.optimize(model, "bm1684", batch=4, **options)
