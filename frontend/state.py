"""Which outputs feed which inputs at a model's next step."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

import onnx_ir as ir

from ..errors import InputError, unknown_name
from .normalization import InputSpec, Sample
from .texts import parse_names

AUTO = "auto"
PAST_LENGTH, PRESENT_LENGTH = "past_length", "present_length"
_PAST = re.compile(r"^past(_key_values)?(?=[._])")
_ALIKE = 0.5  # Of two names.
Pairs = dict[str, str]  # From an input to the output that feeds it.
GivenState = Mapping[str, str] | Sequence[str]


def given_pairs(given: GivenState) -> Pairs | None:
    """What --state says. None for `auto`."""
    if isinstance(given, Mapping):
        return dict(given)
    texts, pairs = parse_names(given), Pairs()
    if [text.lower() for text in texts] == [AUTO]:
        return None
    for text in texts:
        name, _, source = (part.strip() for part in text.replace("\uff1d", "=").partition("="))
        if not (name and source):
            raise InputError(f"Cannot read --state {text!r}. Write INPUT=OUTPUT, or auto alone.")
        if pairs.setdefault(name, source) != source:
            raise InputError(f"--state gives the input {name!r} two outputs. Give it one.")
    return pairs


def is_past(name: str) -> bool:
    """Whether it is named as a part of a transformer's cache."""
    return bool(_PAST.match(name))


def cache_pairs(graph: ir.Graph) -> Pairs:
    """Those that exporters name `past_key_values` and `present`."""
    outputs = {value.name for value in graph.outputs}
    return {
        name: source
        for name in (str(value.name) for value in graph.inputs)
        for source in (_PAST.sub("present", name), _PAST.sub("present_key_values", name))
        if is_past(name) and source in outputs
    }


def require_names(pairs: Pairs, graph: ir.Graph) -> None:
    """Refuse a mistyped name, and a pair that is the wrong way round."""
    inputs, outputs = ([str(x.name) for x in ports] for ports in (graph.inputs, graph.outputs))
    for name, source in pairs.items():
        if name in outputs and source in inputs and name not in inputs:
            raise InputError(f"--state takes the input first. Write --state {source}={name}.")
        if name not in inputs:
            raise unknown_name("input, for --state,", name, inputs)
        if source not in outputs:
            raise unknown_name("output, for --state,", source, outputs)


def can_feed(spec: InputSpec, results: Sample, source: str) -> bool:
    """Whether that output of a run has the input's type and shape, but for axes of size 1."""
    found = results[source]
    if getattr(found, "dtype", None) != spec.dtype:
        return False
    return [x for x in found.shape if x != 1] == [x for x in spec.shape if x != 1]


def likely_pairs(inputs: Sequence[InputSpec], results: Sample) -> Pairs:
    """Inputs that an output could feed: those of the likest names first, and the rest in order.

    The first input and the first output are taken for the signal and the answer.
    """
    fitting = [
        (spec.name, source)
        for spec in inputs[1:]
        for source in list(results)[1:]
        if can_feed(spec, results, source)
    ]

    def likeness(pair: tuple[str, str]) -> float:
        ratio = SequenceMatcher(None, pair[0].lower(), pair[1].lower()).ratio()
        return ratio if ratio >= _ALIKE else 0

    pairs = Pairs()
    for name, source in sorted(fitting, key=likeness, reverse=True):
        if name not in pairs and source not in pairs.values():
            pairs[name] = source
    return {spec.name: pairs[spec.name] for spec in inputs if spec.name in pairs}
