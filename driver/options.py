"""Everything that a caller can ask of a run. Nothing slow is imported, since --help reads this."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from ..frontend.arguments import parse_input_shape, parse_input_value, parse_numbers
from ..frontend.texts import parse_limit, parse_names, parse_vendor_option
from ..rewrite.progress import Progress, silent
from .rows import Checked, Group, option

if TYPE_CHECKING:
    from ..rewrite.rule import Pass, Rule
    from ..tasks import Scorer
    from .cache import StepCache

PathLike = str | os.PathLike[str]
OWN_CALIBRATION = "npuopt"
DEFAULT_TIMEOUT = 1800.0
_ANY_SIZE, _ANY_TIME = (0, sys.float_info.max), (sys.float_info.min, float("inf"))

INPUTS = Group("inputs and outputs", "inputs.md")
STREAMS = Group("text, sound and state", "text-and-speech.md")
PYTORCH = Group("PyTorch checkpoints", "inputs.md")
REWRITING = Group("rewriting", "passes.md")
HOST = Group("what does not suit the NPU", "when-it-does-not-fit.md")
INT8 = Group("INT8 and accuracy", "int8.md")
COMPILING = Group("compiling", "compiling.md")
GROUPS = (INPUTS, STREAMS, REWRITING, HOST, PYTORCH, INT8, COMPILING)


def _each(parse: Callable[[str], tuple[str, Any]]) -> Callable[[Iterable[str]], dict[str, Any]]:
    return lambda texts: dict(map(parse, texts))


def _shapes(texts: list[str]) -> list[str]:
    """A typing mistake is reported before any slow import."""
    for text in texts:
        parse_input_shape(text)
    return texts


@dataclass(frozen=True, kw_only=True)
class InputOptions(Checked):
    """How to read a model and its samples."""

    input_shapes: Mapping[str, Sequence[int]] | Sequence[Any] = option(
        (),
        INPUTS,
        "[NAME:]1,3,224,224",
        help="fix a shape; an open batch alone is 1",
        spelling="--input-shape",
        many=True,
        read=_shapes,
    )
    batch: int | None = option(
        None, INPUTS, "N", help="take so many samples at once", read=int, within=(1, 1024)
    )
    input_values: Mapping[str, Any] = option(
        {},
        INPUTS,
        "NAME:VALUE",
        help="bind an input to a constant",
        spelling="--input-value",
        many=True,
        read=_each(parse_input_value),
    )
    outputs: Sequence[str] = option(
        (), INPUTS, "A,B", help="cut the graph at these tensors", many=True, read=parse_names
    )
    data: PathLike | Sequence[PathLike] | Sequence[Mapping[str, Any]] | None = option(
        None,
        INPUTS,
        "PATH",
        help="samples: .npz, .npy, images, sound, text, a folder or a list",
        many=True,
    )
    mean: Sequence[float] = option(
        (), INPUTS, "R,G,B", help="samples become (x - mean) / std", read=parse_numbers
    )
    std: Sequence[float] = option(
        (),
        INPUTS,
        "R,G,B",
        help="in the model's channel order; images are 0-255",
        read=parse_numbers,
    )
    channel_order: str | None = option(
        None, INPUTS, "rgb|bgr", help="what the model takes (rgb by default)"
    )
    resize: str | None = option(
        None, INPUTS, "HOW", help="for images: stretch (the default), letterbox, pad or crop"
    )
    interpolation: str | None = option(
        None, INPUTS, "WHOSE", help="opencv (with padding), pillow (without) or pillow-bicubic"
    )
    pad_value: int | None = option(None, INPUTS, "BYTE", help="of the padding: 114", read=int)
    crop_from: int | None = option(
        None, INPUTS, "PIXELS", help="the shorter side before the crop, such as 256", read=int
    )
    tokenizer: PathLike | None = option(
        None, STREAMS, "FILE", help="the model's tokenizer.json, for lines of text", needs="data"
    )
    sample_rate: int | None = option(
        None,
        STREAMS,
        "HZ",
        help="the model's rate, for recordings",
        read=int,
        within=(1000, 768000),
        needs="data",
    )
    hop: int | None = option(
        None,
        STREAMS,
        "SAMPLES",
        help="from one frame of sound to the next, if they overlap",
        read=int,
        within=(1, 1e8),
        needs="data",
    )
    state: Mapping[str, str] | Sequence[str] = option(
        (), STREAMS, "IN=OUT", help="an output feeds an input at the next step; or auto", many=True
    )
    cache_length: int | None = option(
        None,
        STREAMS,
        "TOKENS",
        help="fix the length of a key-value cache that grows",
        read=int,
        within=(2, 2048),
    )
    limits: Mapping[str, int | None] = option(
        {},
        REWRITING,
        "NAME=VALUE",
        help="change a limit, or drop it with =off",
        spelling="--limit",
        many=True,
        read=_each(parse_limit),
    )
    trust_pickle: bool = option(
        False, PYTORCH, "", help="let the file run the code that it holds", runs_code=True
    )
    source: PathLike | None = option(
        None, PYTORCH, "DIR", help="the folder with the model's Python code", runs_code=True
    )
    factory: str | None = option(
        None,
        PYTORCH,
        "MODULE:CALLABLE",
        help="builds the model for a file of weights",
        runs_code=True,
    )
    progress: Progress = silent
    command: str = ""  # The user's command line, for a refusal to repeat with more flags.


@dataclass(frozen=True, kw_only=True)
class RewriteOptions(InputOptions):
    """And which rules to run on it."""

    skip: Sequence[str] = option(
        (), REWRITING, "PASS", help="leave out a pass or a rule", many=True, read=parse_names
    )
    enable: Sequence[str] = option(
        (), REWRITING, "PASS", help="add an optional pass", many=True, read=parse_names
    )
    simplify: bool = option(
        False, REWRITING, "", help="run onnx-simplifier first, and check its result"
    )
    plugins: Sequence[PathLike] = option(
        (),
        REWRITING,
        "FILE.py|MODULE",
        help="load your own rules, targets and backends",
        spelling="--plugin",
        runs_code=True,
        many=True,
    )
    rules: Sequence[Rule | Pass] = ()
    float32: bool = option(False, REWRITING, "", help="narrow a float64 model (not exact)")
    dequantize: bool = option(
        False, REWRITING, "", help="make floats and ranges of a quantised model (not exact)"
    )
    max_host_share: float = option(
        20,
        HOST,
        "PERCENT",
        help="the share of the multiply-adds that may move",
        read=float,
        within=(0, 100),
        needs="split_host",
    )


@dataclass(frozen=True, kw_only=True)
class FitOptions(RewriteOptions):
    """And what may be done where the rules are not enough."""

    split_host: bool = option(False, HOST, "", help="move it to OUT.pre.onnx and OUT.post.onnx")
    budget: float = option(
        600,
        COMPILING,
        "SECONDS",
        help="the time for --tune, or for reduce",
        read=float,
        within=_ANY_TIME,
        needs="tune",
    )


@dataclass(frozen=True)
class CompileOptions(Checked):
    """How to compile. The compiled file computes (x - mean) / std itself, on every chip."""

    quantize: str | None = option(
        None, COMPILING, "MODE", help="int8, auto, or another of the chip's precisions"
    )
    _: KW_ONLY
    min_cosine: float | None = option(
        None,
        COMPILING,
        "X",
        help="one more bound: each output's least cosine to floats",
        read=float,
        within=(-1, 1),
        needs="compile",
    )
    timeout: float = option(
        DEFAULT_TIMEOUT,
        COMPILING,
        "SECONDS",
        help="for the compiler, and again for the simulator",
        after_quantizing=True,
        read=float,
        within=_ANY_TIME,
        needs="compile",
    )
    simulate: bool = option(
        True,
        COMPILING,
        "",
        help="compile without checking the result",
        after_quantizing=True,
        spelling="--no-simulate",
        needs="compile",
    )
    keep_script: bool = option(
        False,
        COMPILING,
        "",
        help="leave a folder that repeats the build",
        after_quantizing=True,
        needs="compile",
    )
    cores: int | None = option(
        None,
        COMPILING,
        "N",
        help="how many of the NPU's cores share one run",
        read=int,
        needs="compile",
    )
    integer_io: bool = option(
        False, COMPILING, "", help="the compiled file takes and gives integers", needs="compile"
    )
    vendor_options: Mapping[str, object] = option(
        {},
        COMPILING,
        "NAME=VALUE",
        help="pass an option to the vendor's compiler",
        after_quantizing=True,
        spelling="--vendor-option",
        many=True,
        read=_each(parse_vendor_option),
        runs_code=True,  # A vendor's tools may hand it to a shell.
        needs="compile",
    )
    bundle: PathLike | None = option(
        None,
        COMPILING,
        "DIR",
        help="compile, and write a folder that runs it on the board",
        is_written=True,
    )
    class_names: PathLike | None = option(
        None, COMPILING, "FILE", help="for a bundle's answers: a name a line", needs="bundle"
    )
    with_plain: bool = option(
        False,
        COMPILING,
        "",
        help="also put a build without the speed passes in the bundle, to compare on the board",
        needs="bundle",
    )


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Checked):
    """How to make an INT8 model from the samples in `data`, and how to judge what is built."""

    calibration: str = option(
        OWN_CALIBRATION, INT8, "WHO", help="npuopt, vendor, or a vendor's method", needs="quantize"
    )
    ranges: PathLike | None = option(
        None,
        INT8,
        "FILE",
        help="obey this range table, such as an edited OUT.ranges.json",
        needs="quantize",
    )
    task: str | Scorer | None = option(
        None,
        INT8,
        "NAME",
        help="what the outputs mean, such as classes, boxes, masks or text",
        needs="quantize",
    )
    labels: PathLike | Sequence[int] | None = option(
        None,
        INT8,
        "FILE",
        help="each sample's class: lines of [FILE NAME] NUMBER",
        needs="quantize",
    )
    max_loss: float | None = option(
        None,
        INT8,
        "POINTS",
        help="the most that the task's measure may fall",
        read=float,
        within=_ANY_SIZE,
        needs="quantize",
    )
    min_db: float | None = option(
        None,
        INT8,
        "DB",
        help="the least PSNR of pictures, or SNR of outputs without a task",
        read=float,
        within=_ANY_SIZE,
        needs="quantize",
    )
    max_slowdown: float = option(
        100,
        INT8,
        "PERCENT",
        help="the time that layers in floats may add, where the limit needs them",
        read=float,
        within=_ANY_SIZE,
        needs="quantize",
    )

    @property
    def steers(self) -> bool:
        """Whether it asks for something that only npuopt's own quantiser can do."""
        return self.ranges is not None or self.max_slowdown != QuantizeOptions.max_slowdown


@dataclass(frozen=True, kw_only=True)
class Options(FitOptions):
    """The keywords of `optimize`."""

    tune: bool = option(
        False, COMPILING, "", help="let the compiler choose among the optional passes"
    )
    output: PathLike | None = None
    compile: CompileOptions | None = None
    quantize: QuantizeOptions | None = None
    cache: StepCache | None = None  # The command line's.
