"""Reading what TPU-MLIR leaves: the cost of each layer, or why it crashed."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ....codegen.backend import LoggedError
from ....codegen.estimate import Estimate
from ....codegen.failures import find
from ....codegen.names import Origins
from ....report.compilation import Layer, Stored

# "Conv2D_22|CONV_FP32|s:493|b:1|g:3|e:1292|t:800": 22 is the layer's line in the final MLIR.
_COMMAND = re.compile(
    r"_(\d+)\|[^|\s]+\|s:\d+\|b:\d+\|g:\d+\|e:-?\d+\|t:(\d+)(?:\|dr:\d+\|sz:(\d+))?"
)
_OP = re.compile(r'^\s*%\S+ = "tpu\.(\w+)"\(.*loc\((#loc\d*)\)$')
_BMODEL_TENSOR = re.compile(
    r"^(input|output): (\S+), \[.*\], (\w+), scale: (\S+), zero_point: (-?\d+)", re.MULTILINE
)
# Its ID, offset, type, four sizes that may run together, scale, kind of memory and name.
_CVIMODEL_TENSOR = re.compile(r"^ +\d+ +\d+ *([a-z]\w+) .*?(\d+\.\d+) *[a-z_]+ +(\S+) *$", re.M)
_PLUMBING = ("Load", "Store", "Buffer")


def read_profile(folder: Path, origins: Origins) -> Estimate | None:
    """From the profile, the final MLIR and the table of tensors."""
    profiles = [*folder.glob("_*.dat"), *folder.glob("compiler_profile_*.txt")]
    final = next(folder.glob("*_final.mlir"), None)
    if not profiles or final is None:
        return None
    profile = "".join(path.read_text(errors="replace") for path in profiles)
    compute, transfer, moved = Counter[int](), Counter[int](), Counter[int]()
    owners = _transfer_owners(folder / "model.bmodel.json")
    for line, cycles, size in _COMMAND.findall(profile):
        owner = owners.get(int(line), int(line))
        (transfer if size else compute)[owner] += int(cycles)
        moved[owner] += int(size or 0)

    layers, dynamic = [], []
    for line, op, name, mode in _operations(final.read_text(errors="replace")):
        cycles = max(compute[line], transfer[line])  # The two engines work side by side.
        layers.append(
            Layer(name, origins.node(name), op, cycles, moved[line] / 1024, mode == "CPU")
        )
        if mode == "TPU_DYNAMIC":
            dynamic.append(layers[-1])
    total = sum(map(int, re.findall(r"total_cycle:(\d+)", profile)))
    milliseconds = sum(map(float, re.findall(r"runtime: ([\d.]+)ms", profile)))
    return Estimate(total, moved.total() / 1024, tuple(layers), milliseconds, tuple(dynamic))


def _operations(mlir: str) -> list[tuple[int, str, str, str]]:
    """Each layer's line, operator and name, and how its subnet runs."""
    places = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", mlir, re.MULTILINE))
    ops, mode = [], ""
    for number, line in enumerate(mlir.splitlines(), 1):
        if subnet := re.search(r"func\.func .*run_mode (\w+)", line):
            mode = subnet[1]
        elif (op := _OP.match(line)) and op[1] not in _PLUMBING:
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


def read_summary(log: str) -> tuple[list[Stored], list[Stored], str]:
    """The inputs, the outputs and the runtime, from what `model_tool --info` printed."""
    if form := find(r"^Cvimodel Version: (\S+)", log):
        rows = {name: (kind, scale) for kind, scale, name in _CVIMODEL_TENSOR.findall(log)}
        ends = (find(rf"^    {side} +: (.*)", log) for side in ("inputs", "outputs"))
        inputs, outputs = (
            [(x, *rows[x]) for x in end[1].split(",") if x in rows] if end else [] for end in ends
        )
        runtime = f"a cviruntime that reads cvimodel {form[1]}"
    else:
        found = _BMODEL_TENSOR.findall(log)
        inputs, outputs = ([x[1:] for x in found if x[0] == side] for side in ("input", "output"))
        form = find(r"^bmodel version: ([^+\s]+)", log)
        runtime = f"a libsophon that reads bmodel {form[1] if form else 'files'}"

    def stored(row: Sequence[str], power: int) -> Stored:
        name, kind, scale, *zero_point = row
        if kind not in ("int8", "uint8"):
            return Stored(name, {"fp32": "float32", "bf16": "bfloat16"}.get(kind, kind))
        return Stored(name, kind, float(scale) ** power, int(zero_point[0]) if zero_point else 0)

    # An input's scale is what floats are multiplied by, and an output's what integers are.
    return [stored(row, -1) for row in inputs], [stored(row, 1) for row in outputs], runtime


def read_crash(log: str) -> LoggedError | None:
    """How LLVM and MLIR report an abort."""
    if found := find(r"^\w+\.py: error: (.*)", log):  # A flag that it does not know.
        return LoggedError(found[1])
    if found := find(r"^(.*)\nUNREACHABLE executed at (?:\S*/)?([\w.]+:\d+)", log):
        said = "" if found[1].startswith("[Running]") else found[1].rstrip("!. ")
        op = find(r'^%\S+ = "(\w+\.\w+)"', log)
        return LoggedError((said or "unreachable code") + (f" for {op[1]}" if op else ""), found[2])
    if find(r"Assertion .* failed|\bASSERT(?:_FS)?\b|LLVM ERROR|what\(\):", log):
        return None  # These say more than the signal that follows them.
    if found := find(r"^(?:<unknown>|\S+:\d+|loc\().*?\berror: (.*)", log):
        return LoggedError(found[1])
    if found := find(r"^(Segmentation fault|Aborted|Killed|Floating point exception)", log):
        # The innermost frames are the signal handler's, up to the first in the C library.
        frame = re.search(r"tpuc-opt\+0x\w+", log.partition("libc.so")[2])
        return LoggedError(found[1], frame[0] if frame else "tpuc-opt")
    return None
