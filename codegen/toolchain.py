"""What is known of a vendor's toolchain without running it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..environments import Tool
from ..rewrite.constraint import KnownError
from ..rewrite.target import Target


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What one of a vendor's options is ignored without. An empty field asks for nothing."""

    chips: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    calibration: bool = False  # By the vendor.
    beside: tuple[str, ...] = ()  # One of these other options.


class Toolchain(Tool):
    """The facts by which a model is staged for a vendor's compiler. `Backend` adds the calls."""

    name: str  # What a target's `toolchain` says.
    suffix: str  # Of the compiled file.
    elsewhere = "add --compile --keep-script here and run the build folder there."
    platforms: tuple[str, ...] = ()  # The chips that it builds for, by its own names.
    odd_characters = r"^-|[^\w./:-]"  # What its tables and scripts cannot carry in a name.
    takes_quantised_graph = False  # With Q/DQ pairs round float layers.
    takes_integer_layers = False  # Such as QLinearConv.
    takes_ranges = False  # Whether trained ranges spare it calibration.
    calibration_methods: tuple[str, ...] = ()  # By its own names.
    normalizes_images = False  # Whether its runtime applies mean and std to NCHW images.
    simulated_samples = 3
    chip_suffixes: Mapping[str, str] = {}  # For the chips whose compiled file has another suffix.
    own_options: Mapping[str, str] = {}  # The vendor's that npuopt sets, each with our flag for it.
    option_needs: Mapping[str, Needs] = {}
    known_errors: tuple[KnownError, ...] = ()  # Those that no limit's row has.
    # The ranges that a build leaves. Copied to kept.NAME, they stand for the samples in the next.
    calibration_file = ""
    relays = "^$"  # Matches its functions that pass an error on, and do not say where it arose.
    refusal = ""  # What its simulator logs when the runtime would not load the file.

    def platform(self, target: Target) -> str:
        """The vendor's name for the chip: the target's own if it is one."""
        name = target.name.lower()
        return name if name in self.platforms else target.platform or name

    def suffix_for(self, target: Target) -> str:
        """The suffix of the compiled file for this chip."""
        return self.chip_suffixes.get(self.platform(target), self.suffix)
