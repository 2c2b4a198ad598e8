"""Each known fault, against the real compiler and its simulator."""

import pytest
from fault_catalogue import CASES, FAULTS
from fault_trials import is_right, simulated_error

import npuopt

pytestmark = pytest.mark.vendor

# The first three never end. The last is right or wrong by the toolkit's own onnxruntime.
NOT_SHOWN = (
    "shared silu gate",
    "dense layer on a column",
    "reshaped column",
    "overhanging average",
)
# bench/known_faults.py shows all of them.
SHOWN_ON_BM1684 = ("hard sigmoid without alpha", "reshaped bias", "bare norm of a map")


@pytest.mark.parametrize(("name", "chip"), CASES)
def test_the_simulator_agrees_after_npuopt(compiler_for, name, chip):
    compiler, fault = compiler_for(chip), FAULTS[name]

    found = simulated_error(compiler, fault, npuopt.optimize(fault.model(), chip).model)

    assert is_right(found, fault), found


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        (name, chip)
        for name, chip in CASES
        if (name in SHOWN_ON_BM1684 if chip == "bm1684" else name not in NOT_SHOWN)
    ],
)
def test_the_fault_is_real(compiler_for, name, chip):
    compiler, fault = compiler_for(chip), FAULTS[name]

    assert not is_right(simulated_error(compiler, fault, fault.as_exported()), fault)
