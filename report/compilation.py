"""The record of --compile."""

from __future__ import annotations

from dataclasses import dataclass, field

from .losses import Loss
from .record import Record


@dataclass(frozen=True)
class Layer(Record):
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
class Stored(Record):
    """An input or output as the compiled file describes it. A value is (q - zero_point) * scale."""

    name: str
    dtype: str
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Tensor(Record):
    """An input or output of a compiled file."""

    name: str  # In the user's model.
    shape: tuple[int, ...]  # As the runtime takes or gives it.
    layout: str  # "NHWC" if that is the ONNX tensor's axes 0, 2, 3 and 1, or else "as in ONNX".
    stored: Stored
    mean: tuple[float, ...] = ()  # The file computes (x - mean) / std first.
    std: tuple[float, ...] = ()


@dataclass(frozen=True)
class Interface(Record):
    """A compiled file's inputs and outputs, in its own order, and what can load it."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    runtime: str


@dataclass(frozen=True)
class OutputCheck(Record):
    """One output of the simulator against onnxruntime. A figure that has no value is None."""

    name: str
    verdict: str  # "agrees", "differs" or "not checked".
    error: float | None = None  # Relative L2; for whole numbers, the share that differ.
    bound: float | None = None  # The most that `error` may be. None when judged by cosine.
    cosine: float | None = None  # The lowest over the samples.
    detail: str = ""

    @property
    def figures(self) -> dict[str, str]:
        """Its error, bound and cosine as text, or empty."""
        numbers = {
            "error": (self.error, ".2g"),
            "bound": (self.bound, ".2g"),
            "cosine": (self.cosine, ".4f"),
        }
        return {name: "" if x is None else format(x, how) for name, (x, how) in numbers.items()}


@dataclass
class Compilation(Record):
    """What --compile did with one part."""

    toolchain: str
    precision: str
    ok: bool = False  # The file was written. `checked` says whether it is known to be right.
    checked: bool = False  # The simulator ran, and shows that the file gives the model's answers.
    cause: str | None = None  # One line, unless `ok`.
    artifact: str | None = None
    log: str | None = None
    build_folder: str | None = None
    estimate: int | None = None  # The compiler's own, in `unit`. No board measured it.
    unit: str = "cycles"
    milliseconds: float | None = None
    traffic_kb: float | None = None
    layers: tuple[Layer, ...] = ()
    cpu_layers: tuple[Layer, ...] = ()
    outputs: tuple[OutputCheck, ...] = ()
    notes: list[str] = field(default_factory=list)
    advice: str = ""  # What to try next, if the toolchain ran and it is not `ok`.
    interface: Interface | None = None
    reference: str = "the original"  # What the simulator is compared with.
    microseconds: float | None = None  # Estimated, for this very build with its conversions.
    declined: bool = False  # The caller turned the simulator off.
    losses: list[Loss] = field(default_factory=list)  # Of the simulator's own answers, if measured.
