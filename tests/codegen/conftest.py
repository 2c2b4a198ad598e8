import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from npuopt.codegen import Compiler, get_toolchain, locate
from npuopt.targets import get_target

sys.path.append(str(Path(__file__).parent))  # For compiler_graphs.


@pytest.fixture(scope="session")
def installed():
    """Gives a chip's target, or skips the test if its toolchain is missing."""

    def target_of(chip):
        target = get_target(chip)
        if locate(target.toolchain) is None:
            toolchain = get_toolchain(target.toolchain)
            pytest.skip(f"{toolchain.title} is not installed. {toolchain.how_to_get}")
        return target

    return target_of


@pytest.fixture(scope="session")
def compiler_for(installed):
    compilers = {}
    with ExitStack() as stack:

        def get(chip):
            if chip not in compilers:
                compilers[chip] = stack.enter_context(Compiler(installed(chip)))
            return compilers[chip]

        yield get
