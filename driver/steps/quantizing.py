"""--quantize int8: choose scales and weights for each of the NPU's parts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...errors import InputError, unknown_name
from ...frontend.labels import read_labels
from ...frontend.samples import picked
from ...irgraph.names import origin
from ...irgraph.query import is_op
from ...quantize.export import Quantized
from ...quantize.pins import table_of
from ...quantize.ranges import Table, collect_ranges, read_table, write_table
from ...quantize.scheme import Scheme
from ...quantize.search import Quantiser
from ...report.accuracy import Accuracy, LayerLoss, SearchStep
from ...report.data import finite
from ...report.record import warning
from ...verify.recognise import find_task
from ...verify.runtime import CannotRun
from ...verify.tasks import Classes, Outputs, Signal, Task
from ..chain import Chain, Part
from ..feeds import Feeds, feeds_of
from ..fitted import Fitted
from ..job import Job
from ..options import QuantizeOptions
from ..settings import Settings

FEWEST_TO_MEASURE = 32
_FEWEST_TO_CHOOSE = 4
_MOST_TRIALS = 16
_SEEN_FOR_TASK = 8
_MOST_CONTEXT = 256


@dataclass(frozen=True)
class Roles:
    """Each sample has one use. These are their indices."""

    fitted: Sequence[int]
    trials: Sequence[int]  # Choose between steps.
    held_out: Sequence[int]  # Nothing that chooses anything sees these.

    @classmethod
    def deal(cls, count: int) -> Roles:
        """At random, since samples are often sorted by class or by time."""
        order = np.random.default_rng(0).permutation(count).tolist()
        held = count // 4 if count >= FEWEST_TO_MEASURE else 0
        tried = min(max(count // 8, 2), _MOST_TRIALS) if count >= _FEWEST_TO_CHOOSE else 0
        return cls(order[held + tried :], order[held : held + tried], order[:held])


@dataclass
class Quantizing:
    """What the quantiser hands to the gate that measures it."""

    options: QuantizeOptions
    roles: Roles
    task: Task = field(default_factory=Signal)
    labels: Sequence[int] | None = None
    accuracy: Accuracy = field(default_factory=Accuracy)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Scaled:
    """What npuopt's quantiser made. It is empty if the scales are not npuopt's."""

    made: Mapping[Part, Quantized] = field(default_factory=dict)
    work: Quantizing | None = None
    files: Sequence[Path] = ()
    notes: Sequence[str] = ()


def quantize_parts(job: Job, fitted: Fitted, asked: Settings) -> Scaled:
    """Quantise each of the NPU's parts, and write its Q/DQ model and its ranges."""
    options = asked.accuracy
    if not fitted.report.legal:
        why = f"{fitted.report.target} refuses nodes of it"
        return Scaled(notes=[f"It was not quantised, since {why}."])
    work = Quantizing(options, Roles.deal(len(job.samples)))
    table = Table() if options.ranges is None else read_table(Path(options.ranges))
    work.notes += _check_names(table, fitted.on_npu)
    try:
        _find_task(job, fitted, work)
        made = {part: _quantize(job, fitted, work, part, table) for part in fitted.on_npu}
    except CannotRun as error:
        why = f"npuopt cannot quantise this model ({error})"
        if asked.build is None or options.steers:
            raise InputError(
                f"{why}. Check --data, or use --compile --calibration vendor."
            ) from None
        return Scaled(notes=[warning(f"the vendor calibrates, since {why}.")])
    return Scaled(made, work, _write(job, fitted, made), work.notes)


def _check_names(table: Table, parts: Sequence[Part]) -> list[str]:
    graphs = [part.model.graph for part in parts]
    known = {str(v.name) for g in graphs for v in (*g.inputs, *(o for n in g for o in n.outputs))}
    for name in (*table.ranges, *table.gains, *(table.floats or ())):
        if name not in known:
            error = unknown_name("tensor", name, sorted(known))
            raise InputError(f"{error} Give --ranges a table written with these same flags.")
    edited = [
        name
        for name, entry in table.ranges.items()
        if not math.isclose(255 * entry.scale, entry.high - entry.low, rel_tol=0.01)
    ]
    if not edited:
        return []
    return [
        f"In --ranges, `scale` does not match `low` and `high` for {len(edited)} tensors, such"
        f" as {edited[0]}. `low` and `high` decide."
    ]


