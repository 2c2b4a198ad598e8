"""Sound files as frames of a waveform, or as Whisper's spectrogram."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .extras import from_extra
from .log_mel import MEL_COLUMNS, MEL_HOP, MEL_RATE, log_mel
from .normalization import Array, InputSpec

SUFFIXES = frozenset((".wav", ".flac", ".ogg", ".mp3"))
MOST_SECONDS = 3600
_SPEECH_RATES = (8000, 16000)  # No recorder defaults to these, so they were chosen for the model.
_LONGEST_OPEN = 30  # Seconds.
_WHISPER_SHAPES = ((80, MEL_COLUMNS), (128, MEL_COLUMNS))
# An input that is shorter than this holds mel bands, and an odd one up to the next a spectrum.
_SHORTEST_FRAME, _WIDEST_SPECTRUM = 160, 2049
_KEPT = 8  # Decoded recordings.


def is_recording(file: Path) -> bool:
    """By its suffix, or by the mark that a WAV file begins with."""
    if file.suffix.lower() in SUFFIXES:
        return True
    with file.open("rb") as stream:
        return stream.read(12)[8:] == b"WAVE"


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    with from_extra("audio", f"Reading {file}"):
        import soundfile

    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            if not 0 < sound.frames <= MOST_SECONDS * sound.samplerate:
                length = "is over an hour long. Cut it" if sound.frames else "is empty. Remove it"
                raise InputError(f"The recording {file} {length}.")
            yield sound
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"Cannot read the recording {file}: {error.error_string.rstrip('.')}. Save it as WAV,"
            " or leave it out of --data."
        ) from None


def _decode(file: Path, rate: int) -> Array:
    """One channel, from -1 to 1."""
    with _opened(file) as sound:
        wave, own_rate = sound.read(dtype="float32", always_2d=True).mean(axis=1), sound.samplerate
    if not np.isfinite(wave).all():
        raise InputError(f"The recording {file} holds NaN or infinity. Leave it out of --data.")
    if own_rate == rate:
        return np.asarray(wave)
    with from_extra("audio", f"Resampling {file}"):
        import soxr

    return np.asarray(soxr.resample(wave, own_rate, rate))


class Recordings:
    """Cuts recordings into a model's frames, which are decoded only when they are used."""

    def __init__(self, rate: int | None, hop: int | None) -> None:
        """`rate` is the model's. Without it, the first recording decides."""
        self._rate, self._hop, self._is_stated = rate, hop, rate is not None
        self._decode = lru_cache(maxsize=_KEPT)(_decode)
        self._resampled: list[Path] = []
        self._mixed: list[Path] = []

    def _length(self, file: Path) -> int:
        """In samples at the model's rate."""
        with _opened(file) as sound:
            frames, own_rate, channels = int(sound.frames), int(sound.samplerate), sound.channels
        self._rate = self._rate or own_rate
        if not self._is_stated and (own_rate != self._rate or own_rate not in _SPEECH_RATES):
            raise InputError(
                f"{file} is at {own_rate} Hz, and the model does not say which rate it takes."
                " Give that with --sample-rate, such as --sample-rate 16000."
            )
        self._resampled += [file] if own_rate != self._rate else []
        self._mixed += [file] if channels > 1 else []
        return math.ceil(frames * self._rate / own_rate)

    def fitting_length(self, files: Sequence[Path]) -> int:
        """A length for an open axis: that of the longest recording."""
        longest = max(map(self._length, files))
        return min(longest, _LONGEST_OPEN * (self._rate or MEL_RATE))

    def notes(self) -> list[str]:
        """What was done to the recordings so far."""
        done = {"resampled": self._resampled, "mixed down to one channel": self._mixed}
        return [f"Recordings are read at {self._rate} Hz."] + [
            f"{len(files)} of the recordings, such as {files[0]}, were {what}."
            for what, files in done.items()
            if files
        ]

    def readers(self, file: Path, spec: InputSpec) -> list[Callable[[], Array]]:
        """The frames in order. A batch has a stretch of the recording in each of its rows."""
        is_whisper = spec.shape[1:] in _WHISPER_SHAPES
        if is_whisper and self._rate not in (None, MEL_RATE):
            raise InputError(f"Whisper takes {MEL_RATE} Hz. Leave --sample-rate out.")
        if is_whisper:
            self._rate, self._is_stated = MEL_RATE, True
        size = MEL_COLUMNS * MEL_HOP if is_whisper else _frame_size(file, spec)
        hop = self._hop or size
        if hop > size:
            raise InputError(f"--hop {hop} would skip sound, as a frame has {size} samples.")
        rows = spec.shape[0] if is_whisper else math.prod(spec.shape) // size
        count = math.ceil(self._length(file) / hop)
        steps = math.ceil(count / rows)

        def frame(index: int) -> Array:
            # Each ends with `hop` new samples. There is silence before and after the recording.
            wave, end = self._decode(file, self._rate), (index % count + 1) * hop
            before, heard = max(size - end, 0), wave[max(end - size, 0) : end]
            whole = np.pad(heard, (before, size - before - len(heard)))
            return log_mel(whole, spec.shape[1]) if is_whisper else whole

        def read(step: int) -> Array:
            frames = np.stack([frame(step + row * steps) for row in range(rows)])
            if spec.dtype == np.int16:
                frames = np.rint(frames * 32768).clip(-32768, 32767)
            return frames.reshape(spec.shape).astype(spec.dtype)

        return [partial(read, step) for step in range(steps)]


def _frame_size(file: Path, spec: InputSpec) -> int:
    size = max(spec.shape, default=1)
    is_one_axis = math.prod(spec.shape[1:]) in (size, 1) and spec.shape[:1] != (0,)
    is_features = size < _SHORTEST_FRAME or (size % 2 and size <= _WIDEST_SPECTRUM)
    if not is_one_axis or is_features or (spec.dtype.kind != "f" and spec.dtype != np.int16):
        raise InputError(
            f"{file} is a recording, but the input {spec} takes neither a waveform nor Whisper's"
            " spectrogram. Compute the model's features, and give a .npy file for each recording,"
            " with its frames stacked."
        )
    return size
