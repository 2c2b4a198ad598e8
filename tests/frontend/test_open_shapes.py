import zipfile

import numpy as np
import pytest
from speech_models import encoder, parsed

import npuopt
from npuopt.errors import InputError


def shapes(model, data, **options):
    report = npuopt.optimize(model, "rk3588", data=data, **options).report
    return [list(sizes) for sizes in report.before.inputs.values()]


@pytest.mark.parametrize("stored", [(1, 64), (64,), (5, 64), (5, 1, 64)])
def test_an_open_length_is_that_of_the_arrays(tmp_path, stored):
    ones = np.ones(stored, np.int64)
    np.savez(tmp_path / "a.npz", attention_mask=ones, input_ids=ones)
    assert shapes(encoder(), tmp_path) == [[1, 64]] * 2


def test_samples_in_memory_and_a_given_batch(tmp_path):
    sample = {name: np.ones((2, 9), np.int64) for name in ("input_ids", "attention_mask")}
    assert shapes(encoder(), [{k: v[:1] for k, v in sample.items()}]) == [[1, 9]] * 2
    assert shapes(encoder(), [sample], input_shapes={"input_ids": [2, 9]}) == [[2, 9]] * 2


def test_arrays_of_another_layout_settle_nothing(tmp_path):
    model = parsed("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }")
    np.save(tmp_path / "a.npy", np.ones((2, 3, 6, 8), np.float32))
    assert shapes(model, tmp_path) == [[1, 3, 6, 8]]

    np.save(tmp_path / "a.npy", np.ones((2, 6, 8, 3), np.float32))
    with pytest.raises(InputError, match="--input-shape x:1,3,224,224"):
        shapes(model, tmp_path)


def test_token_ids_are_not_offered_the_size_of_a_picture():
    with pytest.raises(InputError, match="--input-shape input_ids:1,128"):
        shapes(encoder(), None)


def test_a_stack_past_the_limit_is_refused_by_its_header(tmp_path):
    model = parsed("(uint8[1,1] x) => (uint8[1,1] y) { y = Identity(x) }")
    np.savez_compressed(tmp_path / "long.npz", x=np.zeros((1_000_001, 1), np.uint8))
    with zipfile.ZipFile(tmp_path / "false.npz", "w") as archive, archive.open("x.npy", "w") as x:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 1)}
        np.lib.format.write_array_header_1_0(x, header)

    with pytest.raises(InputError, match=r"long\.npz stacks 1,000,001 samples"):
        shapes(model, tmp_path / "long.npz")
    with pytest.raises(InputError, match=r"false\.npz is truncated"):
        shapes(model, tmp_path / "false.npz")
