"""Reading the compilers' own cost estimates. None of it is measured on a board."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .names import Origins


@dataclass(frozen=True)
class Layer:
    """One layer of the compiled model."""

    name: str  # The vendor's.
    node: str | None  # The ONNX node that it came from, where that can be told.
    op: str
    cycles: int
    traffic_kb: float
    on_cpu: bool

    @property
    def label(self) -> str:
        return self.node or self.name


@dataclass(frozen=True)
class Estimate:
    """A compiler's estimate. It omits CPU layers, and RKNN's counts only Conv and MatMul."""

    total: int
    traffic_kb: float
    layers: tuple[Layer, ...]
    milliseconds: float | None = None  # TPU-MLIR converts its cycles. RKNN does not.
    dynamic_layers: tuple[Layer, ...] = ()  # Shaped at run time, so missing from the total.
    unit: str = "cycles"

    @property
    def cpu_layers(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.on_cpu)


_RKNN_ROW = re.compile(
    r"^D RKNN: \[[^\]]*\] \d+ +(?P<op>\S+) +\S+ +(?P<place>NPU|CPU|GPU) .*? "
    r"\d+/\d+/(?P<cycles>\d+) +(?:\S+ +)*?(?P<traffic>\d+) +(?P<name>[A-Za-z]\S*) *$",
    re.MULTILINE,
)


def read_rknn_estimate(log: str, origins: Origins) -> Estimate | None:
    """From the table of layers that a verbose build prints."""
    layers, traffic = [], 0
    for row in _RKNN_ROW.finditer(log.rpartition("Network Layer Information Table")[2]):
        traffic += int(row["traffic"])
        if row["op"] not in ("InputOperator", "OutputOperator"):
            name = row["name"].partition(":")[2] or row["name"]
            cost = int(row["cycles"]), int(row["traffic"])
            layers.append(Layer(name, origins.node(name), row["op"], *cost, row["place"] == "CPU"))
    if not layers:
        return None
    return Estimate(sum(layer.cycles for layer in layers), traffic, tuple(layers))


# "Conv2D_22|CONV_FP32|s:493|b:1|g:3|e:1292|t:800": 22 is the layer's line in the final MLIR.
_TPU_COMMAND = re.compile(
    r"_(\d+)\|[^|\s]+\|s:\d+\|b:\d+\|g:\d+\|e:-?\d+\|t:(\d+)(?:\|dr:\d+\|sz:(\d+))?"
)
_TPU_OP = re.compile(r'^\s*%\S+ = "tpu\.(\w+)"\(.*loc\((#loc\d*)\)$')
_TPU_PLUMBING = ("Load", "Store", "Buffer")


def read_tpu_mlir_estimate(folder: Path, origins: Origins) -> Estimate | None:
    """From the profile, the final MLIR and the table of tensors that model_deploy leaves."""
    profiles = [*folder.glob("_*.dat"), *folder.glob("compiler_profile_*.txt")]
    final = next(folder.glob("*_final.mlir"), None)
    if not profiles or final is None:
        return None
    profile = "".join(path.read_text(errors="replace") for path in profiles)
    compute, transfer, moved = Counter[int](), Counter[int](), Counter[int]()
    owners = _transfer_owners(folder / "model.bmodel.json")
    for line, cycles, size in _TPU_COMMAND.findall(profile):
        owner = owners.get(int(line), int(line))
        (transfer if size else compute)[owner] += int(cycles)
        moved[owner] += int(size or 0)

    layers, dynamic = [], []
    for line, op, name, mode in _tpu_ops(final.read_text(errors="replace")):
        cycles = max(compute[line], transfer[line])  # The two engines work side by side.
        layers.append(
            Layer(name, origins.node(name), op, cycles, moved[line] / 1024, mode == "CPU")
        )
        if mode == "TPU_DYNAMIC":
            dynamic.append(layers[-1])
    total = sum(map(int, re.findall(r"total_cycle:(\d+)", profile)))
    milliseconds = sum(map(float, re.findall(r"runtime: ([\d.]+)ms", profile)))
    return Estimate(total, moved.total() / 1024, tuple(layers), milliseconds, tuple(dynamic))


def _tpu_ops(mlir: str) -> list[tuple[int, str, str, str]]:
    """Each layer's line, operator and name, and how its subnet runs."""
    places = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", mlir, re.MULTILINE))
    ops, mode = [], ""
    for number, line in enumerate(mlir.splitlines(), 1):
        if subnet := re.search(r"func\.func .*run_mode (\w+)", line):
            mode = subnet[1]
        elif (op := _TPU_OP.match(line)) and op[1] not in _TPU_PLUMBING:
            place = places.get(op[2], "")
            if fused := re.match(r"fused\[(#loc\d+)", place):
                place = places.get(fused[1], "")
            routine = re.search(r'cpu_op_name = "(\w+)"', line)
            ops.append((number, routine[1] if routine else op[1], place.strip('"'), mode))
    return ops


def _transfer_owners(table: Path) -> dict[int, int]:
    """For the line of each Load and Store, the line of the layer that it serves."""
    if not table.exists():
        return {}
    ops = json.loads(table.read_text(errors="replace"))
    writers: dict[str, int] = {}
    loads: dict[str, int] = {}
    owners = {}
    for op in sorted({op["file-line"]: op for op in ops}.values(), key=lambda op: op["file-line"]):
        line = op["file-line"]
        reads, writes = ([v["name"] for v in op[k] if "name" in v] for k in ("operands", "results"))
        if op["opcode"] == "tpu.Load":
            loads.update(dict.fromkeys(writes, line))
        elif op["opcode"] == "tpu.Store":
            owners[line] = writers.get(reads[0], line) if reads else line
        else:
            writers.update(dict.fromkeys(writes, line))
            owners.update({loads.pop(name): line for name in reads if name in loads})
    return owners
