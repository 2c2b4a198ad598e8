"""A bundle's runner on Sophgo's chips.

It calls BMRuntime and cviruntime through ctypes, so the board needs no package of the vendor's.
Those calls have run on the vendor's software devices, and on no board.
"""

from __future__ import annotations

import ctypes
import os
import runpy
import shutil
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ....codegen.bundle.sessions import PACKAGES, RUNTIMES, BundleError, is_intact

_BM_TYPES = "float32 float16 int8 uint8 int16 uint16 int32 uint32 bfloat16".split()
_CVI_TYPES = "float32 int32 uint32 bfloat16 int16 uint16 int8 uint8".split()
# For loading, and for cviruntime, whose models share their scratch memory.
_ONE_AT_A_TIME = threading.RLock()


class _Shape(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int), ("sizes", ctypes.c_int * 8))


class _DeviceMemory(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_ulong),
        ("unread", ctypes.c_uint * 3),
        ("size", ctypes.c_uint),
    )


class _BmTensor(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int),
        ("shape", _Shape),
        ("device_mem", _DeviceMemory),
        ("st_mode", ctypes.c_int),
    )


def _side_fields(side: str) -> list[Any]:
    kinds = {"names": ctypes.c_char_p, "dtypes": ctypes.c_int, "scales": ctypes.c_float}
    lists = [(f"{side}_{name}", ctypes.POINTER(kind)) for name, kind in kinds.items()]
    return [(f"{side}_num", ctypes.c_int), *lists]


