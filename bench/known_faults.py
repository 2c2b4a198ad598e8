"""Shows each of a chip's compiler faults: its model fails as it is, and passes once mended.

    python bench/known_faults.py CHIP [NAME ...]

The models are those of tests/fault_catalogue.py. The exit code is the number not shown.
"""

from __future__ import annotations

import sys
from pathlib import Path

import npuopt
from npuopt.targets import compiler_for

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fault_catalogue import FAULTS
from fault_trials import is_right, simulated_error


def main() -> int:
    chip, *chosen = sys.argv[1:]
    faults = {k: v for k, v in FAULTS.items() if chip in v.chips and k in (chosen or FAULTS)}
    shown = 0
    with compiler_for(chip) as compiler:
        for name, fault in faults.items():
            before = simulated_error(compiler, fault, fault.as_exported())
            after = simulated_error(compiler, fault, npuopt.optimize(fault.model(), chip).model)
            is_shown = not is_right(before, fault) and is_right(after, fault)
            shown += is_shown
            texts = [each if isinstance(each, str) else f"{each:.2g}" for each in (before, after)]
            verdict = "shown" if is_shown else "NOT SHOWN"
            print(f"{name:32} {verdict:9} {texts[0][:70]} -> {texts[1][:70]}", flush=True)
    limits = {fault.limit for fault in faults.values()}
    print(f"{chip}: {shown} of {len(faults)} models shown, for {len(limits)} limits")
    return len(faults) - shown


if __name__ == "__main__":
    sys.exit(main())
