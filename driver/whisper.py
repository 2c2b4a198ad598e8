"""optimum's export of Whisper: a run for its encoder, one for its decoder, and one bundle."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen import Environment
from ..codegen.bundle.folder import require_room, write_transcriber
from ..codegen.request import choose_precision
from ..errors import InputError
from ..files import require_writable, scratch_folder, staging
from ..frontend.images import Preparation
from ..frontend.log_mel import MEL_COLUMNS
from ..frontend.normalization import Array, InputSpec
from ..frontend.samples import Dataset, load_samples
from ..frontend.whisper import Export, read_export, write_encoder
from ..report.losses import Loss
from ..report.record import warning
from ..report.stored import Report
from ..report.verdict import RunVerdict
from ..rewrite.target import Target
from ..tasks.transcripts import token_errors, unmeasured
from .choosing import is_auto
from .options import INPUTS, PYTORCH, STREAMS, Options
from .pipeline import optimize
from .plan import Plan, make_plan
from .reading import bounds_of, given_data
from .rows import rows_of
from .steps.publishing import publish_bundle
from .steps.transcribing import FEATURES, Heard, hear_in_floats, hear_in_simulator
from .verdict import judged

MODELS = ("encoder", "decoder")
_MOST_CLIPS = 32
_MOST_SEQUENCES = 8  # For the decoder's own run, which keeps only some of their steps.
_FLOATS = ("fp32", "fp16", "bf16")
_OF_ONE_MODEL = ("ranges", "labels", "task", "class_names", "with_plain")


def of_model(path: Path, name: str) -> Path:
    """For m.onnx, the encoder's file is m.encoder.onnx."""
    return path.with_name(f"{path.stem}.{name}{path.suffix}")


def optimize_whisper(folder: Path, target: str | Target, **keywords: Any) -> list[Report]:
    """The reports on the encoder and the decoder. The last has the verdict on the whole bundle.

    The keywords are those of `optimize`. An encoder that does not compile ends the run.
    """
    options, export = Options(**keywords), read_export(folder)
    _require_usable(options, export)
    assert options.compile and options.compile.bundle is not None and options.output
    build, plan = options.compile, make_plan(target, options)
    bundle, length = Path(options.compile.bundle), options.cache_length or export.positions
    is_fitted = is_auto(options) or _precision(options, plan) not in _FLOATS
    spec = InputSpec(FEATURES, (1, export.bands, MEL_COLUMNS), np.dtype(np.float32))
    data = load_samples(given_data(options), [spec], Preparation())
    outputs = {name: of_model(Path(options.output), name) for name in MODELS}
    for path in outputs.values():
        require_writable(path, keep=[*export.files, *data.files])
    require_room(bundle.resolve(), plan.backend, [*outputs.values(), *export.files, *data.files])
    Environment(plan.backend).require()
    clips, notes = _clips(data)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        (draft := stack.enter_context(staging(bundle.resolve())) / "bundle").mkdir()

        def run(name: str, file: Path, **more: Any) -> Report:
            def progress(step: str, fraction: float | None) -> None:
                options.progress(f"The {name}: {step}", fraction)

            more.update(output=outputs[name], compile=replace(build, bundle=draft / name))
            more.update(progress=progress)
            report = optimize(file, target, **keywords | more).report
            return replace(report, model=f"{folder.resolve().name}'s {name}", bundle=None)

        options.progress("Reading the export", None)
        write_encoder(export, scratch / "encoder.onnx", bounds_of(options))
        heard = hear_in_floats(export, clips, scratch, options.progress)
        # What chose the scales is no evidence for them.
        shown, held_out = (heard[::2], heard[1::2]) if is_fitted else (heard, heard)
        samples = [{FEATURES: each.spectrogram} for each in shown]
        reports = [run("encoder", scratch / "encoder.onnx", data=samples, cache_length=None)]
        if (draft / "encoder").exists():
            steps = [each.steps(length) for each in shown[:_MOST_SEQUENCES]]
            sizes = {"input_shapes": export.cross_shapes, "cache_length": length}
            reports.append(run("decoder", export.decoder, data=steps, **sizes))
        reports[-1].notes += notes
        if not (draft / "decoder").exists():
            reports[-1].notes.append(
                warning(f"a model was not compiled, so {bundle} is as it was.")
            )
            return reports
        rules = export.rules | {"bands": export.bands, "cache_length": length}
        write_transcriber(draft, plan.backend, rules, export.texts)
        encoder, decoder = reports
        decoder.transcripts = _measured(draft, held_out, export, plan, options)
        decoder = _judged_together(encoder, decoder)
        place, more = publish_bundle(draft, bundle.resolve(), failed=bool(decoder.exit_code))
    decoder.notes += [*more, _WHAT_IT_GIVES]
    named = bundle if place == bundle.resolve() else place
    return [replace(encoder, bundle=str(named / "encoder")), replace(decoder, bundle=str(named))]


