"""The runner's library: a bundle's parts, run in order, and their answers."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.pixels import PICTURE_FORMATS, Frame, picture_size, pixels_of, to_picture, upright
from .answers import answers_of
from .sessions import RUNTIMES, BundleError, Simulator, onnx_session, read_manifest


def _shaped(array: Any, tensor: Any) -> Any:
    """Runtimes add and drop axes of length 1, and give whole numbers as floats."""
    array = np.asarray(array)
    if array.size != np.prod(tensor["shape"]):
        shapes = f"{list(array.shape)}, not {tensor['shape']}"
        raise BundleError(f"The runtime gave {tensor['name']!r} the shape {shapes}.")
    whole = np.dtype(tensor["dtype"]).kind != "f" and array.dtype.kind == "f"
    return (np.rint(array) if whole else array).astype(tensor["dtype"]).reshape(tensor["shape"])


class Model:
    """`with Model() as model: boxes = model.answers("picture.jpg")`.

    `on` is "board", "onnxruntime", "simulator", or for Rockchip "usb". `python` is that of the
    environment that has the vendor's toolkit, for the simulator. `core` is one of the NPU's.
    """

    def __init__(
        self, folder: Any = None, on: str = "board", python: Any = None, core: int | None = None
    ) -> None:
        self.folder = Path(folder or Path(__file__).parent).absolute()
        self.manifest, self.on = read_manifest(self.folder), on
        if on not in RUNTIMES:
            raise BundleError(f"It cannot run on {on!r}. Choose from {', '.join(RUNTIMES)}.")
        self._python, self._core = str(python or sys.executable), core
        self._sessions: dict[str, Any] = {}
        self._state: dict[str, Any] = {}

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        while self._sessions:
            session = self._sessions.popitem()[1]
            if hasattr(session, "close"):
                session.close()

    @property
    def input_names(self) -> list[str]:
        """The inputs that a caller gives: those that carry no state."""
        carried = [pair["input"] for pair in self.manifest["state"]]
        return [x["name"] for x in self.manifest["sizes"][0]["inputs"] if x["name"] not in carried]

    def reset(self) -> None:
        """Start the state from zeros again."""
        self._state = {}

    def session(self, part: Any) -> Any:
        """A part's runtime, loaded when it is first needed. Sizes may share a compiled file."""
        key = part["build"] if part["on_npu"] and self.on == "onnxruntime" else part["file"]
        if key not in self._sessions:
            if not part["on_npu"]:
                self._sessions[key] = onnx_session(self.folder / key)
            elif self.on == "simulator":
                self._sessions[key] = Simulator(self._python, self.folder, part)
            else:
                pinned = dict(part, core=self._core)
                self._sessions[key] = RUNTIMES[self.on](self.folder, self.manifest, pinned)
        return self._sessions[key]

    def run_part(self, part: Any, arrays: Any) -> list[Any]:
        """One part's outputs for its inputs. Both are in ONNX's layout."""
        if not part["on_npu"]:
            return list(self.session(part)(arrays))
        given = [
            np.ascontiguousarray(x.transpose(0, 2, 3, 1) if tensor["layout"] == "NHWC" else x)
            for x, tensor in zip(arrays, part["inputs"])
        ]
        results = list(self.session(part)(given))
        for index, tensor in enumerate(part["outputs"]):
            if "own_zero_point" in tensor and self.on not in ("onnxruntime", "simulator"):
                results[index] = (
                    results[index] / tensor["stored"]["scale"] + tensor["own_zero_point"]
                )
        return list(map(_shaped, results, part["outputs"]))

    def run(self, inputs: Any, size: int | None = None) -> dict[str, Any]:
        """The original model's outputs, by name.

        An input is a picture's path, a Pillow image, a `Frame`, or an array from before mean and
        std. Give one, or a dict by name. `size` is an index into the manifest's sizes; None
        chooses. An input that carries state may be left out.
        """
        chosen, raw = self.prepare(inputs, size)
        known = self.compute(chosen, raw, len(chosen["parts"]))
        return {name: known[name] for name in chosen["outputs"]}

    def answers(
        self,
        inputs: Any,
        size: int | None = None,
        threshold: float | None = None,
        iou: float | None = None,
    ) -> list[dict[str, Any]]:
        """What the model finds, in the pixels of the first picture. It takes what `run` takes."""
        given = self.opened(inputs)
        chosen, raw = self.prepare(given, size)
        if not chosen["decoders"]:
            raise BundleError(chosen["why_no_answers"] + " `run` gives the raw outputs.")
        known = self.compute(chosen, raw, chosen["decoded_parts"])
        return self.decoded(chosen, known, given, threshold, iou)

    def opened(self, inputs: Any) -> dict[str, Any]:
        """The inputs by name, each an array or a picture."""
        needed, known = self.input_names, [x["name"] for x in self.manifest["sizes"][0]["inputs"]]
        given = dict(inputs) if isinstance(inputs, dict) else {(needed or known)[0]: inputs}
        if not set(needed) <= set(given) <= set(known):
            raise BundleError(f"The model takes {needed}, and was given {list(given)}.")
        return {name: _opened(each) for name, each in given.items()}

    def prepare(self, inputs: Any, size: int | None = None) -> tuple[Any, dict[str, Any]]:
        """The size that suits the inputs, and the inputs as arrays, as calibration made them."""
        sizes, given = self.manifest["sizes"], self.opened(inputs)
        if size is not None and not 0 <= size < len(sizes):
            raise BundleError(f"There is no size {size}: they run from 0 to {len(sizes) - 1}.")
        chosen = min(sizes if size is None else [sizes[size]], key=lambda x: _misfit(x, given))
        raw = {}
        for tensor in chosen["inputs"]:
            name = tensor["name"]
            each = given.get(name, self._state.get(name))
            each = np.zeros(tensor["shape"], tensor["dtype"]) if each is None else each
            raw[name] = self._array(each, tensor)
        return chosen, raw

    def _array(self, given: Any, tensor: Any) -> Any:
        name, shape, axis = tensor["name"], tuple(tensor["shape"]), tensor["channel_axis"]
        if isinstance(given, np.ndarray):
            if given.shape != shape:
                raise BundleError(
                    f"{name!r} takes the shape {list(shape)}, not {list(given.shape)}."
                )
            # A runtime converts bytes faster than floats.
            return given if given.dtype == np.uint8 else np.asarray(given, tensor["dtype"])
        if axis is None:
            raise BundleError(f"{name!r} is no picture. Give an array of shape {list(shape)}.")
        return pixels_of(given, shape, axis, self.manifest)

    def compute(self, size: Any, raw: dict[str, Any], parts: int) -> dict[str, Any]:
        """Run a size's first so many parts. Gives their outputs, and moves the state on."""
        for pair in self.manifest["state"]:
            if "most" in pair and raw[pair["input"]].max() >= pair["most"]:
                raise BundleError(f"The cache is full after {pair['most']} steps. Call reset().")
        known = _Known(size["inputs"], raw)
        for part in size["parts"][:parts]:
            takes_raw = {x["name"] for x in part["inputs"] if x.get("mean")} & set(raw)
            names = [tensor["name"] for tensor in part["inputs"]]
            arrays = [raw[name] if name in takes_raw else known[name] for name in names]
            known.update(zip((x["name"] for x in part["outputs"]), self.run_part(part, arrays)))
            for name, (values, kind) in part.get("constants", {}).items():
                known[name] = np.array(values, kind)
            known.update({name: known[source] for name, source in part.get("copies", {}).items()})
        shapes = {tensor["name"]: tensor["shape"] for tensor in size["inputs"]}
        for pair in self.manifest["state"]:
            self._state[pair["input"]] = known[pair["output"]].reshape(shapes[pair["input"]]).copy()
        return known

    def decoded(
        self,
        size: Any,
        outputs: dict[str, Any],
        given: dict[str, Any],
        threshold: float | None = None,
        iou: float | None = None,
    ) -> list[dict[str, Any]]:
        """The answers in `outputs`, on the first picture of those that were `given`."""
        for tensor in size["inputs"]:
            picture = given.get(tensor["name"])
            if picture is not None and not isinstance(picture, np.ndarray):
                wanted = picture_size(tensor["shape"], tensor["channel_axis"])
                mapping = to_picture(picture.size, wanted, self.manifest)
                return answers_of(size["decoders"], outputs, threshold, iou, mapping, picture.size)
        return answers_of(size["decoders"], outputs, threshold, iou)


