"""Real samples for --data, in the model's layout and types, read only when they are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import overload

from ..errors import InputError
from . import arrays, images, sample_files
from .arrays import Reader
from .images import Preparation
from .normalization import Array, InputSpec
from .recordings import Recordings, is_recording
from .sentences import Sentences, tokenizer_file

Sample = dict[str, Array]
_Maker = Callable[[], Sample]


class LazySamples(Sequence[Sample]):
    """Samples that are made when asked for, and not kept."""

    def __init__(self, makers: Sequence[Callable[[], Sample]]) -> None:
        self._makers = makers

    def __len__(self) -> int:
        return len(self._makers)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        return (
            LazySamples(self._makers[index]) if isinstance(index, slice) else self._makers[index]()
        )


def mapped(samples: Sequence[Sample], change: Callable[[Sample], Sample]) -> Sequence[Sample]:
    """The samples, each changed as it is read."""
    return LazySamples([partial(lambda i: change(samples[i]), i) for i in range(len(samples))])


def picked(samples: Sequence[Sample], indices: Sequence[int]) -> Sequence[Sample]:
    """Some of the samples, still unread."""
    return LazySamples([partial(samples.__getitem__, index) for index in indices])


def _read(readers: Mapping[str, Reader]) -> Sample:
    return {name: read() for name, read in readers.items()}


@dataclass
class Dataset:
    """The samples of --data, before mean and std: images run from 0 to 255."""

    samples: Sequence[Sample] = ()
    files: list[Path] = field(default_factory=list)  # Every file that was named or is read.
    notes: list[str] = field(default_factory=list)  # On what was left out.
    sources: list[Path] = field(default_factory=list)  # The first file of each sample.
    lengths: list[int] = field(default_factory=list)  # Of each recording, line or stack, in turn.

    @property
    def has_pictures(self) -> bool:
        return any(file.suffix.lower() in images.SUFFIXES for file in self.files)


@dataclass(frozen=True)
class Media:
    """How text and sound become inputs."""

    tokenizer: Path | None = None
    sample_rate: int | None = None
    hop: int | None = None
    is_stepwise: bool = False  # The model has state, so it reads a line a few tokens at a time.
    most_steps: int | None = None


@contextmanager
def listing_errors(path: Path) -> Iterator[None]:
    """Round the reading of `path`, or of the files that it names."""
    try:
        yield
    except OSError as error:
        where = error.filename or path
        raise InputError(f"Cannot read {where}: {error.strerror}. Check --data.") from None


def load_samples(
    paths: Sequence[Path], inputs: Sequence[InputSpec], how: Preparation, media: Media | None = None
) -> Dataset:
    """The samples at each of the paths, in order.

    Names, shapes and file headers are checked now. Damage further into a file, or a value that
    the input's type cannot hold, raises InputError when that sample is read.
    """
    if not inputs:
        raise InputError("The model has no inputs to feed. Leave --data out.")
    found, media = Dataset(files=list(paths)), media or Media()
    files, makers = _Files(inputs, how, media, found.notes), list[_Maker]()
    names, has_text = [spec.name for spec in inputs], media.tokenizer is not None
    for path in paths:
        with listing_errors(path):
            rows = sample_files.find(path, names, found.notes, has_text)
            runs = [(row[0], run) for row in rows for run in files.runs(row)]
        found.files += [file for row in rows for file in row]
        found.sources += [file for file, run in runs for _ in run]
        makers += [maker for _, run in runs for maker in run]
        lengths = [len(run) for _, run in runs]
        is_file_a_step = max(lengths) == 1 and not files.has_text
        found.lengths += [len(lengths)] if is_file_a_step else lengths
    found.samples = LazySamples(makers)
    found.notes += files.last_notes()
    found.files += [tokenizer_file(media.tokenizer)] if media.tokenizer else []
    return found


class _Files:
    """Opens each kind of file for one model."""

    def __init__(
        self, inputs: Sequence[InputSpec], how: Preparation, media: Media, notes: list[str]
    ) -> None:
        self.inputs, self.how, self.media, self.notes = inputs, how, media, notes
        # A compressed stack is unpacked once, not once for each of its samples.
        self.load = lru_cache(maxsize=len(inputs))(arrays.load_array)
        self.recordings = Recordings(media.sample_rate, media.hop)
        self.sentences = Sentences(media.tokenizer) if media.tokenizer else None
        self.has_text = self.has_sound = False

    def last_notes(self) -> list[str]:
        notes = self.recordings.notes() if self.has_sound else []
        if self.sentences and not self.has_text:
            notes.append("--tokenizer has no use, as --data holds no text.")
        if self.media.hop and not self.has_sound:
            notes.append("--hop has no use, as --data holds no recordings.")
        return notes

    def runs(self, row: sample_files.Row) -> list[list[_Maker]]:
        """The row's samples, in runs that follow one another in time."""
        for file in row:
            if not file.is_file():
                raise InputError(f"{file} is a broken link or a pipe. Leave it out of --data.")
        if not (self.sentences and sample_files.is_prose(row[0])):
            return [[partial(_read, readers) for readers in self._readers(row)]]
        self.has_text = True
        if self.media.is_stepwise:
            lines = self.sentences.sequences(row[0], self.inputs, self.media.most_steps, self.notes)
        else:
            lines = ([x] for x in self.sentences.samples(row[0], self.inputs, self.notes))
        return [[step.copy for step in line] for line in lines]

    def _readers(self, row: sample_files.Row) -> list[dict[str, Reader]]:
        columns: dict[str, list[Reader]] = {}
        groups = [self.inputs] if len(row) == 1 else [[spec] for spec in self.inputs]
        for file, specs in zip(row, groups):
            magic, first = arrays.magic_of(file), specs[0]
            if magic.startswith(arrays.ARCHIVE):
                for spec, member in zip(specs, arrays.members(file, specs)):
                    columns[spec.name] = arrays.array_readers(file, member, spec, self.load)
            elif len(specs) > 1:
                raise InputError(
                    f"{file} can feed one input, but the model has {len(specs)}: "
                    f"{', '.join(map(str, specs))}. Give a .npz file with an array for each, or a "
                    "list with one file for each input on every line, or bind the others with"
                    " --input-value."
                )
            elif magic == arrays.ARRAY:
                columns[first.name] = arrays.array_readers(file, None, first, self.load)
            elif is_recording(file):
                columns[first.name], self.has_sound = self.recordings.readers(file, first), True
            else:
                columns[first.name] = [_image_reader(file, first, self.how)]
        count = max(len(column) for column in columns.values())
        if any(len(column) not in (1, count) for column in columns.values()):
            counts = ", ".join(f"{len(column)} for {name!r}" for name, column in columns.items())
            raise InputError(f"{row[0]}: each input needs as many samples, but there are {counts}.")
        # A single value, such as a sample rate, serves every sample.
        return [{name: c[i % len(c)] for name, c in columns.items()} for i in range(count)]


def _image_reader(file: Path, spec: InputSpec, how: Preparation) -> Reader:
    with images.opened(file):
        axis = images.channel_axis(spec.shape)
    if axis is None:
        raise InputError(
            f"{file} is an image, but the input {spec} has no axis of 1, 3 or 4 channels. "
            "Give .npy or .npz files in the input's shape."
        )
    return lambda: arrays.cast(images.read_image(file, spec.shape, axis, how), spec, file)
