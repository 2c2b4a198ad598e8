"""Writes the benchmark's summary, chart and tables into the docs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import matplotlib
from corpus import CHIPS, MODELS, PUBLISHED
from matplotlib.figure import Figure
from parts import PEERS, STRICT_CHIP, TOOLS
from shipped import BATCH, BATCH_CHIP

from npuopt.files import atomic

Results = dict[str, dict[str, Any]]  # By part, then by model.
_BETWEEN_MARKERS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_COLOURS = ("#1f6fb4", "#e08214")
_BUILDS = {
    ("rk3588", "int8"): "rk3588, INT8",
    ("rk3588", "float"): "rk3588, FP16",
    ("bm1684", "int8"): "bm1684, INT8",
    ("bm1684", "float"): "bm1684, FP32",
}
_SLOWER = 0.99  # A smaller speed-up than this is listed.


def _ratios(
    results: Results, names: Iterable[str], build: tuple[str, str], top: str, bottom: str = "npuopt"
) -> dict[str, float]:
    """One time over another, for each of the models that has both."""
    chip, precision = build
    ratios = {}
    for name in names:
        times = results["speed"].get(name, {}).get(chip, {})
        times = times | results["peers"].get(name, {}).get(chip, {})
        above, below = (times.get(side, {}).get(precision) for side in (top, bottom))
        if above and below:
            ratios[name] = above / below
    return ratios


def _count(outcomes: Iterable[object]) -> str:
    found = list(map(bool, outcomes))
    return f"{sum(found)} of {len(found)}"


def _middles(ratios: Collection[float]) -> str:
    return f"{geometric_mean(ratios):.2f}x / {median(ratios):.2f}x" if ratios else "not run"


def _table(heads: list[str], rows: Iterable[list[str]], texts: int = 1) -> str:
    """All but the first `texts` columns hold numbers."""
    aligned = ["---"] * texts + ["--:"] * (len(heads) - texts)
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, aligned, *rows))


def _speed_ups(results: Results) -> str:
    def row(title: str, names: Iterable[str], *sides: str) -> list[str]:
        ratios = (_ratios(results, names, build, *sides).values() for build in _BUILDS)
        return [title, *map(_middles, ratios)]

    rows = [
        row("npuopt", MODELS, "baseline"),
        row("npuopt, on the models that compile as they are", MODELS, "as is"),
        row("npuopt, on five published models", PUBLISHED, "baseline"),
        *(row(peer, MODELS, "baseline", peer) for peer in PEERS if results["peers"]),
    ]
    return _table(["Speed-up: mean / median", *_BUILDS.values()], rows)


def _findings(results: Results) -> Iterator[str]:
    for build, title in _BUILDS.items():
        gains = _ratios(results, MODELS | PUBLISHED, build, "baseline")
        slower = ", ".join(f"{name} ({x:.2f}x)" for name, x in gains.items() if x < _SLOWER)
        yield f"Slower on {title}: {slower or ('none' if gains else 'not run')}."
    for chip in CHIPS:
        found = [each[chip] for x in MODELS if chip in (each := results["speed"].get(x, {}))]
        counts = (f"{x} {_count(all(f[x].values()) for f in found)}" for x in ("npuopt", "as is"))
        if found:
            yield f"Compiles for {chip} in both precisions: {', '.join(counts)}."
    if legal := results["legal"].values():
        counts = (f"{who} {_count(each[who] for each in legal)}" for who in (*TOOLS, "as is"))
        yield f"Legal for {STRICT_CHIP}: {', '.join(counts)}."
    if results["time"]:
        seconds, memory = (_middles([*_against_best_peer(results, key)]) for key in ("s", "mb"))
        yield f"Time: {seconds} that of the faster peer. Peak memory: {memory} the leaner peer's."


def _against_best_peer(results: Results, key: str) -> Iterator[float]:
    for found in results["time"].values():
        if found["npuopt"] and (theirs := [found[peer][key] for peer in PEERS if found[peer]]):
            yield found["npuopt"][key] / min(theirs)


def _printed_errors(results: Results) -> str:
    """How far the time that npuopt prints is from that of the layers that the compiler builds."""

    def cell(build: tuple[str, str], printed: str, built: str) -> str:
        ratios = _ratios(results, MODELS | PUBLISHED, build, printed, built).values()
        factors = [max(ratio, 1 / ratio) for ratio in ratios]
        return f"{median(factors):.2f}x / {max(factors):.2f}x" if factors else "not run"

    sides = (("before", "as is"), ("after", "npuopt"))
    rows = ([when, *(cell(x, f"printed {when}", built) for x in _BUILDS)] for when, built in sides)
    return _table(["Printed time is off by: median / worst", *_BUILDS.values()], rows)


def _arrow(*microseconds: float | None) -> str:
    return " → ".join(f"{time / 1000:.3g}" if time else "fails" for time in microseconds)


def _cell(found: dict[str, Any], chip: str, precision: str) -> str:
    if chip not in found:
        return ""
    text = _arrow(*(found[chip][side][precision] for side in ("baseline", "npuopt")))
    return text + ("" if found[chip]["as is"][precision] else " †")


def _times(results: Results, names: Iterable[str], title: str) -> str:
    rows = (
        [name, *(_cell(found, *build) for build in _BUILDS)]
        for name in names
        if (found := results["speed"].get(name))
    )
    return _table([f"{title}, ms", *_BUILDS.values()], rows)


def _shipped(results: Results) -> str:
    def cell(found: dict[str, Any]) -> str:
        text = _arrow(found["as is"], found["npuopt"])
        return text + (f" (exit {found['exit']})" if found["exit"] else "")

    def batches(found: dict[str, Any]) -> str:
        return _arrow(found["batch 1"], found[f"batch {BATCH}"])

    def gains(records: Iterable[dict[str, Any]], before: str, after: str) -> str:
        return _middles([x[before] / x[after] for x in records if x[before] and x[after]])

    rows = []
    for title, is_unseen in (("used in tuning", False), ("unseen", True)):
        group = {name: x for name, x in results["shipped"].items() if x["unseen"] == is_unseen}
        for name, x in group.items():
            rows.append([name, *(cell(x[chip]) for chip in CHIPS), batches(x[BATCH_CHIP])])
        middles = [gains((x[chip] for x in group.values()), "as is", "npuopt") for chip in CHIPS]
        batched = gains((x[BATCH_CHIP] for x in group.values()), "batch 1", f"batch {BATCH}")
        rows.append([f"**{len(group)} {title}: mean / median**", *middles, batched])
    return _table(["Trained model, ms", *CHIPS, f"{BATCH_CHIP}, batch 1 → {BATCH}"], rows)


def _own_costs(results: Results) -> str:
    def cell(found: dict[str, Any], key: str, form: str) -> str:
        return " / ".join(f"{found[x][key]:{form}}" if found[x] else "fails" for x in TOOLS)

    rows = (
        [name, cell(x, "s", ".1f"), cell(x, "mb", ".0f")] for name, x in results["time"].items()
    )
    return _table([" / ".join(TOOLS), "Seconds", "Peak MB"], rows)


def _draw(results: Results, path: Path) -> None:
    gains = {chip: _ratios(results, MODELS, (chip, "int8"), "baseline") for chip in CHIPS}
    timed = {name for each in gains.values() for name in each}
    names = sorted(timed, key=lambda name: [each.get(name, 1) for each in gains.values()])
    figure = Figure(figsize=(7.5, 1.2 + 0.28 * len(names)), layout="constrained")
    axes = figure.subplots()
    for offset, colour, (chip, found) in zip((0.2, -0.2), _COLOURS, gains.items()):
        places = [names.index(name) + offset for name in found]
        lengths = [gain - 1 for gain in found.values()]
        bars = axes.barh(places, lengths, 0.4, left=1, color=colour, label=chip)
        axes.bar_label(bars, [f"{gain:.2f}" for gain in found.values()], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.07, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("Predicted speed-up in INT8")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), atomic(path) as draft:
        figure.savefig(draft, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def write(results: Results, page: Path) -> None:
    """Replace what stands between the page's markers, and the chart beside it."""
    chart = page.with_suffix(".svg")
    _draw(results, chart)
    sections = (
        "## The file that ships",
        _shipped(results),
        "## The rewritten graph",
        _speed_ups(results),
        "\n".join(f"- {line}" for line in _findings(results)),
        f"![The predicted speed-up of each model on each chip]({chart.name})",
        _times(results, MODELS, "Model"),
        _times(results, PUBLISHED, "Published model"),
        _printed_errors(results),
        *([_own_costs(results)] if results["time"] else []),
    )
    text = _BETWEEN_MARKERS.sub(lambda _: "\n\n".join(sections) + "\n", page.read_text("utf-8"))
    with atomic(page) as draft:
        draft.write_text(text, encoding="utf-8")
