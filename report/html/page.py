"""The page: the verdict first, then what to do, then what was done."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files

from ... import __version__
from ..data import HostSplit, Outline, PredictedTime, Problem, RunRecord, by_trouble
from ..record import WarningNote
from ..text import limits, milliseconds, samples, time_error
from ..verdict import GOOD, LOST
from .accuracy import accuracy_section, transcripts_section
from .compiled import compile_section, tuning_section
from .markup import Content, Markup, count, figures, folded, section, sizes, table, tag
from .passes import passes_section

# Even if a name from the model got through unescaped, it could run nothing and fetch nothing.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
)
_NAMED = 6


def render(report: RunRecord) -> str:
    """The report as one HTML file."""
    sections = {
        "What remains": ("remains", _remains(report)),
        "Host": ("host", report.host and _host(report.host, report)),
        report.accuracy.precision.upper() if report.accuracy else "INT8": (
            "int8",
            report.accuracy and accuracy_section(report.accuracy),
        ),
        "Compiled model": (
            "compiled",
            report.compilations and compile_section(report.compilations),
        ),
        "Transcripts": (
            "transcripts",
            report.transcripts and transcripts_section(report.transcripts),
        ),
        "Tuning": ("tuning", report.tuning and tuning_section(report.tuning)),
        "Rewrites": ("rewrites", passes_section(report.passes)),
        "Model": ("model", _model(report)),
    }
    shown = {title: (name, part) for title, (name, part) in sections.items() if part}
    links = tag("nav", (tag("a", title, href=f"#{name}") for title, (name, _) in shown.items()))
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = tag(
        "head", _HEAD, tag("title", f"{report.model} for {report.target}"), tag("style", style)
    )
    footer = tag("footer", f"npuopt {__version__}. Checks sample inputs: they are no proof.")
    main = tag("main", _header(report), links, (part for _, part in shown.values()), footer)
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _verdict(report: RunRecord) -> tuple[str, str]:
    """The tone, and the headline."""
    if report.verdict is None:
        return "bad" if report.exit_code else "good", f"{report.model} for {report.target}"
    deciding = report.verdict.deciding
    return {GOOD: "good", LOST: "bad"}.get(deciding.outcome, "warn"), deciding.summary


def _header(report: RunRecord) -> Markup:
    (tone, headline), check = _verdict(report), report.check
    before, after = report.before, report.after
    if check.verdict == "verified":
        whole = "The chain of parts" if report.is_split else "The rewritten model"
        inputs = samples(check.samples, check.real_data)
        detail = f"{whole} matches the original on {inputs}."
        error = f"{check.error:.1e}" if check.error else "0"
    else:
        detail, error = f"It was not compared with the original: {check.detail}.", "not known"
    verdict = tag(
        f"div.verdict.{tone}",
        tag("p.subject", tag("code", report.model), f" \u00b7 exit code {report.exit_code}"),
        tag("h1", headline),
        tag("p", detail),
    )
    is_built = report.accuracy or report.compilation
    kept = sum(len(each.kept) for each in report.passes)
    cards = figures(
        ("Error of the whole", error, limits(check.tolerance, check.allowance, check.ties)),
        ("Rewrites kept", f"{kept:,}", f"of {len(report.rewrites):,} checked"),
        (
            "Nodes on the NPU" if report.is_split else "Nodes",
            f"{after.nodes:,}",
            f"were {before.nodes:,}",
        ),
        ("Opset", str(after.opset), f"was {before.opset}"),
        ("Weights", after.weights, f"were {before.weights}"),
        *map(_time, filter(None, [report.final_time]) if is_built else report.times),
    )
    caveat = [tag("p.lead", "Times are estimates. ", time_error(x)) for x in report.times[:1]]
    warnings = [note for note in report.notes if isinstance(note, WarningNote)]
    return tag("header", verdict, [tag("p.note.warn", note) for note in warnings], cards, caveat)


def _time(time: PredictedTime) -> tuple[str, str, str]:
    was = f"was {milliseconds(time.before)}" if time.before else ""
    return f"Time in {time.precision.upper()}", milliseconds(time.after), was


def _remains(report: RunRecord) -> Markup | None:
    cards = [_trouble(members) for members in by_trouble(report.problems)]
    return section("remains", "What remains", cards) if cards else None


def _trouble(members: Sequence[Problem]) -> Markup:
    first = members[0]
    tone = "bad" if first.blocks else "warn"

    def listed(problems: Sequence[Problem]) -> Markup:
        return table(["Node", "Why"], ([tag("code", x.node), f"{x.reason}."] for x in problems))

    rest = members[_NAMED:]
    return tag(
        "article.card",
        tag("h3", first.op_type, tag(f"span.badge.{tone}", first.trouble)),
        listed(members[:_NAMED]),
        folded(count(len(rest), "more node"), listed(rest)) if rest else None,
        tag("p.note", tag("b", "What to do: "), first.advice) if first.advice else None,
    )


def _host(host: HostSplit, report: RunRecord) -> Markup:
    content: list[Content] = [tag("p", host.summary)]
    if host.choices:
        content.append(tag("ol.card", (tag("li", choice) for choice in host.choices)))
    if host.split:
        steps = (
            _interface(f"{number}. {'NPU' if on_npu else 'Host'}: {name}", outline)
            for number, (name, on_npu, outline) in enumerate(report.order, 1)
        )
        causes = ([tag("code", x.node), x.op_type, f"{x.reason}."] for x in host.causes)
        content.append(tag("div.columns", steps))
        content.append(tag("div.card", table(["Moved", "Operator", "Why"], causes)))
    return section("host", "Host", content)


def _interface(title: str, outline: Outline) -> Markup:
    ports = (("Takes", outline.inputs), ("Gives", outline.outputs))
    tables = (
        table([role, "Shape"], ([tag("code", k), sizes(v)] for k, v in shapes.items()), (1,))
        for role, shapes in ports
    )
    badge = tag("span.badge", f"{count(outline.nodes, 'node')}, opset {outline.opset}")
    return tag("article.card", tag("h3", title, badge), tables)


def _model(report: RunRecord) -> Markup:
    old, new = report.before.operators, report.after.operators
    pairs = {op: (old.get(op, 0), new.get(op, 0)) for op in new | old}
    rows = (
        [op, f"{a:,}", tag("span" if a == b else "b", f"{b:,}")] for op, (a, b) in pairs.items()
    )
    counts = table(
        ["Operator", "Before", "On the NPU" if report.is_split else "After"], rows, (1, 2)
    )
    notes = [tag("p.note", note) for note in report.notes if not isinstance(note, WarningNote)]
    written = tag("article.card", table(["Written"], ([tag("code", x)] for x in report.files)))
    left = tag("div", _interface("Result", report.after), written if report.files else None)
    return section("model", "Model", notes, tag("div.columns", left, tag("div.card", counts)))