class _Network(ctypes.Structure):
    """The beginning of bm_net_info_t, which is the same in every release."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("is_dynamic", ctypes.c_bool),
        *_side_fields("input"),
        *_side_fields("output"),
        ("stage_num", ctypes.c_int),
        ("stages", ctypes.POINTER(ctypes.POINTER(_Shape))),  # The first's inputs and outputs.
        ("max_input_bytes", ctypes.POINTER(ctypes.c_size_t)),
        ("max_output_bytes", ctypes.POINTER(ctypes.c_size_t)),
        ("input_zero_point", ctypes.POINTER(ctypes.c_int)),
        ("output_zero_point", ctypes.POINTER(ctypes.c_int)),
    )


class _CviTensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("sizes", ctypes.c_int32 * 6),
        ("rank", ctypes.c_size_t),
        ("fmt", ctypes.c_int),
        ("count", ctypes.c_size_t),
        ("mem_size", ctypes.c_size_t),
        ("sys_mem", ctypes.c_void_p),
        ("paddr", ctypes.c_uint64),
        ("mem_type", ctypes.c_int),
        ("qscale", ctypes.c_float),
        ("zero_point", ctypes.c_int),
        ("unread", ctypes.c_int * 8),
        ("owner", ctypes.c_void_p),
        ("reserved", ctypes.c_char * 32),
    )


class _Buffer:
    """A tensor in its stored type. An input's scale multiplies floats, and an output's integers."""

    def __init__(self, memory: Any, kind: str, count: int, scale: float, zero_point: int) -> None:
        self._kind, self._scale, self._zero_point = kind, np.float32(scale or 1), zero_point
        self.values = np.frombuffer(memory, "uint16" if kind == "bfloat16" else kind, count)
        self._is_scaled = kind in ("int8", "uint8", "int16", "uint16")

    def write(self, array: Any) -> None:
        flat = np.ravel(array)
        if self._kind == "bfloat16":
            bits = flat.astype(np.float32).view(np.uint32)
            flat = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        elif self._is_scaled:
            limits = np.iinfo(self.values.dtype)
            flat = np.rint(flat.astype(np.float32) * self._scale) + self._zero_point
            flat = flat.clip(limits.min, limits.max)
        self.values[:] = flat

    def read(self) -> Any:
        if self._kind == "bfloat16":
            return (self.values.astype(np.uint32) << 16).view(np.float32)
        if self._is_scaled:
            return (self.values.astype(np.float32) - self._zero_point) * self._scale
        return self.values.copy()


def _library(name: str) -> Any:
    try:
        return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise BundleError(
            f"Cannot load the NPU's runtime ({error}). Put its folder in LD_LIBRARY_PATH on the"
            " board. Elsewhere, use --on onnxruntime."
        ) from None


def _require(call: str, has_worked: Any) -> None:
    if not has_worked:
        raise BundleError(f"{call} failed. The runtime's own messages say why.")


def _stored_tensor(part: Any, side: str, name: bytes) -> Any:
    for tensor in part[side + "s"]:
        if tensor["stored"]["name"] == name.decode():
            return tensor
    raise BundleError(f"{part['file']} has the unknown tensor {name!r}. Copy the whole bundle.")


class _Session:
    """`buffers` has the inputs and the outputs, each by its name in the compiled file."""

    def __init__(self, part: Any) -> None:
        self.part = part
        self.buffers: dict[str, dict[str, _Buffer]] = {"input": {}, "output": {}}

    def launch(self) -> None:
        raise NotImplementedError

    def __call__(self, arrays: Any) -> Any:
        for tensor, array in zip(self.part["inputs"], arrays):
            self.buffers["input"][tensor["stored"]["name"]].write(array)
        self.launch()
        return [self.buffers["output"][x["stored"]["name"]].read() for x in self.part["outputs"]]


class _BmSession(_Session):
    """Not through bmrt_launch_data_multi_cores, which reads the outputs before core 1 is done."""

    def __init__(self, path: Path, manifest: Any, part: Any) -> None:
        super().__init__(part)
        self._api = api = _library("libbmrt.so")
        self._device, self._runtime = ctypes.c_void_p(), ctypes.c_void_p()
        self._tensors: dict[str, Any] = {}
        # A file for several cores takes them all, so a pool cannot give it one.
        cores, pinned = manifest["cores"] or 1, [] if part["core"] is None else [part["core"]]
        self._cores = list(range(cores)) if cores > 1 else pinned
        self._launch = getattr(
            api, "bmrt_launch_tensor_" + ("multi_cores" if self._cores else "ex")
        )
        api.bmrt_create.restype = ctypes.c_void_p
        api.bmrt_get_network_info.restype = ctypes.POINTER(_Network)
        api.bmrt_load_bmodel.restype = self._launch.restype = ctypes.c_bool
        number = int(os.environ.get("NPU_DEVICE", 0))
        _require("bm_dev_request", not api.bm_dev_request(ctypes.byref(self._device), number))
        try:
            self._load(path)
        except BundleError:
            self.close()
            raise

    def _call(self, name: str, *arguments: Any) -> None:
        _require(name, not getattr(self._api, name)(self._device, *arguments))

    def _load(self, path: Path) -> None:
        api, names = self._api, ctypes.POINTER(ctypes.c_char_p)()
        self._runtime.value = api.bmrt_create(self._device)
        _require("bmrt_create", self._runtime)
        _require("bmrt_load_bmodel", api.bmrt_load_bmodel(self._runtime, os.fsencode(str(path))))
        api.bmrt_get_network_names(self._runtime, ctypes.byref(names))
        self._net = api.bmrt_get_network_info(self._runtime, names[0]).contents
        for side in ("input", "output"):
            self._tensors[side] = (_BmTensor * getattr(self._net, side + "_num"))()
            for index, tensor in enumerate(self._tensors[side]):
                self._allocate(side, index, tensor)

    def _allocate(self, side: str, index: int, tensor: Any) -> None:
        net = self._net
        name, tensor.dtype, scale, zero_point = (
            getattr(net, f"{side}_{x}")[index] for x in ("names", "dtypes", "scales", "zero_point")
        )
        shape = _stored_tensor(self.part, side, name)["shape"]
        tensor.shape = net.stages[int(side == "output")][index]
        if net.stage_num > 1 and shape:
            tensor.shape = _Shape(len(shape), tuple(shape))
        count = int(np.prod(shape))
        buffer = _Buffer(bytearray(4 * count), _BM_TYPES[tensor.dtype], count, scale, zero_point)
        self.buffers[side][name.decode()] = buffer
        size = max(buffer.values.nbytes, getattr(net, f"max_{side}_bytes")[index])
        self._call("bm_malloc_device_byte", ctypes.byref(tensor.device_mem), size)

    def _copies(self, side: str) -> Any:
        """Each tensor's memory on the device and here, and its bytes."""
        for tensor, buffer in zip(self._tensors[side], self.buffers[side].values()):
            yield (
                tensor.device_mem,
                ctypes.c_void_p(buffer.values.ctypes.data),
                buffer.values.nbytes,
            )

    def launch(self) -> None:
        for there, here, size in self._copies("input"):
            self._call("bm_memcpy_s2d_partial", there, here, size)
        inputs, outputs, cores = self._tensors["input"], self._tensors["output"], self._cores
        given = [self._runtime, self._net.name, inputs, len(inputs), outputs, len(outputs), 1, 0]
        given += [(ctypes.c_int * len(cores))(*cores), len(cores)] if cores else []
        _require(self._launch.__name__, self._launch(*given))
        for core in cores:
            self._call("bm_thread_sync_from_core", core)
        if not cores:
            self._call("bm_thread_sync")
        for there, here, size in self._copies("output"):
            self._call("bm_memcpy_d2s_partial", here, there, size)

    def close(self) -> None:
        with _ONE_AT_A_TIME:
            for tensor in (x for side in self._tensors.values() for x in side if x.device_mem.size):
                self._api.bm_free_device(self._device, tensor.device_mem)
            if self._runtime:
                self._api.bmrt_destroy(self._runtime)
            self._api.bm_dev_free(self._device)


