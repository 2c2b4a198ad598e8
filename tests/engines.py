"""Targets with no limits, whose engines make the speed rules' sums come out in a known way."""

from dataclasses import replace

from npuopt import Target, get_target

# Few lanes, and every map goes through memory.
NARROW = Target(name="narrow", engine=get_target("rk3588").engine)
# Many lanes and slow activations, and maps stay on the chip.
WIDE = Target(name="wide", engine=get_target("bm1684").engine)


def with_engine(target, **changes):
    return replace(target, engine=replace(target.engine, **changes))


# Only arithmetic counts, so that rules also pay on the tiny maps of a test.
FAST_MEMORY = with_engine(NARROW, elements_per_cycle=1e9, pixel_lanes=1, step_cycles=1)
