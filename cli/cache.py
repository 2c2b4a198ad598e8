"""`npuopt cache [show|clear]`."""

from __future__ import annotations

import argparse

from ..driver.cache import LIMIT_VARIABLE, Cache
from .console import make_console, say


def run(args: argparse.Namespace) -> int:
    """Say what the cache holds, after clearing it if that is asked. The toolchains stay."""
    cache = Cache.of_user()
    if args.action == "clear":
        cache.shrink(0)
    sizes = [size for _, size in cache.entries()]
    held = (
        f"{len(sizes)} {'result' if len(sizes) == 1 else 'results'} in {sum(sizes) / 1e6:,.1f} MB"
    )
    limit = f"{cache.limit / 1e9:g} GB, which {LIMIT_VARIABLE} sets"
    say(make_console(), f"{cache.folder} holds {held}. Its limit is {limit}.")
    return 0
