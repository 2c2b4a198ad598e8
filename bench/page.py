"""Writes the benchmark's summary, chart and table into the docs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from corpus import MODELS
from matplotlib.figure import Figure
from parts import CHIPS, PEERS, STRICT_CHIP, TOOLS

from npuopt.files import atomic

Results = dict[str, dict[str, Any]]  # By part, then by model.
_BETWEEN_MARKERS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_COLOURS = ("#1f6fb4", "#e08214")
_NOT_RUN = "not run"


def _gains(results: Results, chip: str, key: str = "cycles") -> dict[str, float]:
    """The baseline over npuopt's figure, for each model that compiles both ways."""
    costs = {name: found[chip] for name, found in results["speed"].items()}
    return {
        name: cost["baseline"][key] / cost["npuopt"][key]
        for name, cost in costs.items()
        if cost["baseline"] and cost["npuopt"]
    }


def _count(outcomes: Iterable[object]) -> str:
    found = list(map(bool, outcomes))
    return f"{sum(found)} of {len(found)}"


def _mean(ratios: Iterable[float]) -> str:
    found = list(ratios)
    return f"{geometric_mean(found):.2f}x" if found else "(none)"


def _against_best_peer(results: Results, key: str) -> Iterator[float]:
    for found in results["time"].values():
        if found["npuopt"] and (theirs := [found[peer][key] for peer in PEERS if found[peer]]):
            yield found["npuopt"][key] / min(theirs)


def _summary(results: Results) -> Iterator[str]:
    """A line for each finding of the parts that have been run."""
    legal, speed, peers = (results[part].values() for part in ("legal", "speed", "peers"))
    if legal:
        counts = [f"{who} {_count(each[who] for each in legal)}" for who in (*TOOLS, "as is")]
        yield f"Legal for {STRICT_CHIP}: {', '.join(counts)}."
    for chip in CHIPS if speed else ():
        counts = [f"{who} {_count(f[chip][who] for f in speed)}" for who in ("npuopt", "as is")]
        counts[1:1] = [f"{p} {_count(f[chip][p] for f in peers)}" for p in PEERS if peers]
        yield f"Compiles for {chip}: {', '.join(counts)}."
    for chip in CHIPS if speed else ():
        traffic = _mean(1 / gain for gain in _gains(results, chip, "kb").values())
        gains = [f"npuopt **{_mean(_gains(results, chip).values())}** with {traffic} the traffic"]
        gains += [f"{peer} {_mean(_peer_gains(results, chip, peer))}" for peer in PEERS if peers]
        yield f"Estimated speed-up on {chip}: {', '.join(gains)}."
    if results["time"]:
        seconds, memory = (_mean(_against_best_peer(results, key)) for key in ("s", "mb"))
        yield f"Time: {seconds} that of the faster peer. Peak memory: {memory} the leaner peer's."


def _peer_gains(results: Results, chip: str, peer: str) -> Iterator[float]:
    for name, found in results["peers"].items():
        before = results["speed"].get(name, {}).get(chip, {}).get("baseline")
        if before and found[chip][peer]:
            yield before["cycles"] / found[chip][peer]["cycles"]


def _chip_cells(found: dict[str, Any] | None, side: str) -> list[str]:
    if found is None:
        return [_NOT_RUN, "", ""]
    pair = found["baseline"], found.get(side, found["npuopt"])
    cells = [
        " → ".join(f"{cost[key] / unit:{form}}" if cost else "fails" for cost in pair)
        for key, unit, form in (("cycles", 1000, ",.0f"), ("kb", 1024, ".1f"), ("cpu", 1, ".0f"))
    ]
    return [cells[0] + ("" if found["as is"] else " †"), *cells[1:]]


def _rows(results: Results) -> Iterator[list[str]]:
    heads = ("kcycles", "traffic, MB", "CPU layers")
    of_chips = [f"{chip} {head}" for chip in CHIPS for head in heads]
    yield ["Model", f"Legal for {STRICT_CHIP}", *of_chips, "Seconds", "Peak MB"]
    yield ["---", "---", *["--:"] * (len(of_chips) + 2)]
    for name in MODELS:
        legal, speed, time = (results[part].get(name, {}) for part in ("legal", "speed", "time"))
        takes = " / ".join("yes" if legal[tool] else "no" for tool in TOOLS if legal)
        used = [
            " / ".join(f"{time[t][key]:{form}}" if time[t] else "fails" for t in TOOLS if time)
            for key, form in (("s", ".1f"), ("mb", ".0f"))
        ]
        costs = [cell for chip in CHIPS for cell in _chip_cells(speed.get(chip), "npuopt")]
        yield [name, takes or _NOT_RUN, *costs, used[0] or _NOT_RUN, used[1]]
        if any("unsplit" in found for found in speed.values()):
            costs = [
                cell if "unsplit" in speed[chip] else ""
                for chip in CHIPS
                for cell in _chip_cells(speed[chip], "unsplit")
            ]
            yield [f"{name}, unsplit", "", *costs, "", ""]


def _draw(results: Results, path: Path) -> None:
    gains = {chip: _gains(results, chip) for chip in CHIPS}
    names = sorted(results["speed"], key=lambda n: max(each.get(n, 1) for each in gains.values()))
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
    axes.set_xlabel("Speed-up in the compiler's own estimate")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), atomic(path) as draft:
        figure.savefig(draft, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def write(results: Results, page: Path) -> None:
    """Replace what stands between the page's markers, and the chart beside it."""
    chart = page.with_suffix(".svg")
    _draw(results, chart)
    sections = (
        "\n".join(f"- {line}" for line in _summary(results)),
        f"![The estimated speed-up of each model on each chip]({chart.name})",
        "\n".join(f"| {' | '.join(row)} |" for row in _rows(results)),
    )
    text = _BETWEEN_MARKERS.sub(lambda _: "\n\n".join(sections) + "\n", page.read_text("utf-8"))
    with atomic(page) as draft:
        draft.write_text(text, encoding="utf-8")
