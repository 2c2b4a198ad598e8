"""--save-recipe and `npuopt build`."""

import hashlib
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import small_net

from npuopt.cli.flags import RECIPE_ROWS
from npuopt.cli.parser import make_parser, split_command
from npuopt.cli.recipe import read_recipe, recipe_text
from npuopt.driver.options import CompileOptions, Options, QuantizeOptions

PLAIN = 'version = 1\nmodel = "m.onnx"\ntarget = "rk3588"\n'


@pytest.fixture
def build(cli):
    onnx.save(small_net()[0], "m.onnx")

    def run(text, flags=""):
        Path("npuopt.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli(f"build {flags}")

    return run


def flags_of(text):
    Path("npuopt.toml").write_text(PLAIN + text, "utf-8")
    return read_recipe(Path("npuopt.toml"))[0].flags


def test_a_saved_recipe_repeats_the_run_in_a_moved_project(cli, monkeypatch):
    Path("project/recipes").mkdir(parents=True)
    model = small_net()[0]
    onnx.save(model, "project/m.onnx")
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    np.save("project/x.npy", np.random.default_rng(0).random((8, *shape), np.float32))
    flags = "--quantize int8 --data project/x.npy --mean -0.5 --std 2 -o project/out.onnx"
    code, _ = cli(f"project/m.onnx -t rk3588 {flags} --save-recipe project/recipes/r.toml")
    first = Path("project/out.int8.onnx").read_bytes()
    written = sorted(Path("project").glob("out.*"))
    for file in written:
        file.unlink()
    monkeypatch.chdir(Path("project").rename("moved") / "recipes")

    assert cli("build r.toml")[0] == code
    assert Path("../out.int8.onnx").read_bytes() == first
    assert [x.name for x in sorted(Path("..").glob("out.*"))] == [x.name for x in written]


@pytest.mark.parametrize("row", RECIPE_ROWS, ids=lambda row: row.flag)
def test_every_flag_comes_back_from_a_recipe(cli, row):
    value = "7.5" if row.name in ("mean", "std") else "7"
    once = f"{row.flag} {value}" if row.metavar else row.flag
    words = shlex.split(f"m.onnx -t rk3588 {once} {once if row.many else ''}")
    args = make_parser(None).parse_args(split_command(words)[1])
    Path("npuopt.toml").write_text(recipe_text(args, Path("npuopt.toml")))

    assert read_recipe(Path("npuopt.toml"))[0].flags == {row.name: getattr(args, row.name)}


def test_every_option_that_takes_a_path_is_known_as_one():
    classes = (Options, CompileOptions, QuantizeOptions)
    paths = {x.name for each in classes for x in fields(each) if "PathLike" in x.type}
    assert paths <= {row.name for row in RECIPE_ROWS if row.is_path}


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("mean = [1, 2.5, 3]", {"mean": "1,2.5,3"}),
        ('mean = "1, 2.5, 3"', {"mean": "1, 2.5, 3"}),
        ("Input_Shape = [1, 3, 8, 8]", {"input_shapes": ["1,3,8,8"]}),
        ("input-shape = { x = [1, 3], y = [] }", {"input_shapes": ["x=[1, 3]", "y=[]"]}),
        ('limit = { a = 3, b = "off" }', {"limits": ["a=3", "b=off"]}),
        ("size = [[1, 8], [1, 16]]", {"size": [["1,8"], ["1,16"]]}),
        ('size = [["x:1,8", "y:1,4"]]', {"size": [["x:1,8", "y:1,4"]]}),
        ('"--max-loss" = "2"', {"max_loss": 2.0}),
        ("max-loss = 0", {"max_loss": 0.0}),
        ("no-simulate = true\ncompile = false", {"simulate": False}),
    ],
)
def test_values_as_people_write_them(cli, text, flags):
    assert flags_of(text) == flags


