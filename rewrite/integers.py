"""What there is to know of how a chip computes in 8-bit integers."""

from __future__ import annotations

from dataclasses import dataclass

from ..irgraph.kinds import RESHAPES, operators


@dataclass(frozen=True, kw_only=True)
class Integers:
    """A chip's integer arithmetic, as its compiler sets it up."""

    source: str
    operators: frozenset[str]  # These have an integer form. Any other runs in floats.
    keeps_scale: frozenset[str]  # The result of these has the scale of their input.
    # Without zero points, a tensor is signed if it can be negative, and else unsigned.
    zero_points: bool
    always_signed: bool = False  # Without zero points: even a tensor that is never negative.
    unsigned: bool = False  # With zero points: whether tensors are uint8, and not int8.
    weight_zero_points: bool = False
    per_channel_weights: bool = True
    bias_bits: int = 32
    # A layer's sum is only shifted right: its three scales differ by a power of two.
    shift_only: bool = False
    # An Add or a Concat first scales each operand by a multiplier of this many bits, and rounds it.
    multiplier_bits: int | None = None
    unsigned_needs_relu: bool = False  # Without one, a Conv's uint8 result stops at 127.
    rounds_half_up: bool = False  # Otherwise to the even neighbour.
    largest_pool: int | None = None  # A window of more elements is pooled in floats.
    batched_products: bool = True  # Whether a MatMul of more than two axes has an integer form.
    blends_in_resize: bool = True  # If not, only repeating pixels has an integer form.
    float_products: bool = True  # Whether a Conv in floats is fast enough to be worth having.
    only_integers: bool = False  # Whether the NPU has no floats at all.
    has_int16: bool = False  # Whether single layers can run in that, where others have floats.
    only_int8: frozenset[str] = frozenset()  # The operators that cannot.
    passes: tuple[str, ...] = ()  # Optional ones that do beforehand what the compiler will do.

    @property
    def can_lift(self) -> bool:
        """Whether a layer of an INT8 build can run in anything finer."""
        return self.has_int16 or not self.only_integers

    def lifts(self, op_type: str) -> bool:
        """Whether a layer of this operator can."""
        return self.can_lift and op_type not in self.only_int8

    @property
    def finer(self) -> str:
        """What messages call that precision."""
        return "INT16" if self.has_int16 else "floats"


@dataclass(frozen=True, kw_only=True)
class ShortWeights:
    """How a compiler rounds the weights of a build whose activations stay in FP16."""

    source: str
    bits: int
    group: int  # So many inputs of an output share a scale. A wider kernel has one for them all.
    has_zero_points: bool
    operators: frozenset[str]
    has_partial_groups: bool  # If not, a layer whose inputs do not divide keeps its floats.

    @property
    def layers(self) -> str:
        """Those that it applies to, in words."""
        width = "" if self.has_partial_groups else f" of a multiple of {self.group} inputs"
        return f"{' and '.join(sorted(self.operators))} layers{width}"


MOVING_OPERATORS = RESHAPES | operators("""
    DepthToSpace Expand Gather GlobalMaxPool Identity MaxPool Pad Relu Resize Slice SpaceToDepth
    Split Tile Transpose Upsample
""")
AVERAGES = operators("AveragePool GlobalAveragePool")
USUAL_OPERATORS = (MOVING_OPERATORS | AVERAGES) | operators("""
    Add BatchNormalization Clip Concat Conv ConvTranspose Elu Gemm HardSigmoid HardSwish LeakyRelu
    MatMul Mul PRelu Sigmoid Softplus Sub Tanh
""")
