"""What holds of the whole pipeline, on random networks, for each family of chips."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from hypothesis import given

import npuopt
from npuopt.testing import assert_same_interface, assert_same_outputs, networks

FAMILIES = ["rk1808", "rk3588", "bm1684"]


@pytest.mark.parametrize("target", FAMILIES)
@given(networks())
def test_any_network(target, before):
    onnx.helper.set_model_props(before, {"names": "{0: '猫'}"})
    untouched = before.SerializeToString()

    result = npuopt.optimize(before, target)

    after, report = result.model, result.report
    assert before.SerializeToString() == untouched
    assert_same_interface(before, after)
    assert_same_outputs(before, after)
    assert [each for each in report.rewrites if each.verdict != "verified"] == []
    assert not [note for note in report.notes if "fault in npuopt" in note]
    # Every layer that the strategy draws has an exact form on every chip.
    assert report.blockers == []
    assert [each for each in npuopt.check(after, target) if each.blocks] == []
    again = npuopt.optimize(after, target)
    assert [each for each in again.report.rewrites if each.kept] == []
    assert npuopt.optimize(before, target).model.SerializeToString() == after.SerializeToString()


WRITE_DIGEST = """
import hashlib, sys, npuopt
from pathlib import Path
for path in sorted(Path().glob("*.onnx")):
    result = npuopt.optimize(path, "rk1808")
    written = result.model.SerializeToString() + result.report.to_json().encode()
    print(hashlib.sha256(written).hexdigest())
"""


def test_another_process_writes_the_same_bytes(tmp_path):
    drawn = []

    @given(networks(20))
    def collect(model):
        drawn.append(model)

    collect()
    for index, model in enumerate(sorted(drawn, key=lambda model: -len(model.graph.node))[:5]):
        onnx.save(model, Path(tmp_path, f"{index}.onnx"))
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", WRITE_DIGEST],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
        ).split()
        for seed in "12"
    )
    assert len(first) == 5
    assert first == second
