"""The runners declare the vendors' calls themselves. This holds that to the real headers.

    python bench/declarations.py SDKS

SDKS has clones of github.com's airockchip/rknn-toolkit2, rockchip-linux/rknpu, sophgo/libsophon and
sophgo/cviruntime. Every constant, size and offset is compared for x86-64, aarch64 and armhf, and
every call's arguments and result for x86-64. It needs g++ and the two cross-compilers.
"""

import argparse
import ctypes
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import npuopt
from npuopt.targets.sophgo.tpu_mlir import runtime

TARGETS = Path(npuopt.__file__).parent / "targets"
COMPILERS = ("gcc", "aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-gcc")
ONLY_BEGINNINGS = ("tpu_stage_info_t", "tpu_net_info_t")


class Runtime(NamedTuple):
    ours: str
    headers: list[str]
    prefix: tuple[str, str]  # Of our names, and of theirs.
    structures: dict[str, type] = {}  # noqa: RUF012 - those that run.py declares.


RUNTIMES = [
    Runtime(
        "rockchip/toolkit2/c/rknnrt.h",
        ["rknn-toolkit2/rknpu2/runtime/Linux/librknn_api/include/rknn_api.h"],
        ("rk_", "rknn_"),
    ),
    Runtime(
        "rockchip/toolkit1/c/rknn_api_1.h",
        ["rknpu/rknn/rknn_api/librknn_api/include/rknn_api.h"],
        ("rk_", "rknn_"),
    ),
    Runtime(
        "sophgo/tpu_mlir/c/bmrt.h",
        [
            "libsophon/bmlib/include/bmlib_runtime.h",
            "libsophon/tpu-runtime/include/bmruntime_interface.h",
        ],
        ("tpu_", "bm_"),
        {
            "bm_net_info_t": runtime._Network,
            "bm_shape_t": runtime._Shape,
            "bm_tensor_t": runtime._BmTensor,
            "bm_device_mem_t": runtime._DeviceMemory,
        },
    ),
    Runtime(
        "sophgo/tpu_mlir/c/cvirt.h",
        ["cviruntime/include/cviruntime.h"],
        ("cv_", "cvi_"),
        {"CVI_TENSOR": runtime._CviTensor},
    ),
]

# Two functions are alike if each argument and the result are passed in the same way.
ALIKE = """
#include <type_traits>
template <class A, class B> constexpr bool same() {
    if constexpr (std::is_void_v<A> || std::is_void_v<B>) return std::is_same_v<A, B>;
    else return sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>
        && std::is_class_v<A> == std::is_class_v<B>
        && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
}
template <class R, class... A, class S, class... B> constexpr bool alike(R (*)(A...), S (*)(B...)) {
    if constexpr (sizeof...(A) != sizeof...(B)) return false;
    else return same<R, S>() && (same<A, B>() && ...);
}
"""


def claims(each):
    """What must hold for the data, and for the calls, as expressions."""
    text = re.sub(r"/\*.*?\*/", "", (TARGETS / each.ours).read_text(), flags=re.DOTALL)
    ours, theirs = each.prefix

    def real(name):
        return (theirs if name.startswith(ours) else theirs.upper()) + name[len(ours) :]

    data = [
        f"(int){x} == (int){real(x)}"
        for x in set(
            re.findall(
                rf"\b{ours.upper()}\w+", "".join(re.findall(r"enum \{.*?\}", text, re.DOTALL))
            )
        )
    ]
    data += [
        f"sizeof({x}) == sizeof({real(x)})" for x in set(re.findall(r"typedef \w+ (\w+);", text))
    ]
    calls = []
    for body, name in re.findall(
        r"^typedef struct \{(.*?)^\} (\w+);", text, re.DOTALL | re.MULTILINE
    ):
        if name.endswith("_calls"):
            found = re.findall(r"\(\*(\w+)\)", body)
            calls = [f"alike(decltype({name}::{x}){{}}, {x})" for x in found]
            continue
        data += [] if name in ONLY_BEGINNINGS else [f"sizeof({name}) == sizeof({real(name)})"]
        for member in re.findall(
            r"(\w+)(?:\[\d+\])?[,;]", re.sub(r"\{.*\}", "", body, flags=re.DOTALL)
        ):
            data.append(f"offsetof({name}, {member}) == offsetof({real(name)}, {member})")
            data.append(f"sizeof((({name} *)0)->{member}) == sizeof((({real(name)} *)0)->{member})")
    return data, calls


def python_claims(each):
    """The members that have the vendor's names, and the sizes of what is indexed."""
    for name, structure in each.structures.items():
        if name != "bm_net_info_t":
            yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
        for member, *_ in structure._fields_:
            if member not in ("address", "rank", "sizes", "unread"):
                yield f"offsetof({name}, {member}) == {getattr(structure, member).offset}"


def holds(command, each, headers, expressions, head=""):
    includes = "".join(
        f'#include "{x}"\n' for x in ("stddef.h", "assert.h", *headers, TARGETS / each.ours)
    )
    text = includes + head + "".join(f'static_assert({x}, "{x}");\n' for x in expressions)
    folders = [f"-I{x.parent}" for x in headers]
    done = subprocess.run([*command, *folders, "-fsyntax-only", "-w", "-"], input=text, text=True)
    verdict = "FAILS" if done.returncode else "holds"
    print(f"{verdict}  {each.ours}, {command[0]}: {len(expressions)} claims")
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sdks", type=Path)
    sdks, results = parser.parse_args().sdks.resolve(), []
    for each in RUNTIMES:
        headers, (data, calls) = [sdks / x for x in each.headers], claims(each)
        results += [holds([x, "-xc"], each, headers, data) for x in COMPILERS]
        on_host = [*calls, *python_claims(each)]
        results.append(holds(["g++", "-std=c++17", "-xc++"], each, headers, on_host, ALIKE))
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
