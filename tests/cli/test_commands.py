"""Every command and flag, as a user types it."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from text_models import model, opset_of

import npuopt
from npuopt.passes.catalog import PASSES
from npuopt.targets import BUILT_IN
from npuopt.testing import assert_same_outputs, op_types

HEAD = """[stem] a = Conv(x, w) [norm] b = BatchNormalization(a, c, c, c, c) r = Relu(b)
    [wide] d = Conv<group=4>(r, k)
    [size] s = Shape<end=1>(d) t = Concat<axis=0>(s, rest) f = Reshape(d, t)
    [fc] g = Gemm(f, m) y = BatchNormalization(g, c, c, c, c)"""
WEIGHTS = {"w": (4, 3, 1, 1), "c": (4,), "k": (4, 1, 9, 9), "m": (16, 4), "rest": [-1]}
PLUGIN = '''
import npuopt

@npuopt.rule("Relu", mends="operator")
def relu_as_clip(node, new):
    """Write Relu as Clip."""
    return new.op("Clip", node.inputs[0], min=0.0)

@npuopt.constraint("Conv", advice="Use fewer filters.")
def max_filters(node, limit):
    """A Conv has at most {limit} filters."""
    count = npuopt.Conv.of(node).out_channels
    return f"it has {count}" if count > limit else None

mychip = npuopt.get_target("rk1808").derive(
    "mychip", without=["Relu"], add=[max_filters.at(64, source="its data sheet")]
)
'''


def head(**changes):
    return model("float[N,3,10,10] x", HEAD, 20, "float[N,4] y", **WEIGHTS | changes)


@pytest.fixture(autouse=True)
def files(cli):
    onnx.save(head(), "face.onnx")
    Path("targets.py").write_text(PLUGIN)


def widest_kernel(path):
    return max(size for tensor in onnx.load(path).graph.initializer for size in tensor.dims[2:])


def test_the_main_call_runs_the_four_passes_and_fits_a_screen(cli):
    code, text = cli("face.onnx -t rk1808 -v")

    after = onnx.load("face.rk1808.onnx")
    assert code == 0
    assert (opset_of(after), after.ir_version) == (11, 6)
    assert not {"BatchNormalization", "Gemm", "Shape"} & set(op_types(after))
    assert widest_kernel("face.rk1808.onnx") <= 8
    assert_same_outputs(head(), after)
    for name in ("fold-constants", "fold-batchnorm", "gemm-to-conv", "split-kernels"):
        assert re.search(rf"{name} +\d+ +[\d.e-]+", text)
    for line in ("BatchNormalization 2 -> 0", "batch of x was set to 1", "Legal for rk1808"):
        assert line in text
    assert len(text.splitlines()) <= 24
    assert "\x1b" not in text


def test_check_names_each_node_and_its_rule_and_writes_nothing(cli):
    before = set(Path().iterdir())
    code, text = cli("check face.onnx -t rk1808")
    assert code == 1
    assert re.search(r"wide \(Conv\): refused: its kernel is 9x9.*\n +Fixed by split-kernels", text)
    assert re.search(r"size \(Shape\).*\n +Fixed by fold-constants \(fold_shape\)", text)
    assert re.search(r"opset 20.*\n +Fixed by convert-opset", text)
    assert set(Path().iterdir()) == before

    cli("face.onnx -t rk1808")
    assert cli("check face.rk1808.onnx -t rk1808") == (0, "rk1808 takes this model as it is.\n")


def test_what_no_rule_mends_is_exit_1_with_its_name(cli):
    onnx.save(model("float[2,3] x", "[pick] y = NonZero(x)"), "m.onnx")
    for command in ("m.onnx -t rk3588", "check m.onnx -t rk3588"):
        code, text = cli(command)
        assert code == 1
        assert "pick (NonZero)" in text
    assert "No rule fixes it" in text
    assert op_types(onnx.load("m.rk3588.onnx")) == ["NonZero"]


def test_a_node_on_the_cpu_is_only_a_warning(cli):
    onnx.save(model("float[2,3] x", "[wave] y = Sin(x)"), "m.onnx")
    code, text = cli("m.onnx -t rk3588")
    assert code == 0
    assert "runs on the CPU: wave" in text


def test_compare_says_where_two_models_part(cli):
    cli("face.onnx -t rk1808 --input-shape 2,3,10,10")
    onnx.save(head(k=np.ones((4, 1, 9, 9), np.float32)), "other.onnx")
    onnx.save(model("float[1,3] x", "y = Relu(x)"), "tiny.onnx")

    assert cli("compare face.onnx face.rk1808.onnx")[0] == 0
    code, text = cli("compare face.onnx other.onnx")
    assert code == 3
    assert "is d, from wide (Conv)" in text
    code, text = cli("compare face.onnx tiny.onnx")
    assert code == 3
    assert "the inputs differ" in text
    assert cli("compare face.onnx none.onnx")[0] == 2


def test_targets_lists_every_chip_and_each_limit_with_its_source(cli):
    assert {line.split()[0] for line in cli("targets")[1].splitlines()[1:]} == {
        target.name for target in BUILT_IN
    }
    code, text = cli("targets RK3588")
    assert code == 0
    assert all(limit.source in text for limit in npuopt.get_target("rk3588").limits)
    assert cli("targets rk3858")[0] == 2


def test_passes_lists_every_rule(cli):
    code, text = cli("passes")
    assert code == 0
    assert all(rule.name in text and rule.summary in text for p in PASSES for rule in p.rules)


@pytest.mark.parametrize(
    ("name", "left", "code"),
    [
        ("fold-batchnorm", "BatchNormalization", 0),
        ("gemm_to_conv", "Gemm", 0),
        ("convert-opset", "Conv", 1),
        ("split-kernels", "Conv", 1),
    ],
)
def test_skip(cli, name, left, code):
    assert cli(f"face.onnx -t rk1808 -o out.onnx --skip {name}")[0] == code
    assert left in op_types(onnx.load("out.onnx"))


@pytest.mark.parametrize(("value", "widest"), [("3", 3), ("31", 9), ("off", 9)])
def test_limit(cli, value, widest):
    assert cli(f"face.onnx -t rk3588 -o out.onnx --limit max_depthwise_kernel={value}")[0] == 0
    assert widest_kernel("out.onnx") == widest


def test_outputs_cuts_the_graph(cli):
    assert cli("face.onnx -t rk1808 -o out.onnx --outputs r,a")[0] == 0
    after = onnx.load("out.onnx")
    assert [value.name for value in after.graph.output] == ["r", "a"]
    assert op_types(after) == ["Conv", "BatchNormalization", "Relu"]


def test_input_value_settles_a_branch(cli):
    body = """fast = Equal(rate, high) y = If(fast) <
        then_branch = a () => (float[2] p) { p = Relu(x) },
        else_branch = b () => (float[2] p) { p = Tanh(x) }>"""
    onnx.save(model("float[2] x, int64 rate", body, high=16000), "m.onnx")
    code, text = cli("m.onnx -t rk1808")
    assert code == 1
    assert "--input-value" in text

    assert cli("m.onnx -t rk1808 --input-value rate:8000")[0] == 0
    after = onnx.load("m.rk1808.onnx")
    assert (op_types(after), len(after.graph.input)) == (["Tanh"], 1)
    assert cli("compare m.onnx m.rk1808.onnx --input-value rate:8000")[0] == 0


def test_data_is_what_the_whole_model_is_checked_on(cli):
    """These two differ only above 100, which random inputs never reach."""
    onnx.save(model("float[1,3] x", "y = Relu(x)"), "a.onnx")
    onnx.save(model("float[1,3] x", "y = Clip(x, low, high)", low=0.0, high=100.0), "b.onnx")
    np.save("x.npy", np.full((3, 3), 255, np.float32))
    assert cli("compare a.onnx b.onnx")[0] == 0
    assert cli("compare a.onnx b.onnx --data x.npy")[0] == 3
    assert "on 3 of your samples" in cli("a.onnx -t rk1808 --data x.npy")[1]


def test_simplify_is_one_more_checked_pass(cli):
    assert cli("face.onnx -t rk1808 --simplify --report r.json")[0] == 0
    first = npuopt.Report.load("r.json").rewrites[0]
    assert (first.rule, first.verdict, first.kept) == ("onnx-simplifier", "verified", True)


def test_a_wrong_result_of_the_simplifier_is_dropped(cli, monkeypatch):
    onnx.save(head(m=np.eye(16, 4, dtype=np.float32)), "wrong.onnx")
    script = f"import shutil, sys; shutil.copy({str(Path('wrong.onnx').resolve())!r}, sys.argv[2])"
    monkeypatch.setattr("npuopt.driver.steps.simplifying._SCRIPT", script)
    code, text = cli("face.onnx -t rk1808 --simplify")
    assert code == 0
    assert "onnx-simplifier's result was dropped" in text
    assert_same_outputs(head(), onnx.load("face.rk1808.onnx"))


@pytest.mark.parametrize("plugin", ["targets.py", "targets"])
def test_a_plugin_adds_a_rule_and_a_target(cli, plugin, monkeypatch):
    monkeypatch.delitem(sys.modules, "targets", raising=False)
    command = f"face.onnx -t mychip --plugin {plugin}"
    assert cli(command)[0] == 0
    assert "Relu" not in op_types(onnx.load("face.mychip.onnx"))
    code, text = cli(f"{command} --limit max_filters=3")
    assert code == 1
    assert "at most 3 filters" in text
    assert "its data sheet" in cli(f"targets mychip --plugin {plugin}")[1]
    assert "Write Relu as Clip." in cli(f"passes --plugin {plugin}")[1]


@pytest.mark.parametrize(
    ("flags", "plugin", "says"),
    [
        ("--plugin none.py", "", "does not exist"),
        ("--plugin p.py", "", "defines no rule"),
        ("--plugin p.py", "def (", "SyntaxError"),
        ("--plugin p.py", "import sys; sys.exit(0)", "did not load"),
        ("--plugin p.py", "import npuopt\nr = npuopt.rule('Relu')(lambda n, new: 1 / 0)", "p.py:2"),
        ("--plugin p.py", "import npuopt\nr = npuopt.rule('Relu')(lambda n, new: 'x')", "returns"),
        ("--plugin p.py -t mychip", PLUGIN.replace("> limit", "> limits"), "p.py:13"),
        ("--limit max_depthwise_kernal=9", "", "Did you mean 'max_depthwise_kernel'"),
        ("--limit max_depthwise_kernel=0", "", "at least 1"),
        ("--limit max_depthwise_kernel", "", "NAME=NUMBER"),
        ("--outputs stem", "", "It gives: a"),
        ("--outputs nothing", "", "no computed tensor"),
        ("--report r.txt", "", ".json or an .html"),
        ("--quantize fp16", "", "Add --compile"),
    ],
)
def test_a_bad_flag_is_one_line(cli, flags, plugin, says):
    Path("p.py").write_text(plugin)
    code, text = cli(f"face.onnx -t rk1808 {flags}")
    assert (code, len(text.splitlines())) == (2, 1)
    assert says in text
    assert not list(Path().glob("face.*.onnx"))


def test_the_json_report_reads_back(cli):
    cli("face.onnx -t rk1808 --report r.json")
    report = npuopt.Report.load("r.json")
    assert report.to_json() == Path("r.json").read_text()
    assert json.loads(report.to_json())["exit_code"] == report.exit_code == 0
    assert {"norm", "wide", "fc"} <= {rewrite.node for rewrite in report.rewrites}


@pytest.mark.parametrize("command", ["m.onnx -t rk1808", "check m.onnx -t rk1808"])
def test_names_stay_text_in_the_terminal(cli, command):
    before = model("float[2,3] x", "y = NonZero(x)")
    before.graph.node[0].name = "\x1b[2J[/bold]:smile:\nLegal"
    onnx.save(before, "m.onnx")
    text = cli(command)[1]
    assert r"\x1b[2J[/bold]:smile:\nLegal" in text
    assert "\x1b" not in text


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "npuopt", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "rich", "networkx", "onnxsim"}
    assert "exit codes" in done.stdout


def test_a_terminal_shows_progress():
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "npuopt", "face.onnx", "-t", "rk1808"]
    environment = os.environ | {"TERM": "xterm"}
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert child.returncode == 0
    assert "━" in shown.decode()
    assert b"Legal for rk1808" in shown


def test_compare_takes_only_the_keywords_that_it_uses():
    same = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> g (float x) => (float y) { y = Relu(x) }'
    )
    with pytest.raises(TypeError, match="skip"):
        npuopt.compare(same, same, skip=["nonsense"], tune=True)
    with pytest.raises(npuopt.InputError, match="max_stride"):
        npuopt.compare(same, same, limits={"max_stride": 3})