class _CviSession(_Session):
    def __init__(self, path: Path, manifest: Any, part: Any) -> None:
        super().__init__(part)
        self._api = api = _library("libcviruntime.so")
        self._model, api.CVI_NN_TensorPtr.restype = ctypes.c_void_p(), ctypes.c_void_p
        status = api.CVI_NN_RegisterModel(os.fsencode(str(path)), ctypes.byref(self._model))
        _require("CVI_NN_RegisterModel", not status)
        tensors = ctypes.POINTER(_CviTensor)
        self._ends: Any = [tensors(), ctypes.c_int(), tensors(), ctypes.c_int()]
        status = api.CVI_NN_GetInputOutputTensors(self._model, *map(ctypes.byref, self._ends))
        _require("CVI_NN_GetInputOutputTensors", not status)
        for side, listed, count in zip(("input", "output"), self._ends[::2], self._ends[1::2]):
            for x in (listed[index] for index in range(count.value)):
                name = _stored_tensor(part, side, x.name)["stored"]["name"]
                address, kind = api.CVI_NN_TensorPtr(ctypes.byref(x)), _CVI_TYPES[x.fmt]
                _require("CVI_NN_TensorPtr", address)
                memory = (ctypes.c_char * x.mem_size).from_address(address)
                scale = x.qscale if kind.endswith("int8") else 1
                self.buffers[side][name] = _Buffer(memory, kind, x.count, scale, x.zero_point)

    def launch(self) -> None:
        with _ONE_AT_A_TIME:
            _require("CVI_NN_Forward", not self._api.CVI_NN_Forward(self._model, *self._ends))

    def close(self) -> None:
        self._api.CVI_NN_CleanupModel(self._model)


def on_board(folder: Path, manifest: Any, part: Any) -> Any:
    path = folder / part["file"]
    if not is_intact(folder, manifest, part["file"]):  # cviruntime would abort.
        raise BundleError(f"{path} is missing or damaged. Copy the bundle again.")
    with _ONE_AT_A_TIME:
        return (_BmSession if path.suffix == ".bmodel" else _CviSession)(path, manifest, part)


def on_simulator(folder: Path, manifest: Any, part: Any) -> Any:
    """TPU-MLIR's simulator runs the compiled file itself."""
    script = runpy.run_path(str(folder / part["build"] / "build.py"))
    script["preload"]()
    runner, copy = script["load_runner"](), "model" + Path(part["file"]).suffix
    shutil.copyfile(folder / part["file"], copy)  # It litters beside the file, and quotes no path.

    def session(arrays: Any) -> Any:
        inputs = {t["stored"]["name"]: x.astype(t["dtype"]) for x, t in zip(arrays, part["inputs"])}
        results = runner.model_inference(inputs, copy, dump_all=False)
        return [results[tensor["stored"]["name"]] for tensor in part["outputs"]]

    return session


RUNTIMES.update(board=on_board, simulator=on_simulator)
PACKAGES.update(tpu_mlir="TPU-MLIR, or name its Python with --python")
