"""Finding the weights in a checkpoint, and loading them only if they fit the model exactly."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...errors import InputError
from .job import ExportJob, brief

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Counters that training and profilers leave behind. No result depends on them.
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params", "n_averaged")


def entries(saved: Any, key: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The checkpoint and what is nested in it, each with its path."""
    yield key, saved
    if depth == 0 or isinstance(saved, torch.nn.Module | torch.Tensor):
        return
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved[:8]))
    elif not isinstance(saved, Mapping):
        saved = getattr(saved, "__dict__", {})  # Such as an object that holds the average.
    for name, value in saved.items():
        yield from entries(value, f"{key}/{name}" if key else str(name), depth - 1)


def choose(found: list[tuple[str, Any]], job: ExportJob) -> Any:
    """Prefer the moving average of the weights, as training frameworks do when they export."""

    def rank(key: str) -> int:
        words = re.split(r"[^a-z]+", key.lower())
        usual = ("model", "net", "network", "state_dict", "model_state_dict")
        return 0 if "ema" in words else 1 if key in usual else 2

    best = min(rank(key) for key, _ in found)
    keys = [key for key, _ in found if rank(key) == best]
    if len(keys) > 1 and best != 1:
        raise InputError(
            f"{job.path} holds several models that would do: {', '.join(map(repr, keys[:8]))}. "
            "Save the one that you want in a file of its own."
        )
    if others := [repr(key) for key, _ in found if key != keys[0]]:
        job.notes.append(f"Took the checkpoint's {keys[0]!r}, not {' or '.join(others[:4])}.")
    elif best != 1 and keys[0]:
        job.notes.append(f"Took the checkpoint's {keys[0]!r}.")
    return dict(found)[keys[0]]


def _candidates(saved: Any, wanted: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every state dict in the checkpoint, under each prefix that the model's keys have there."""
    own = {_WRAPPERS.sub("", name): name for name in wanted}
    for key, value in entries(saved):
        state = value.state_dict() if isinstance(value, torch.nn.Module) else value
        if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
            continue
        bare = {_WRAPPERS.sub("", str(name)): tensor for name, tensor in state.items()}
        first = next(iter(own), "")
        prefixes = [name.removesuffix(first) for name in bare if name.endswith(f".{first}")]
        for prefix in dict.fromkeys(["", *prefixes]):
            part: Any = OrderedDict()
            for name, tensor in bare.items():
                if name.startswith(prefix):
                    part[own.get(name[len(prefix) :], name[len(prefix) :])] = tensor
            if list(part) == list(state) and hasattr(state, "_metadata"):
                part._metadata = state._metadata  # The version of each layer's format.
            yield "/".join(filter(None, (key, prefix))), part


def load_into(model: Any, saved: Any, job: ExportJob) -> None:
    own = model.state_dict()
    candidates = list(_candidates(saved, list(own)))
    if not candidates:
        raise InputError(f"{job.path} holds no weights. Save model.state_dict(), and give that.")

    def fit(state: dict[str, Any]) -> int:
        return sum(name in own and not name.endswith(_COUNTERS) for name in state)

    best = max(fit(state) for _, state in candidates)
    fitting = [(key, state) for key, state in candidates if fit(state) == best]
    state = choose(fitting if best else fitting[:1], job)
    cure = "Give the factory, and the arguments, that the model was trained with."
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {job.path} do not fit {job.options.factory}: {brief(error)}. {cure}"
        ) from None
    # Tied weights are stored once.
    loaded = {own[name].data_ptr() for name in state if torch.is_tensor(own.get(name))}
    missing = [name for name in result.missing_keys if own[name].data_ptr() not in loaded]
    problems = [
        f"{who} {len(names)} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        for who, keys in (("the file lacks", missing), ("the model lacks", result.unexpected_keys))
        if (names := [name for name in keys if not name.endswith(_COUNTERS)])
    ]
    if problems:
        raise InputError(
            f"The weights in {job.path} do not fit {job.options.factory}: "
            f"{', and '.join(problems)}. {cure}"
        )