def test_a_recipe_saved_by_notepad(build):
    assert build(PLAIN.replace("\n", "\r\n").encode("utf-8-sig"))[0] == 0


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (PLAIN + 'quantise = "int8"', "no key 'quantise'. Did you mean 'quantize'?"),
        (PLAIN + "data = photos", "line 4"),
        (PLAIN + 'data = "a\\tb"', "write / for"),
        (PLAIN + 'compile = "no"', "true or false"),
        (PLAIN + "cores = 1.5", "a whole number"),
        (PLAIN + "max_loss = 1\nmax-loss = 2", "given twice"),
        (PLAIN + "timeout = 5", "no use without --compile"),
        (PLAIN + 'output = "npuopt.toml"', "would be overwritten"),
        (PLAIN + 'models = ["n.onnx"]', "would not be built"),
        (PLAIN + "[[models]]\n[[models]]", "Two builds"),
        (PLAIN + 'sha256 = "00"', "not the recipe's model"),
        (PLAIN.replace("m.onnx", "n.onnx") + 'origin = "its maker"', "Get it from its maker"),
        (PLAIN.replace("1", "2"), "version 1, and not 2"),
        (PLAIN.encode("utf-16"), "Save it as UTF-8"),
        ('model = "m.onnx"', "names no chip"),
        ("", "names no model"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(build, text, said):
    code, printed = build(text)

    assert code == 2 and said in printed
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "npuopt.toml"]


def test_the_right_checksum_passes(build):
    digest = hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()
    assert build(f'{PLAIN}sha256 = "{digest.upper()}"')[0] == 0


@pytest.mark.parametrize(
    "line",
    ["trust-pickle = true", 'factory = "a:b"', 'source = "."', 'vendor-option = "a=b"'],
)
def test_a_recipe_alone_allows_no_code(build, line):
    code, said = build(PLAIN + line)
    assert code == 2 and "--allow-code" in said


def test_a_plugin_runs_only_once_the_command_line_allows_it(build):
    Path("mine.py").write_text("open('ran', 'w').close()")
    text = PLAIN + '[[models]]\n[[models]]\noutput = "b.onnx"\nplugin = "mine.py"'

    assert build(text)[0] == 2 and not Path("ran").exists()
    build(text, "--allow-code")
    assert Path("ran").exists()


def test_models_and_chips_end_in_a_table_and_a_failure_stops_no_other(build):
    text = 'models = ["gone.onnx", "m.onnx"]\ntarget = "rk3588, bm1684"\nreport = "r.json"'

    code, said = build(text)

    head, *rows = (line.split() for line in said.splitlines()[-5:])
    assert code == 2 and head[:2] == ["model", "chip"]
    assert [row[:4] for row in rows[:2]] == [
        ["gone.onnx", chip, "not", "built:"] for chip in ("rk3588", "bm1684")
    ]
    assert all(row[3] == "good" and row[-1] == "ms" for row in rows[2:])
    assert sorted(x.name for x in Path().glob("r.*")) == ["r.m.bm1684.json", "r.m.rk3588.json"]


def test_the_command_line_goes_before_the_recipe(build):
    assert build(PLAIN + 'report = "a.json"', "-t rv1126 --report b.json")[0] == 0
    assert {x.name for x in Path().iterdir()} == {
        "m.onnx",
        "m.rv1126.onnx",
        "b.json",
        "npuopt.toml",
    }


@pytest.mark.parametrize("text", ['[project]\nname = "x"', 'model = "a"\ntarget = ["a", "b"]'])
def test_saving_replaces_only_the_recipe_of_one_build(build, cli, text):
    Path("mine.toml").write_text(text)

    code, said = cli("m.onnx -t rk3588 --save-recipe mine.toml")

    assert code == 2 and "would be lost" in said and Path("mine.toml").read_text() == text


def test_each_recipe_of_the_zoo_is_whole_and_on_its_page(cli, tmp_path):
    root = Path(__file__).parents[2]
    files, page = (
        sorted(root.glob("examples/zoo/*.toml")),
        (root / "docs/zoo.md").read_text("utf-8"),
    )
    assert len(files) >= 12
    for file in files:
        (recipe,) = read_recipe(file)
        assert len(recipe.sha256) == 64 and recipe.licence and file.name in page

        code, said = cli(f"build {shutil.copy(file, tmp_path)} -t rk3588")
        assert code == 2 and f"Get it from {recipe.origin}" in said
