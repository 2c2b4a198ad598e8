"""What the vendor's compiler made of the model."""

from __future__ import annotations

from collections.abc import Sequence

from ..compilation import Compilation, Layer, OutputCheck
from ..data import Tuning
from ..interface import HEADS, interface_rows
from .markup import Content, Markup, count, figures, folded, section, table, tag

_COSTLIEST = 12


def compile_section(compilations: Sequence[Compilation]) -> Markup:
    """The simulator's verdicts, the cost of each layer, and the layers on the CPU."""
    return section("compiled", "Compiled model", map(_compilation, compilations))


def _compilation(done: Compilation) -> list[Content]:
    how = f"{done.toolchain}, {done.precision.upper()}."
    how = f"{done.artifact}: {how}" if done.artifact else how
    parts: list[Content] = [tag("p.lead", how, " Costs are its estimates. No board was used.")]
    if done.cause:
        parts.append(tag("p.note.bad", done.cause, " ", done.advice))
    if done.estimate is not None:
        time = f"{done.milliseconds:.3g} ms" if done.milliseconds else ""
        cards = figures(
            (f"Estimated {done.unit}", f"{done.estimate:,}", time),
            ("Memory traffic", f"{done.traffic_kb:,.0f} KB", ""),
            ("Layers on the CPU", str(len(done.cpu_layers)), f"of {len(done.layers):,}"),
        )
        parts.append(cards)
    if done.outputs:
        parts.append(_card("The simulator against onnxruntime", _outputs(done.outputs)))
    if done.losses:
        losses = ([tag("code", ", ".join(x.outputs)), x.verdict, str(x)] for x in done.losses)
        heads = ["Outputs", "Verdict", "Measure"]
        parts.append(_card("The simulator's answers", table(heads, losses)))
    if interface := done.interface:
        lead = tag("p.lead", f"The board needs {interface.runtime}.")
        ports = table([head.capitalize() for head in HEADS], interface_rows(interface))
        parts.append(_card("Inputs and outputs", lead, ports))
    if done.layers:
        parts.append(_card("Cost by layer", _costs(done.layers, done.unit)))
    if done.cpu_layers:
        rows = ([_name(layer), layer.op] for layer in done.cpu_layers)
        lead = tag("p.lead", "Their time is not in the estimate.")
        parts.append(_card("Layers on the CPU", lead, table(["Layer", "Operator"], rows)))
    parts += [tag("p.note", note) for note in done.notes]
    if done.log:
        parts.append(tag("p.lead", "The full log is ", tag("code", done.log), "."))
    return parts


def tuning_section(tuning: Tuning) -> Markup:
    """Each setting that --tune tried."""
    heads = ["Setting", "Estimated ms", "Cycles", "Traffic, KB", "CPU layers", "Outcome"]
    trials = tag(
        "div.card", table(heads, [trial.cells for trial in tuning.trials], numbers=(1, 2, 3, 4))
    )
    return section("tuning", "Tuning", tag("p", tuning.summary), trials if tuning.trials else None)


def _card(title: str, *content: Content) -> Markup:
    return tag("article.card", tag("h3", title), content)


def _name(layer: Layer) -> Markup:
    return tag("code", layer.label)


def _outputs(checks: Sequence[OutputCheck]) -> Markup:
    def row(check: OutputCheck) -> list[Content]:
        tone = {"agrees": "good", "differs": "bad"}.get(check.verdict, "warn")
        tone = "warn" if tone == "good" and check.detail else tone
        verdict = tag(f"span.badge.{tone}", check.verdict), tag("small", check.detail)
        return [tag("code", check.name), verdict, *check.figures.values()]

    heads = ["Output", "Verdict", "Relative error", "Bound", "Cosine"]
    return table(heads, map(row, checks), numbers=(2, 3, 4))


def _costs(layers: Sequence[Layer], unit: str) -> Content:
    ranked = sorted(layers, key=lambda layer: (-layer.cycles, -layer.traffic_kb))
    total, most = sum(layer.cycles for layer in layers) or 1, ranked[0].cycles or 1

    def row(layer: Layer) -> list[Content]:
        bar = tag("div.bar", tag("i", style=f"width:{100 * layer.cycles / most:.1f}%"))
        op = layer.op, tag("span.badge.warn", "CPU") if layer.on_cpu else None
        numbers = f"{layer.cycles / total:.1%}", f"{layer.cycles:,}"
        return [_name(layer), op, bar, *numbers, f"{layer.traffic_kb:,.0f}"]

    heads = ["Layer", "Operator", "", "Share", unit.capitalize(), "Traffic, KB"]
    first, rest = (
        table(heads, map(row, part), numbers=(3, 4, 5))
        for part in (ranked[:_COSTLIEST], ranked[_COSTLIEST:])
    )
    others = len(ranked) - _COSTLIEST
    return first, folded(count(others, "other layer"), rest) if others > 0 else None
