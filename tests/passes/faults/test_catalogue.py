"""Every fault is found, and the whole pipeline leaves a model that has none."""

import pytest
from fault_catalogue import CASES, FAULTS

import npuopt
from npuopt.frontend.source import Source
from npuopt.irgraph.shapes import refresh
from npuopt.rewrite.constraint import Severity
from npuopt.targets import get_target
from npuopt.testing import ModelBuilder, assert_same_outputs


def broken_limits(model, chip):
    graph, target = Source(model).load().graph, get_target(chip)
    for node in graph:
        refresh(node)
    return {found.constraint for node in graph for found in target.violations(node) if found.blocks}


@pytest.mark.parametrize(("name", "chip"), CASES)
def test_a_fault_is_found_and_mended(name, chip):
    fault = FAULTS[name]
    model = fault.model()

    result = npuopt.optimize(model, chip)

    assert fault.limit in broken_limits(model, chip)
    assert not broken_limits(result.model, chip)
    assert result.report.exit_code == 0
    assert_same_outputs(model, result.model)


@pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
def test_every_fault_has_a_model_and_names_its_release(chip):
    faults = [limit for limit in get_target(chip).limits if limit.severity is Severity.FAULT]
    shown = {fault.limit for fault in FAULTS.values() if chip in fault.chips}

    assert {limit.name for limit in faults} <= shown
    assert all("2.5.0" in limit.source or "1.30.2" in limit.source for limit in faults)


def test_pad_amounts_are_saved_as_a_list():
    net = ModelBuilder()
    model = net.finish(net.op("Pad", net.input((2, 3)), [1, 0, 2, 0]))

    (amounts,) = npuopt.optimize(model, "rk3588").model.graph.initializer

    assert (list(amounts.int64_data), amounts.raw_data) == ([1, 0, 2, 0], b"")