class _Known(dict):  # type: ignore[type-arg]
    """Tensors by name. An input is normalised only if a part needs that of the runner."""

    def __init__(self, inputs: Any, raw: dict[str, Any]) -> None:
        super().__init__()
        self._inputs, self._raw = {tensor["name"]: tensor for tensor in inputs}, raw

    def __missing__(self, name: str) -> Any:
        tensor = self._inputs[name]
        array = np.asarray(self._raw[name], tensor["dtype"])
        if tensor["mean"] is not None:
            array = (array - np.float32(tensor["mean"])) / np.float32(tensor["std"])
        return np.asarray(array, tensor["dtype"])


def _opened(given: Any) -> Any:
    if isinstance(given, Frame):
        return given
    if not isinstance(given, (str, os.PathLike)):
        return upright(given) if hasattr(given, "getexif") else np.asarray(given)
    from PIL import Image

    with Image.open(given, formats=PICTURE_FORMATS) as image:
        return upright(image).copy()


def _misfit(size: Any, given: dict[str, Any]) -> tuple[int, float, int]:
    """Arrays need their own shape. Pictures get the smallest size that shrinks them least."""
    wrong, shrinking, pixels = 0, 1.0, 0
    for tensor in size["inputs"]:
        each = given.get(tensor["name"])
        if isinstance(each, np.ndarray):
            wrong += list(each.shape) != tensor["shape"]
        elif each is not None and tensor["channel_axis"] is not None:
            width, height = picture_size(tensor["shape"], tensor["channel_axis"])
            shrinking = max(shrinking, each.size[0] / width, each.size[1] / height)
            pixels += width * height
    return wrong, shrinking, pixels
