"""The runner's pool: several frames at once, one on each of the NPU's cores."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .model import Model
from .sessions import BundleError

_MOST_CONTEXTS = 64


class Pool:
    """`with Pool() as pool: for boxes in pool.answers(frames): ...`. Results keep their order.

    By default there is a context for each core, and at least two: on one core, the second
    prepares and decodes while the first one runs.
    """

    def __init__(
        self, folder: Any = None, on: str = "board", python: Any = None, contexts: int | None = None
    ) -> None:
        manifest = Model(folder, on).manifest
        cores = manifest["chip_cores"]
        count = max(cores, 2) if contexts is None else contexts
        if manifest["state"]:
            raise BundleError("This model carries state, so its runs cannot overlap in a pool.")
        if not 1 <= count <= _MOST_CONTEXTS:
            raise BundleError(f"A pool has from 1 to {_MOST_CONTEXTS} contexts, not {count}.")
        places = [index % cores if cores > 1 else None for index in range(count)]
        self.models = [Model(folder, on, python, core) for core in places]
        self._threads = [ThreadPoolExecutor(1) for _ in places]

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
        for model in self.models:
            model.close()

    def map(self, work: Callable[[Model, Any], Any], frames: Iterable[Any]) -> Iterator[Any]:
        """`work(model, frame)` for each frame. It must not change until its result is given."""
        pending: deque[Any] = deque()
        for index, frame in enumerate(frames):
            turn = index % len(self.models)
            pending.append(self._threads[turn].submit(work, self.models[turn], frame))
            # One more than there are contexts, so that none waits for the caller.
            if len(pending) > len(self.models):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def run(self, frames: Iterable[Any], **options: Any) -> Iterator[dict[str, Any]]:
        """`Model.run` for each frame."""
        return self.map(lambda model, frame: model.run(frame, **options), frames)

    def answers(self, frames: Iterable[Any], **options: Any) -> Iterator[list[dict[str, Any]]]:
        """`Model.answers` for each frame."""
        return self.map(lambda model, frame: model.answers(frame, **options), frames)
