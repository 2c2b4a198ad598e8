"""The C runner's preparation and decoding, beside OpenCV with Ultralytics' NMS, on one core.

    npuopt yolov8n.onnx -t rk3588 --data photos/ --resize letterbox --std 255 --bundle detector
    python bench/frame_speed.py detector street.jpg people.jpg

It needs gcc, opencv-python and ultralytics. Each picture is stretched to a camera's frame. Both
sides decode the same float outputs, from onnxruntime, and take turns. Times are the processor's. It
exits 1 if their pixels or their boxes differ.
"""

import argparse
import ctypes
import json
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
import torchvision  # noqa: F401 - Ultralytics uses its faster NMS only if it is imported.
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import scale_boxes

FORMATS = {"bgr": 1, "nv12": 2}


class Frame(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("format", "width", "height")),
        *((name, ctypes.c_void_p) for name in ("pixels", "stride", "chroma")),
    )


class Ours:
    """The bundle's library, built as its Makefile does, on a runtime that holds given outputs."""

    def __init__(self, bundle, scratch):
        sources = [x for x in bundle.glob("c/*.c") if "npu_vendor = " not in x.read_text()]
        flags = ["-std=c99", "-ffp-contract=off", "-O3", "-fPIC", "-shared", f"-I{bundle}/c"]
        held = Path(__file__).with_name("runtimes") / "held.c"
        subprocess.run(["gcc", *flags, *sources, held, "-lm", "-o", scratch / "npu.so"], check=True)
        self.api = api = ctypes.CDLL(scratch / "npu.so")
        api.npu_open.restype = api.held_input.restype = api.held_output.restype = ctypes.c_void_p
        self.model = ctypes.c_void_p(api.npu_open(bytes(bundle), None))
        self.answers, self.count = ctypes.c_void_p(), 0

    def prepare(self, pixels, kind, size):
        frame = Frame(FORMATS[kind], *size, pixels.ctypes.data)
        assert self.api.npu_set_frame(self.model, 0, ctypes.byref(frame)) == 0

    def prepared(self, like):
        return ctypes.string_at(self.api.held_input(self.model), like.size)

    def hold(self, *outputs):
        for index, output in enumerate(outputs):
            ctypes.memmove(self.api.held_output(self.model, index), output.tobytes(), output.nbytes)

    def decode(self):
        self.api.npu_run(self.model)
        self.count = self.api.npu_get_answers(self.model, ctypes.byref(self.answers))

    def found(self):
        text = ctypes.create_string_buffer(1 << 20)
        self.api.npu_json(self.model, self.answers, self.count, text, ctypes.c_size_t(len(text)))
        return json.loads(text.value)


def letterbox(pixels, kind, size, side):
    """The colours are converted where that costs least."""
    if kind == "nv12":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_YUV2RGB_NV12)
    width, height = (round(x * side / max(size)) for x in size)
    pixels = cv2.resize(pixels, (width, height))
    if kind == "bgr":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    top, left = (side - height) // 2, (side - width) // 2
    sides = top, side - height - top, left, side - width - left
    return cv2.copyMakeBorder(pixels, *sides, cv2.BORDER_CONSTANT, value=(114,) * 3)


def their_boxes(output, size, side):
    (found,) = non_max_suppression(output, 0.25, 0.45, max_time_img=9)
    scale_boxes((side, side), found[:, :4], size[::-1])
    return found


def camera_frame(path, kind, size):
    pixels = cv2.resize(cv2.imread(str(path)), size)
    if kind == "bgr":
        return pixels
    planes = cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV_I420)
    chroma = planes[size[1] :].reshape(2, -1).T.reshape(-1, size[0])
    return np.vstack([planes[: size[1]], chroma])


def timed(call, *arguments):
    start = time.thread_time()
    result = call(*arguments)
    return 1000 * (time.thread_time() - start), result


def compare(ours, model, pixels, kind, size, repeats):
    """The four times of each repeat, the number of boxes, and whether both sides agree."""
    side = model.manifest["sizes"][0]["inputs"][0]["shape"][-1]
    prepared = letterbox(pixels, kind, size, side)
    (output,) = model.run(prepared.transpose(2, 0, 1)[None]).values()
    times = []
    for _ in range(repeats):
        row = [timed(ours.prepare, pixels, kind, size)[0]]
        ours.hold(output)
        row += [timed(ours.decode)[0], timed(letterbox, pixels, kind, size, side)[0]]
        took, want = timed(their_boxes, torch.from_numpy(output.copy()), size, side)
        times.append([*row, took])
    got = np.float32([[*x["box"], x["score"], x["class"]] for x in ours.found()]).reshape(-1, 6)
    agrees = got.shape == want.shape and np.allclose(got, want, atol=0.02, rtol=0)
    return times, len(got), agrees and ours.prepared(prepared) == prepared.tobytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--frames", nargs="+", default=["1920x1080", "1280x720", "2560x1440"])
    parser.add_argument("--repeats", type=int, default=50)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    model = runpy.run_path(str(args.bundle / "run.py"))["Model"](args.bundle, "onnxruntime")
    print("Median ms: ours (prepare + decode), theirs, the ratio of medians and of means")
    all_agree = True
    with tempfile.TemporaryDirectory() as scratch:
        ours = Ours(args.bundle, Path(scratch))
        for text, kind in ((text, kind) for text in args.frames for kind in FORMATS):
            size = tuple(map(int, text.split("x")))
            frames = (camera_frame(path, kind, size) for path in args.pictures)
            times, counts, agreed = zip(
                *(compare(ours, model, x, kind, size, args.repeats) for x in frames)
            )
            times = np.concatenate(times)
            totals = times[:, :2].sum(axis=1), times[:, 2:].sum(axis=1)
            ratios = [f(totals[0]) / f(totals[1]) for f in (statistics.median, statistics.mean)]
            print(
                "{} {:4}  {:.2f} + {:.2f}   {:.2f} + {:.2f}   {:.2f} {:.2f}".format(
                    text, kind, *np.median(times, axis=0), *ratios
                ),
                f"  {sum(counts)} boxes, {'the same' if all(agreed) else 'DIFFERENT'}",
            )
            all_agree = all_agree and all(agreed)
    return int(not all_agree)


if __name__ == "__main__":
    raise SystemExit(main())
