"""An unchanged run comes from the cache, and no other does."""

import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import small_net

from npuopt.cli import earlier_runs
from npuopt.codegen import Environment
from npuopt.driver import pipeline
from npuopt.driver.cache import Cache
from npuopt.driver.fingerprints import key_of
from npuopt.driver.steps import quantizing
from npuopt.files import digest_of
from npuopt.targets import get_backend

HIT, SAME_SCALES = "from the cache", "The scales are those of"
INT8 = "m.onnx -t rk3588 --quantize int8 --max-loss 90 --min-db 0 -o out.onnx --data "
RESULTS = Path("cache/results")


def save_sample(path, seed):
    np.save(path, np.random.default_rng(seed).standard_normal((4, 3, 12, 12)).astype(np.float32))


def overwrite(path, seed):
    """With the same size and times."""
    before = os.stat(path)  # noqa: PTH116
    save_sample(path, seed)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def outputs():
    files = [*Path().glob("out.*"), *Path("b").rglob("*")]
    return {str(x): (x.read_bytes(), x.stat().st_mode) for x in files if x.is_file()}


@pytest.fixture
def run(cli, monkeypatch, tmp_path):
    """Says whether the run came from the cache."""
    monkeypatch.setenv("NPUOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NPUOPT_CACHE_GB", "1")
    onnx.save(small_net()[0], "m.onnx")
    Path("data").mkdir()
    for seed in range(3):
        save_sample(f"data/{seed}.npy", seed)

    def run(command=INT8 + "data", code=0):
        got, run.said = cli(command)
        assert got == code, run.said
        return HIT in run.said

    return run


def test_an_unchanged_run_tells_the_same_and_restores_its_files(run):
    assert not run(INT8 + "data --save-recipe npuopt.toml --std 2 --report r.json")
    first, told, report = outputs(), run.said, Path("r.json").read_text()
    Path("r.json").unlink()

    assert run("build") and run.said.splitlines()[1:] == told.splitlines()[:-1]
    assert json.loads(Path("r.json").read_text()) == json.loads(report)
    Path("out.int8.onnx").unlink()
    Path("out.onnx").write_text("another run's")
    assert run("build") and outputs() == first
    assert stat.S_IMODE(RESULTS.stat().st_mode) == 0o700


def another_model(monkeypatch):
    model = onnx.load("m.onnx")
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[4:] + bytes(4)
    onnx.save(model, "m.onnx")


