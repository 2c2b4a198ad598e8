"""What a bundle takes along: decoders that need numpy alone, each obeying a plain description."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ..irgraph.query import Array
from .clues import Outputs

Spec = dict[str, Any]  # It goes into a manifest, and a C runner obeys it too.
Answer = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_SHIPPED: list[Callable[..., Any]] = []
_decode_tasks: dict[str, Callable[[Spec, Outputs], list[Answer]]] = {}


def ships(function: Function) -> Function:
    """Put a function in every bundle. It may use numpy, and other functions that ship.

    One called `decode_NAME` is the decoder of the task NAME.
    """
    _SHIPPED.append(function)
    if function.__name__.startswith("decode_"):
        _decode_tasks[function.__name__.removeprefix("decode_")] = function
    return function


def decoder_source() -> str:
    """The decoders as text for Python 3.6, which finds numpy under the name `np`."""
    texts = []
    for function in _SHIPPED:
        (tree,) = ast.parse(inspect.getsource(function)).body
        assert isinstance(tree, ast.FunctionDef)
        tree.decorator_list, tree.returns = [], None
        for argument in tree.args.args:
            argument.annotation = None
        texts.append(ast.unparse(tree))
    rows = "".join(f"    {name!r}: decode_{name},\n" for name in _decode_tasks)
    return "\n\n\n".join([*texts, f"_decode_tasks = {{\n{rows}}}\n"])


def field(output: str, width: int, row: int, column: int = 1, start: int = 0) -> Spec:
    """A table within an output: value (i, j) is at `start + i * row + j * column`."""
    return {"output": output, "start": start, "row": row, "column": column, "width": width}


def pixel_field(output: str, maps: Array, channels_last: bool) -> Spec:
    """A row for each pixel of an output whose samples are `maps`, channels first."""
    _, channels, rows, columns = maps.shape
    if channels_last:
        return field(output, channels, row=channels)
    return field(output, channels, row=1, column=rows * columns)


@ships
def _decode_field(outputs: Outputs, table: Spec, count: int) -> Array:
    """The rows of a table within an output."""
    flat = np.ascontiguousarray(outputs[table["output"]], np.float32).reshape(-1)
    if count == 0:
        return np.zeros((0, table["width"]), np.float32)
    steps = (4 * table["row"], 4 * table["column"])
    return np.ndarray((count, table["width"]), np.float32, flat, 4 * table["start"], steps)


@ships
def _decode_scores(scores: Array, activation: str) -> Array:
    """Probabilities, along the last axis."""
    if activation == "sigmoid":
        return np.asarray(1 / (1 + np.exp(-scores.clip(-80, 80))))
    if activation == "softmax":
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
    return scores


@ships
def _decode_class(spec: Spec, index: int) -> Answer:
    """A class, with its name if it has one."""
    names = spec.get("names") or ()
    if 0 <= index < len(names):
        return {"class": int(index), "name": names[index]}
    return {"class": int(index)}


@ships
def _decode_place(answer: Answer, to_picture: Sequence[float], size: Sequence[int] | None) -> None:
    """Move an answer from the model's pixels to the picture's."""
    ax, bx, ay, by = to_picture
    for point in answer.get("points", []) + ([answer["point"]] if "point" in answer else []):
        point[:2] = ax * point[0] + bx, ay * point[1] + by
    if "box" in answer:
        box = np.array(answer["box"]) * [ax, ay, ax, ay] + [bx, by, bx, by]
        if size is not None and "angle" not in answer:
            box = box.clip(0, [size[0], size[1], size[0], size[1]])
        answer["box"] = box.tolist()


@ships
def decode(
    decoders: Sequence[Spec],
    outputs: Outputs,
    to_picture: Sequence[float] = (1, 0, 1, 0),
    size: Sequence[int] | None = None,
) -> list[Answer]:
    """One sample's answers. `to_picture` is a scale and a shift for x, and then for y."""
    answers = []
    for spec in decoders:
        for answer in _decode_tasks[spec["task"]](spec, outputs):
            _decode_place(answer, to_picture, size)
            if len(decoders) > 1:
                answer["output"] = spec["outputs"][0]
            answers.append(answer)
    return answers
