from pathlib import Path

import numpy as np
import pytest

from npuopt.codegen import Build, Request
from npuopt.driver.steps.agreement import judge_by_quantized


@pytest.mark.parametrize(
    ("int8", "simulated", "verdict"),
    [
        (1.02, 1.03, "agrees"),
        (1.02, 1.08, "not checked"),
        (1.02, 1.3, "differs"),
        (2.0, 2.1, "not checked"),
    ],
)
def test_a_simulator_is_held_to_the_int8_models_own_noise(int8, simulated, verdict):
    floats, expected, found = ([{"y": np.float32([1, 2, 3]) * x}] for x in (1, int8, simulated))

    (check,) = judge_by_quantized(
        Build(Path(), outputs=found), Request(expected=expected), floats, ["y"]
    )

    assert check.verdict == verdict
