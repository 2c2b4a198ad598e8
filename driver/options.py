"""Everything that a caller can ask of a run. The command line's flags map onto it one to one."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ..codegen.request import DEFAULT_TIMEOUT
from ..errors import InputError
from ..frontend.arguments import parse_input_shape
from ..frontend.images import Preparation
from ..frontend.interface import GivenShapes
from ..frontend.normalization import check_statistics
from ..frontend.pytorch import TorchOptions
from ..frontend.source import ModelLike, Source, as_onnx
from ..rewrite.bounds import Bounds
from ..rewrite.progress import Progress, silent
from ..rewrite.rule import Pass, Rule
from ..verify.recognise import require_task
from ..verify.tasks import Scorer
from .budget import DEFAULT_BUDGET


class _Default(float):
    """A number that the caller did not give, which can be told from an equal one that they did."""


PathLike = str | os.PathLike[str]
DEFAULT_MIN_COSINE = _Default(0.9)  # TPU-MLIR's own default for INT8.
OWN_CALIBRATION = "npuopt"
BOUND_NAMES = tuple(each.name for each in fields(Bounds))


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `optimize` and `check`."""

    input_shapes: Mapping[str, Sequence[int]] | Sequence[Any] = ()
    input_values: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    data: PathLike | Sequence[PathLike] | Sequence[Mapping[str, Any]] | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    channel_order: str = "rgb"
    resize: str | None = None  # How pictures get the input's size. None stretches them.
    skip: Sequence[str] = ()
    enable: Sequence[str] = ()
    simplify: bool = False
    limits: Mapping[str, int | None] = field(default_factory=dict)
    plugins: Sequence[PathLike] = ()
    rules: Sequence[Rule | Pass] = ()
    float32: bool = False
    dequantize: bool = False
    split_host: bool = False
    max_host_share: float = 20  # The percentage of the multiply-adds that a split may move.
    tune: bool = False
    budget: float = DEFAULT_BUDGET  # Seconds of compiling, for `tune` or for `reduce`.
    trust_pickle: bool = False
    source: PathLike | None = None
    factory: str | None = None
    progress: Progress = silent
    command: str = ""  # The user's command line, for a refusal to repeat with more flags.

    def __post_init__(self) -> None:
        for name in ("outputs", "skip", "enable", "plugins", "input_shapes"):
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [value])
            elif value is None:
                object.__setattr__(self, name, ())
        check_statistics(self.mean or (), self.std or ())
        _ = self.preparation  # It refuses what it does not know.
        if not 0 <= self.max_host_share <= 100:
            raise InputError("--max-host-share is a percentage, from 0 to 100.")
        if not self.budget > 0:
            raise InputError("--budget must be above 0 seconds.")

    @property
    def shapes(self) -> GivenShapes:
        """`input_shapes` as pairs: it may be a mapping, one shape, or a list of shapes or texts."""
        given = self.input_shapes
        try:
            if isinstance(given, Mapping):
                return [(name, tuple(map(int, sizes))) for name, sizes in given.items()]
            if len(given) and not isinstance(given[0], Sequence):
                given = [given]
            return [
                parse_input_shape(item) if isinstance(item, str) else (None, tuple(map(int, item)))
                for item in given
            ]
        except (TypeError, ValueError):
            raise InputError("input_shapes takes whole numbers: {'x': [1, 3, 224, 224]}.") from None

    @property
    def preparation(self) -> Preparation:
        """How pictures become inputs."""
        return Preparation(self.channel_order.lower(), (self.resize or "stretch").lower())

    @property
    def bounds(self) -> Bounds:
        """npuopt's own limits, with those of `limits` in place."""
        given = {name: value for name, value in self.limits.items() if name in BOUND_NAMES}
        return Bounds(**{name: 2**62 if value is None else value for name, value in given.items()})

    def open(self, model: ModelLike, scratch: Path) -> Source:
        """The model as these options prepare it."""
        folder = None if self.source is None else Path(self.source)
        torch = TorchOptions(self.shapes, self.trust_pickle, folder, self.factory, self.command)
        file, notes = as_onnx(model, torch, scratch)
        return Source(file, self.shapes, self.input_values or {}, self.outputs, self.bounds, notes)


@dataclass(frozen=True)
class CompileOptions:
    """How to compile. The compiled file computes (x - mean) / std itself, on every chip."""

    quantize: str | None = None  # One of the chip's precisions. None is its default.
    mean: Sequence[float] = ()  # One number, or one for each channel in the model's order.
    std: Sequence[float] = ()
    channel_order: str = "rgb"  # The order that the model takes. Nothing swaps it later.
    min_cosine: float = DEFAULT_MIN_COSINE  # If given, it alone judges an INT8 build's outputs.
    timeout: float = DEFAULT_TIMEOUT  # Seconds for the compiler, and again for the simulator.
    simulate: bool = True
    keep_script: bool = False  # Also write a folder that repeats the build without npuopt.
    cores: int | None = None  # How many of the NPU's cores share one run.
    integer_io: bool = False  # The compiled file takes and gives integers, and converts nothing.
    vendor_options: Mapping[str, object] = field(default_factory=dict)  # Passed on as they are.
    bundle: PathLike | None = None  # A folder to write, which runs the model on a board.


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    """How to make an INT8 model from the samples in `data`, and how to judge it."""

    calibration: str = OWN_CALIBRATION  # Or "vendor", or the name of one of the vendor's methods.
    ranges: PathLike | None = None  # A range table to obey.
    task: str | Scorer | None = None  # None tells it from the outputs.
    labels: PathLike | Sequence[int] | None = None  # Each sample's class.
    max_loss: float | None = None  # In points. None is the task's own limit, as for the next.
    min_db: float | None = None
    max_slowdown: float = 15  # The percentage of time that layers in floats may add.

    def __post_init__(self) -> None:
        require_task(self.task)
        for name in ("max_loss", "min_db", "max_slowdown"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} takes a number from 0 up.")


def judges_by_cosine(compiling: CompileOptions | None) -> bool:
    """Whether the caller gave `min_cosine`."""
    return compiling is not None and not isinstance(compiling.min_cosine, _Default)


def require_sound(compiling: CompileOptions) -> None:
    """Raise InputError for a setting that suits no model and no chip."""
    if not -1 <= compiling.min_cosine <= 1:
        raise InputError(f"--min-cosine runs from -1 to 1, and {compiling.min_cosine:g} does not.")
    if not compiling.timeout > 0:
        raise InputError("A time limit must be above 0 seconds.")


def with_one_normalization(options: Options, compiling: CompileOptions) -> Options:
    """The check and the compiled file must mean the same by a sample, whichever was told how."""
    shared: dict[str, Any] = {}
    for name, default in (("mean", ()), ("std", ()), ("channel_order", ("r", "g", "b"))):
        given = {tuple(value): value for x in (options, compiling) if (value := getattr(x, name))}
        given.pop(default, None)
        if len(given) > 1:
            raise InputError(f"optimize and CompileOptions differ on {name}. Give it once.")
        if given:
            shared[name] = given.popitem()[1]
    return replace(options, **shared)