CHANGES = {
    "a sample": lambda _: overwrite("data/1.npy", 9),
    "a new sample": lambda _: save_sample("data/3.npy", 3),
    "the model": another_model,
    "the code": lambda patch: patch.setattr(earlier_runs, "code_key", lambda: "newer"),
    "the toolchain": lambda patch: patch.setenv("NPUOPT_MINE_PYTHON", sys.executable),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_builds_again(run, monkeypatch, change):
    run()
    CHANGES[change](monkeypatch)
    assert not run()
    assert (SAME_SCALES in run.said) == (change == "the toolchain")


def test_only_flags_that_change_the_result_build_again(run):
    run()
    assert run(INT8 + "./data/ -v --report r.html")
    for flags in ("--std 2", "--max-slowdown 1", "--no-cache"):
        assert not run(f"{INT8}data {flags}") and SAME_SCALES not in run.said
    assert run() and "earlier" not in run.said


def test_an_upgraded_toolchain_builds_again(run, monkeypatch, tmp_path):
    Path("python").write_text(f"#!/bin/sh\necho {tmp_path}/packages")
    Path("python").chmod(0o755)
    monkeypatch.setenv("NPUOPT_MINE_PYTHON", str(tmp_path / "python"))
    (installed := Path("packages/kit-1.dist-info")).mkdir(parents=True)
    assert not run() and run()

    installed.rename("packages/kit-2.dist-info")
    assert not run()


def test_files_that_other_files_name_count_too(run):
    onnx.save(small_net()[0], "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    Path("lists").mkdir()
    Path("lists/all.txt").write_text("data/0.npy\ndata/1.npy\ndata/2.npy\n")
    listed = INT8 + "lists/all.txt"
    assert not run(listed) and run(listed)

    overwrite("data/1.npy", 9)
    assert not run(listed) and SAME_SCALES not in run.said
    Path("w").write_bytes(Path("w").read_bytes()[4:] + bytes(4))
    assert not run(listed)
    shutil.copytree("data", "lists/data")
    assert not run(listed)


def test_a_run_whose_samples_change_under_it_is_not_kept(run, monkeypatch):
    real = pipeline.prepare
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "prepare", lambda job: overwrite("data/1.npy", 9) or real(job))
        run()
    changed = outputs()
    overwrite("data/1.npy", 1)

    assert not run() and outputs() != changed


def test_a_plugin_switches_the_cache_off(run):
    Path("p.py").write_text("import npuopt\nmine = npuopt.get_target('rk3588').derive('mine')")
    run(INT8 + "data --plugin p.py")
    assert not RESULTS.exists()


def test_a_damaged_entry_is_rebuilt(run):
    run()
    first = outputs()
    for spare_records in (True, False):
        for file in RESULTS.glob("*/*"):
            if not (spare_records and file.name == "record"):
                file.write_bytes(file.read_bytes()[:-1] + b"?")
        Path("out.onnx").unlink()
        assert not run() and outputs() == first
    assert run()


def test_a_hit_spares_what_a_real_run_spares(run):
    run()
    table = Path("out.ranges.json")
    table.write_text(edited := table.read_text().replace('"low": -', '"low": -1', 1))

    assert run() and Path("out.ranges.edited.json").read_text() == edited
    assert run() and "edited" not in run.said
    Path("out.onnx").unlink()
    Path("out.onnx").mkdir()
    assert not run(code=2)


def test_a_run_that_loses_accuracy_still_says_so(run):
    strict = INT8.replace("--max-loss 90 --min-db 0", "--max-loss 0 --min-db 200") + "data"
    assert not run(strict, code=5) and run(strict, code=5)


@pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
def test_a_retry_compiles_again_but_does_not_quantise_again(run, monkeypatch, chip):
    for name in ("RKNN2", "TPU_MLIR"):
        monkeypatch.delenv(f"NPUOPT_{name}_PYTHON", raising=False)
    call = INT8.replace("rk3588", chip) + "data --compile --keep-script --report r.json"

    def made():
        files = [Path("out.int8.onnx"), Path("out.ranges.json"), *Path("out.build").glob("*.*")]
        return {x: x.read_bytes() for x in files}, json.loads(Path("r.json").read_text())[
            "accuracy"
        ]

    run(call, code=4)
    first = made()
    monkeypatch.setattr(quantizing, "search_for_scheme", None)

    assert not run(call + " --timeout 99", code=4) and made() == first
    assert not run(call, code=4)


def test_show_and_clear(run):
    run()
    Path("cache/toolchains").mkdir()
    run("cache")
    assert "holds 0" not in run.said and "1 GB" in run.said
    run("cache clear")
    assert "holds 0 results" in run.said and Path("cache/toolchains").is_dir()
    assert not run()


def test_the_entry_that_was_used_longest_ago_goes_first(tmp_path):
    cache = Cache(tmp_path, 2500)
    for age, name in enumerate("ab"):
        cache.store(key_of(name), bytes(1000), {})
        os.utime(tmp_path / key_of(name), (age, age))
    cache.record(key_of("a"))
    cache.store(key_of("c"), bytes(1000), {})
    cache.store(key_of("too big"), bytes(3000), {})

    assert {entry.name for entry, _ in cache.entries()} == {key_of("a"), key_of("c")}


def test_runs_that_share_a_key_see_a_whole_entry_or_none(tmp_path):
    cache, key = Cache(tmp_path / "cache", 10**9), key_of("shared")
    cache.make_private()

    def use(number):
        (file := tmp_path / str(number)).write_bytes(bytes([number]) * 50_000)
        cache.store(key, digest_of(file).encode(), {digest_of(file): file})
        try:
            cache.fetch(key, digest := (cache.record(key) or b"none").decode(), file)
        except OSError:
            return None
        return digest_of(file) == digest

    with ThreadPoolExecutor(4) as pool:
        assert False not in list(pool.map(use, range(40)))
    assert use(41) and [entry.name for entry in cache.folder.iterdir()] == [key]


@pytest.mark.vendor
def test_a_bundle_comes_back_whole(installed, request, monkeypatch):
    monkeypatch.setenv("NPUOPT_TPU_MLIR_PYTHON", str(python_of(installed("bm1684"))))
    run, command = request.getfixturevalue("run"), "m.onnx -t bm1684 -o out.onnx --bundle b"
    run(command)
    first = outputs()
    Path("b/mine.txt").write_text("mine")

    assert run(command) and Path("b/mine.txt").exists()
    Path("b/run.py").write_text("edited")
    Path("out.bmodel").unlink()
    assert run(command) and outputs() == first
    assert Path("b.1/run.py").read_text() == "edited"


def python_of(target):
    return Environment(get_backend(target.toolchain)).locate()
