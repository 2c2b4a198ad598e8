"""TPU-MLIR, for Sophgo's chips."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from ....codegen.backend import Backend, CannotCombine, CRuntime, LoggedError, Shell
from ....codegen.estimate import Estimate
from ....codegen.folder import write_dataset
from ....codegen.interface import describe_interface
from ....codegen.names import Origins
from ....codegen.staging import Staged
from ....codegen.toolchain import Needs
from ....files import scratch_folder
from ....report.compilation import Interface, Stored
from ....rewrite.target import Target
from ..faults import KNOWN_ERRORS
from .build import in_onnx_order
from .log import read_crash, read_profile, read_summary

# It bundles Ubuntu 22.04's C library, which breaks every program on a newer system.
_BUNDLED_LIBC = ("libc.so.6", "libm.so.6", "libpthread.so.0")


class TpuMlir(Backend):
    name = "tpu-mlir"
    title = "TPU-MLIR"
    suffix = ".bmodel"
    version = "1.30.2"
    python = "3.10"
    known_errors = KNOWN_ERRORS
    relays = "^_os_system|^_run_|NoneAndRaise"
    platforms = ("bm1684", "bm1684x", "bm1688", "bm1690", "cv181x", "cv186x")
    chip_suffixes: Mapping[str, str] = {"cv181x": ".cvimodel"}
    own_options: Mapping[str, str] = {
        **dict.fromkeys(("chip", "processor"), "-t"),
        **dict.fromkeys(("mlir", "model"), "-o"),
        "quantize": "--quantize",
        "calibration_table": "--data",
        "num_core": "--cores",
    }
    option_needs: Mapping[str, Needs] = {
        **dict.fromkeys(("asymmetric", "do_winograd"), Needs(precisions=("int8",))),
        "matmul_perchannel": Needs(chips=("bm1684x", "bm1688"), precisions=("int8",)),
        **dict.fromkeys(("q_group_size", "q_symmetric"), Needs(precisions=("w8f16", "w4f16"))),
        **dict.fromkeys(
            ("test_reference", "tolerance", "correctness", "compare_all", "excepts"),
            Needs(beside=("test_input", "gen_test_input")),
        ),
        "compress_mode": Needs(chips=("bm1688", "cv186x")),
        "subnet_params": Needs(beside=("time_fixed_subnet",)),
    }
    takes_ranges = True
    calibration_methods = ("kl", "mse", "max", "percentile9999", "aciq_gauss", "aciq_laplace")
    simulated_samples = 1  # It runs every instruction, and takes minutes on a large model.

    def finish_install(self, home: Path) -> None:
        for library in home.glob("lib/*/site-packages/tpu_mlir/lib/third_party/*"):
            if library.name in _BUNDLED_LIBC:
                library.unlink()

    def stage(self, staged: Staged, folder: Path) -> Mapping[str, object]:
        write_dataset(staged, folder, ",")
        request = staged.request
        floats = [staged.renamed.get(name, name) for name in request.floats or ()]
        if request.floats is None:  # It aborts on INT8 arithmetic on token ids.
            floats = _whole_numbers(staged.model.graph)
        return {
            "ranges": _ranges(staged),
            "ranges_are_complete": request.floats is not None,
            "float_tensors": [*staged.float_tensors, *floats],
            "method": request.method,
        }

    def read_estimate(self, log: str, folder: Path, origins: Origins) -> Estimate | None:
        return read_profile(folder, origins)

    def read_interface(self, log: str, artifact: Path, staged: Staged) -> Interface | None:
        inputs, outputs, runtime = read_summary(log)
        graph = staged.model.graph
        stored = [*_in_order(inputs, graph.inputs), *_in_order(outputs, graph.outputs)]
        return describe_interface(staged, stored, runtime)

    def c_runtime(self, target: Target) -> CRuntime:
        if self.suffix_for(target) == self.suffix:
            return CRuntime(sorted(self.folder.glob("c/bmrt.*")), "libbmrt.so")
        return CRuntime(sorted(self.folder.glob("c/cvirt.*")), "libcviruntime.so")

    def combine(self, builds: Sequence[tuple[Path, Path]], file: Path, run: Shell) -> Path | None:
        if file.suffix != self.suffix:
            raise CannotCombine("the runners choose among the sizes of a .bmodel only")
        with scratch_folder() as scratch:  # The tool is started by a shell, with no quotes.
            copies = [
                shutil.copyfile(x, scratch / f"{i}.bmodel") for i, (x, _) in enumerate(builds)
            ]
            run(["model_tool", "--combine", *map(str, copies), "-o", str(scratch / "all.bmodel")])
            shutil.copyfile(scratch / "all.bmodel", file)
        return None

    def read_crash(self, log: str) -> LoggedError | None:
        return read_crash(log)


def _in_order(stored: list[Stored], values: Iterable[ir.Value]) -> list[Stored]:
    """The file's tensors in the order of the ONNX model's, as build.py puts them."""
    return in_onnx_order({each.name: each for each in stored}, [str(x.name) for x in values])


def _whole_numbers(graph: ir.Graph) -> list[str]:
    """The computed tensors that hold integers or a mask."""
    computed = (value for node in graph for value in node.outputs)
    return [str(x.name) for x in computed if x.dtype and not x.dtype.is_floating_point()]


def _ranges(staged: Staged) -> dict[str, tuple[float, float]]:
    """The given ranges under the staged names. An input's is the one after mean and std."""
    trained, steps = staged.request.ranges, staged.float_tensors
    ranges = {staged.renamed.get(k, k): (float(a), float(b)) for k, (a, b) in trained.items()}
    normalized = [port.name for port in staged.inputs if port.name in staged.by_input]
    for name, centred, scaled in zip(normalized, steps[::2], steps[1::2]):
        if name in trained:
            by, (low, high) = staged.by_input[name], trained[name]
            ranges[scaled] = (float(low), float(high))
            ranges[centred] = (float((low * by.std).min()), float((high * by.std).max()))
            lows, highs = (end * by.std + by.mean for end in (low, high))
            ranges[staged.renamed.get(name, name)] = (float(lows.min()), float(highs.max()))
    return ranges


BACKEND = TpuMlir()