def _find_task(job: Job, fitted: Fitted, work: Quantizing) -> None:
    names, chain = list(job.before.outputs), Chain(fitted.parts, fitted.path)
    samples = Feeds(picked(job.samples, work.roles.fitted[:_MOST_CONTEXT]), job.by_input).normalized

    def answers() -> Iterator[Outputs]:
        for done, results in enumerate(map(chain.run, samples)):
            job.options.progress("Running the float model", done / len(samples))
            yield [results[name] for name in names]

    stream = answers()
    seen = list(itertools.islice(stream, _SEEN_FOR_TASK))
    shapes = [sizes for sizes in job.before.inputs.values() if sizes and len(sizes) == 4]
    sides = [(s[2], s[3]) if s[1] <= 4 else (s[1], s[2]) for s in shapes]
    has_labels = work.options.labels is not None
    asked = work.options.task or ("classes" if has_labels else None)
    work.task = task = find_task(asked, names, seen, next(iter(sides), None))
    for outputs in itertools.chain(seen, stream) if task.wants_context else ():
        task.see(outputs)
    if work.options.labels is not None:
        if not isinstance(task, Classes) or len(task.answers(seen[0])) > 1:
            raise InputError("--labels are for a classifier with a batch of 1. Leave them out.")
        sizes = len(job.samples), seen[0][0].size
        work.labels = read_labels(work.options.labels, job.sample_files, *sizes)
    wrong, right = ("max_loss", "min_db") if task.in_decibels else ("min_db", "max_loss")
    if getattr(work.options, wrong) is not None:
        work.notes.append(
            warning(
                f"--{wrong.replace('_', '-')} does not apply to the task {task.name}."
                f" Give --{right.replace('_', '-')}, or another --task."
            )
        )


def limit_of(work: Quantizing) -> float:
    """The greatest shortfall that passes."""
    options, task = work.options, work.task
    if task.in_decibels:
        return task.limit if options.min_db is None else -options.min_db
    return task.limit if options.max_loss is None else options.max_loss


def _quantize(job: Job, fitted: Fitted, work: Quantizing, part: Part, table: Table) -> Quantized:
    graph, samples = part.model.graph, feeds_of(job, fitted, part).normalized
    given = replace(table, ranges=collect_ranges(graph) | table.ranges)
    is_last = [value.name for value in graph.outputs] == list(job.before.outputs)
    task, limit = (work.task, limit_of(work)) if is_last else (Signal(), Signal.limit)
    seen, trials = picked(samples, work.roles.fitted), picked(samples, work.roles.trials)
    with np.errstate(all="ignore"):  # Masks are infinite, and stay in floats.
        quantiser = Quantiser(
            graph, fitted.plan.target, task, seen, trials, given, job.options.progress
        )
        if not quantiser.able:
            raise CannotRun("none of its layers has an integer form that npuopt knows")
        chip = quantiser.network.chip
        if chip.only_integers and any(is_op(node, "MatMul") for node in graph):
            raise CannotRun("the compiler takes no scales for a MatMul, and the chip has no floats")
        scheme = quantiser.search(limit, work.options.max_slowdown / 100)
    if unused := [name for name in quantiser.pins.unused if name in table.ranges]:
        work.notes.append(
            warning(f"{len(unused)} tensors of --ranges, such as {unused[0]}, are never rounded.")
        )
    chosen = table_of(scheme, quantiser.groups, quantiser.able)
    _record(work.accuracy, quantiser, scheme)
    work.notes += [
        f"{origin(trap.node)} ({trap.node.op_type}) and the decoding around it stay in floats:"
        f" {trap.reason}."
        for trap in quantiser.mended_traps(scheme)[-1:]
    ]
    return Quantized(part.model, scheme, chosen)


def _record(accuracy: Accuracy, quantiser: Quantiser, scheme: Scheme) -> None:
    accuracy.steps += [SearchStep(x.step, finite(x.divergence), x.kept) for x in quantiser.tried]
    accuracy.microseconds += quantiser.time(scheme.integer)
    accuracy.all_int8_microseconds += quantiser.time(quantiser.able)
    accuracy.layers += [
        LayerLoss(
            origin(layer.head),
            layer.head.op_type,
            layer.name,
            quantiser.shares.get(layer, 0.0),
            layer not in scheme.integer,
        )
        for layer in scheme.network.layers
    ]
    accuracy.layers.sort(key=lambda layer: -layer.share)


def _write(job: Job, fitted: Fitted, made: Mapping[Part, Quantized]) -> list[Path]:
    files, tables = [], [each.table for each in made.values()]
    for part, each in made.items():
        files.append(fitted.draft_of(part).with_suffix(".int8.onnx"))
        files[-1].write_bytes(each.model.SerializeToString())
    if not job.options.dequantize:  # Which has written the trained ranges there.
        files.append(fitted.draft_of(fitted.main).with_suffix(".ranges.json"))
        ranges = {name: entry for table in tables for name, entry in table.ranges.items()}
        gains = {name: entry for table in tables for name, entry in table.gains.items()}
        floats = [name for table in tables for name in table.floats or ()]
        write_table(Table(ranges, floats, gains), files[-1])
    return files
