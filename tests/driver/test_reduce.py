"""`reduce`: the search on its own, and known faults recovered through the real compilers."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import between_convs, conv, model_of, node, normal, run, small_net
from hypothesis import given
from hypothesis import strategies as st

import npuopt
from npuopt.cli.main import main
from npuopt.driver.budget import Budget, OutOfTime
from npuopt.driver.reducer.cases import Cases
from npuopt.driver.reducer.shrink import shrink
from npuopt.frontend.source import Source
from npuopt.irgraph.store import to_proto
from npuopt.targets import locate


def network(fault, weights=None, blocks=3):
    """Residual blocks, with `fault` between two of them. It reads "a" and writes "b"."""
    nodes, weights, x = [], dict(weights or {}), "x"
    for index in range(blocks):
        y = {blocks // 2: "a", blocks - 1: "y"}.get(index, f"sum{index}")
        weights[f"w{index}"] = normal(8, 8, 1, 1, seed=index) / 3
        nodes += [
            conv(x, f"w{index}", f"conv{index}"),
            node("Relu", [f"conv{index}"], [f"relu{index}"]),
            node("Add", [x, f"relu{index}"], [y]),
            *fault * (y == "a"),
        ]
        x = "b" if y == "a" else y
    return model_of(nodes, {"x": normal(1, 8, 8, 8)}, ["y"], weights)


def cubic_network():
    resize = node("Resize", ["a", "", "scales"], ["b"], "cubic", mode="cubic")
    return network([resize], {"scales": np.float32([1, 1, 2, 2])})


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(model, *flags):
        onnx.save(model, "m.onnx")
        return main(["reduce", "m.onnx", *flags]), "".join(capsys.readouterr())

    return call


@given(st.data())
def test_shrinking_ends_at_just_the_items_that_matter(data):
    items = range(data.draw(st.integers(1, 200)))
    needed = data.draw(st.sets(st.sampled_from(items), min_size=1, max_size=4))
    asked = []

    def fails(part):
        asked.append(tuple(part))
        return needed.issubset(part)

    assert shrink(items, fails) == sorted(needed)
    assert len(set(asked)) == len(asked)


def test_a_pair_among_a_thousand_takes_few_questions():
    for first in range(0, 999, 37):
        asked = []
        shrink(range(1000), lambda part, i=first, a=asked: a.append(part) or {i, i + 1} <= {*part})
        assert len(asked) < 40 and sum(map(len, asked)) < 5 * 1000


def test_a_case_gets_the_inputs_that_its_nodes_have_in_the_whole():
    model, feeds = small_net()
    model.graph.node[2].doc_string = "/home/someone/model.py:12"
    cases = Cases(Source(model).load(), feeds)
    case = cases.of(cases.nodes[2:])
    proto = to_proto(case.model)

    onnx.checker.check_model(proto, full_check=True)
    np.testing.assert_allclose(run(proto, case.sample)["y"], run(model, feeds)["y"], atol=1e-6)
    assert b"someone" not in proto.SerializeToString() and len(proto.graph.initializer) == 1


def test_random_weights_keep_no_trained_number_and_every_setting():
    middle = [
        node("Resize", ["a", "", "scales"], ["big"]),
        node("Pow", ["big", "three"], ["cubed"]),
        node("Div", ["cubed", "spread"], ["b"]),
    ]
    spread = abs(normal(16, 1, 1)) + 0.1
    settings = {"scales": np.float32([1, 1, 2, 2]), "three": np.float32(3)}
    model, feeds = between_convs(middle, settings | {"spread": spread})
    cases = Cases(Source(model).load(), feeds)
    real = cases.of(cases.nodes)

    made_up = real.with_random_weights(and_inputs=True)
    old, new = (
        {name: value.const_value.numpy() for name, value in case.model.graph.initializers.items()}
        for case in (real, made_up)
    )
    assert {name for name in old if np.array_equal(old[name], new[name])} == set(settings)
    assert np.array_equal(old["spread"], spread) and new["spread"].min() > 0
    assert abs(np.corrcoef(old["w1"].ravel(), new["w1"].ravel())[0, 1]) < 0.3
    assert abs(np.corrcoef(made_up.sample["x"].ravel(), feeds["x"].ravel())[0, 1]) < 0.3


@pytest.mark.parametrize(
    ("flags", "code", "cure"),
    [
        (["--budget", "0"], 2, "--budget takes a number"),
        (["--quantize", "fp32"], 2, "no fp32 mode"),
        (["--skip", "nothing"], 2, "no pass 'nothing'"),
        (["-o", "m.onnx"], 2, "is an input"),
        (["-o", "m.build"], 2, "-o names the ONNX file"),
        ([], 4, "toolchain install"),
    ],
)
def test_a_bad_call_gets_one_message(cli, monkeypatch, tmp_path, flags, code, cure):
    monkeypatch.setenv("NPUOPT_CACHE", str(tmp_path / "empty"))
    monkeypatch.delenv("NPUOPT_RKNN2_PYTHON", raising=False)
    result, said = cli(small_net()[0], "-t", "rk3588", *flags)
    assert result == code and cure in said
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.vendor
def test_a_crash_is_recovered_and_its_folder_repeats_it(cli, installed):
    installed("rk3588")
    code, said = cli(cubic_network(), "-t", "rk3588", "--skip", "lower-data-movement")

    assert code == 0 and "Resize  cubic" in said and "weights and float inputs are random" in said
    assert [each.op_type for each in onnx.load("m.rk3588.reduced.onnx").graph.node] == ["Resize"]
    folder = Path("m.rk3588.reduced.build")
    assert "Resize  cubic" in (folder / "README.txt").read_text()
    again = subprocess.run([locate("rknn2"), folder / "build.py"], capture_output=True)
    assert again.returncode < 0, "it should die of a signal, as it did for npuopt"


@pytest.mark.vendor
def test_a_wrong_result_is_recovered(installed):
    model = network([node("Elu", ["a"], ["b"], "soft", alpha=0.5)], blocks=3)
    found = npuopt.reduce(model, installed("bm1684"), skip=["lower-activations"])

    assert (found.nodes, found.minimal, found.nodes_before) == ([("soft", "Elu")], True, 10)
    assert "simulator disagrees" in found.cause and found.random_weights


@pytest.mark.vendor
def test_with_its_workaround_there_is_nothing_to_reduce(cli, installed):
    installed("rk3588")
    code, said = cli(cubic_network(), "-t", "rk3588")
    assert code == 1 and "Nothing to reduce" in said and "simulator agrees" in said
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


@pytest.mark.vendor
def test_when_the_budget_ends_the_smallest_failure_so_far_is_kept(installed, monkeypatch):
    turns = iter([60.0] * 3)

    def left(budget, reserve=0):
        if seconds := next(turns, None):
            return seconds
        raise OutOfTime

    monkeypatch.setattr(Budget, "left", left)
    found = npuopt.reduce(cubic_network(), installed("rk3588"), skip=["lower-data-movement"])
    assert ("cubic", "Resize") in found.nodes and 1 < len(found.nodes) < found.nodes_before
    assert not found.minimal and not found.random_weights

    with pytest.raises(npuopt.ToolchainError, match="Raise --budget"):
        npuopt.reduce(cubic_network(), "rk3588")