_WHAT_IT_GIVES = (
    "The run.py above encoder/ and decoder/ transcribes WAV files. Their C runners take and give"
    " only tensors."
)


def _require_usable(options: Options, export: Export) -> None:
    if not (options.data and options.compile and options.compile.bundle is not None):
        raise InputError(
            "Whisper's export is built into one bundle, which is measured by its transcripts. Give"
            " --bundle DIR, and recordings of speech with --data."
        )
    for given in filter(None, (options, options.compile, options.quantize)):
        for row in rows_of(given):
            is_settled = row.group in (INPUTS, STREAMS, PYTORCH) or row.name in _OF_ONE_MODEL
            if is_settled and row.name not in ("data", "cache_length") and getattr(given, row.name):
                raise InputError(f"{row.flag} does not apply to Whisper's export. Leave it out.")
    least, most = len(export.rules["prompt"]) + 1, export.positions
    if not least <= (options.cache_length or most) <= most:
        raise InputError(f"This Whisper takes a --cache-length from {least} to {most}.")


def _precision(options: Options, plan: Plan) -> str:
    asked = (options.compile and options.compile.quantize) or ("int8" if options.quantize else None)
    return choose_precision(plan.target, plan.backend, asked, have_data=True)


def _clips(data: Dataset) -> tuple[list[Array], list[str]]:
    """The spectrograms of some distinct clips, at random, and notes on what was read."""
    distinct: dict[bytes, Array] = {}
    for index in np.random.default_rng(0).permutation(len(data.samples)).tolist():
        spectrogram = data.samples[index][FEATURES]
        distinct[hashlib.sha256(spectrogram.tobytes()).digest()] = spectrogram
        if len(distinct) == _MOST_CLIPS:
            break
    unread = len(data.samples) - len(distinct)
    note = f"{unread} clips of 30 s are copies, or more than the {_MOST_CLIPS} that are needed."
    return list(distinct.values()), [*data.notes, *([note] if unread else [])]


def _measured(
    bundle: Path, heard: Sequence[Heard], export: Export, plan: Plan, options: Options
) -> Loss:
    """The token errors of the bundle's own runner, in the simulator."""
    assert options.compile is not None
    limit = options.quantize.max_loss if options.quantize else None
    if not options.compile.simulate:
        return unmeasured("only the simulator shows them. Leave --no-simulate out", limit)
    if not heard:
        return unmeasured("the one recording was calibrated on. Give more with --data", limit)
    options.progress(f"Transcribing {len(heard)} clips in the simulator", None)
    spectrograms = [each.spectrogram for each in heard]
    found, why = hear_in_simulator(bundle, spectrograms, plan.backend, options.compile.timeout)
    if why:
        return unmeasured(why, limit)
    start = len(export.rules["prompt"])
    return token_errors([(each.tokens[start:], got) for each, got in zip(heard, found)], limit)


def _judged_together(encoder: Report, decoder: Report) -> Report:
    """The decoder's report, whose verdict also holds what is wrong with the encoder."""
    own = judged(decoder).verdict
    assert own and encoder.verdict
    faults = [
        replace(each, summary=f"The encoder: {each.summary}")
        for each in encoder.verdict.evidence
        if each.exit_code
    ]
    verdict = RunVerdict([*faults, *own.evidence])
    return replace(decoder, verdict=verdict, exit_code=verdict.deciding.exit_code)
