"""Transcripts of the same clips: by the export in floats, and by its bundle in the simulator."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...codegen import Backend, Environment
from ...codegen.bundle.sessions import BundleError
from ...codegen.bundle.transcriber import greedy
from ...errors import InputError
from ...files import scratch_folder
from ...frontend.normalization import Array, Sample
from ...frontend.whisper import EXPORT_AGAIN, HIDDEN, TOKEN, Export
from ...rewrite.progress import Progress
from ...verify.runtime import CannotRun, open_session, run_session

FEATURES = "input_features"


@dataclass(frozen=True)
class Heard:
    """What the float model makes of up to 30 seconds of sound."""

    spectrogram: Array
    tokens: list[int]  # With the prompt.
    cross: Sample  # The keys and values of the encoder's output. They stay on disk.

    def steps(self, most: int) -> list[Sample]:
        """The decoder's inputs at each step, but for its state."""
        return [{TOKEN: np.array([[token]]), **self.cross} for token in self.tokens[:most]]


class _Original:
    """One of the export's files, which takes what it needs of the tensors that are known."""

    def __init__(self, file: Path) -> None:
        self._session = open_session(str(file), threads=0)

    def run(self, known: Sample) -> Sample:
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        results = run_session(
            self._session, {x.name: known[x.name] for x in inputs if x.name in known}
        )
        return {x.name.replace("present", "past_key_values"): y for x, y in zip(outputs, results)}


def hear_in_floats(
    export: Export, spectrograms: Sequence[Array], scratch: Path, progress: Progress
) -> list[Heard]:
    """As optimum runs its three files, with a cache that grows."""
    heard = []
    try:
        models = [_Original(x) for x in (export.encoder, export.first_decoder, export.decoder)]
        for index, spectrogram in enumerate(spectrograms):
            progress("Transcribing in floats", index / len(spectrograms))
            tokens, known = _decode(export, spectrogram, *models)
            cross = {
                x: _on_disk(known[x], scratch / f"{index}.{x}.npy") for x in export.cross_shapes
            }
            heard.append(Heard(spectrogram, tokens, cross))
    except (CannotRun, BundleError, LookupError) as error:
        cause = str(error).rstrip(".")
        raise InputError(
            f"{export.encoder.parent} does not run as a Whisper in float32: {cause}. {EXPORT_AGAIN}"
        ) from None
    return heard


def _decode(
    export: Export, spectrogram: Array, encoder: _Original, first: _Original, later: _Original
) -> tuple[list[int], Sample]:
    known, count = {HIDDEN: encoder.run({FEATURES: spectrogram})["last_hidden_state"]}, 0

    def step(token: int) -> Array:
        nonlocal count
        known.update({TOKEN: np.array([[token]]), "cache_position": np.array([count])})
        known.update((later if count else first).run(known))
        count += 1
        return known["logits"]

    return greedy(step, export.rules, export.positions)[0], known


def _on_disk(array: Array, file: Path) -> Array:
    np.save(file, array)
    return np.asarray(np.load(file, mmap_mode="c"))


def hear_in_simulator(
    bundle: Path, spectrograms: Sequence[Array], backend: Backend, timeout: float
) -> tuple[list[list[int]], str]:
    """The tokens that the bundle's own runner gives, and why it did not finish, if so."""
    python = Environment(backend).require()
    with scratch_folder() as scratch:
        files = [scratch / f"{index}.npy" for index in range(len(spectrograms))]
        for file, spectrogram in zip(files, spectrograms):
            np.save(file, spectrogram)
        command = [sys.executable, str(bundle / "run.py"), "--json", *map(str, files)]
        command += ["--on", "simulator", "--python", str(python)]
        variables = Environment(backend).variables(python) | {"TMPDIR": str(scratch)}
        try:
            done = subprocess.run(command, env=variables, timeout=timeout, capture_output=True)
        except subprocess.TimeoutExpired:
            return (
                [],
                f"the simulator took over {timeout:g} s. Raise --timeout, or give less --data",
            )
    found = [json.loads(line)["tokens"] for line in done.stdout.splitlines()]
    if len(found) == len(files):
        return found, ""
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")
    return [], f"the bundle's runner stopped: {said or 'no message'}"
