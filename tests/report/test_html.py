"""The HTML report: what it says, and how it behaves in a real browser."""

import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import onnx
import pytest
from compiler_graphs import node, normal
from misfit_models import nms_detector, with_middle, with_tail

import npuopt
from npuopt.cli.main import main
from npuopt.driver.verdict import judged
from npuopt.report.compilation import Compilation, Layer, OutputCheck
from npuopt.report.data import PassReport, Problem, Rewrite
from npuopt.report.html import render

HOSTILE = (
    "</svg></code><img src=x onerror=\"document.title='owned'\"><script>alert(1)</script>&amp;"
)


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render(report))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += "" if self.lasttag == "style" else f"{data}\n"

    def all(self, tag, kind=""):
        return [a for t, a in self.tags if t == tag and kind in ["", *a.get("class", "").split()]]


def with_batchnorm(name="norm", refused=False):
    statistics = {key: abs(normal(16, seed=seed)) + 1 for seed, key in enumerate("gbmv")}
    tail = [node("BatchNormalization", ["features", *"gbmv"], [f"{name}_out"], name)]
    tail += [node("Atan", tail[0].output, [f"{name}_end"], f"{name}_last")] * refused
    return with_tail(tail, tail[-1].output, statistics)


def compiled(report, name="layer", count=3, **changes):
    """The record of a compile, as data: the page does not care which vendor made it."""
    layers = tuple(Layer(f"{name}{i}", None, "Conv", 100 * i, 5, i == 0) for i in range(count))
    done = Compilation("A toolkit", "fp16", True, True, estimate=300, traffic_kb=15, layers=layers)
    outputs = (OutputCheck(name, "agrees", 1e-3, 2e-3, 1.0),)
    done = replace(done, **{"cpu_layers": layers[:1], "outputs": outputs} | changes)
    return judged(replace(report, compilation=done))


@pytest.fixture(scope="module")
def report():
    return npuopt.optimize(with_batchnorm(), "rk1808").report


@pytest.fixture(scope="module")
def hostile_reports():
    model = with_batchnorm(HOSTILE, refused=True)
    model.graph.name = HOSTILE
    reports = [npuopt.optimize(model, "rk1808", split_host=x).report for x in (False, True)]
    return [reports[0], compiled(reports[1], HOSTILE, notes=(HOSTILE,), log=HOSTILE)]


def test_the_verdict_comes_first_and_then_each_pass(report):
    page = Page(report)
    assert page.text.index("Legal for rk1808, and checked") < page.text.index("fold-batchnorm")
    labels = [drawing["aria-label"] for drawing in page.all("svg", "graph")]
    assert labels[:2] == ["before: Conv, BatchNormalization", "after: Conv"]


@pytest.mark.parametrize(
    ("changes", "tone", "headline"),
    [
        ({}, "good", "the simulator agrees"),
        ({"checked": False}, "warn", "did not confirm"),
        ({"ok": False, "cause": "it crashed", "estimate": None}, "bad", "no compiled file"),
    ],
)
def test_only_a_confirmed_compile_is_green(report, changes, tone, headline):
    page = Page(compiled(report, **changes))
    assert tone in page.all("div", "verdict")[0]["class"] and headline in page.text


def test_an_unchecked_model_is_not_green(report):
    page = Page(
        judged(replace(report, check=replace(report.check, verdict="unverified", detail="why")))
    )
    assert "warn" in page.all("div", "verdict")[0]["class"] and "matches" not in page.text


def test_layers_are_ranked_by_cost_and_those_on_the_cpu_are_listed(report):
    text = Page(compiled(report)).text
    assert re.findall(r"layer\d", text) == ["layer2", "layer1", "layer0", "layer0"]
    assert "66.7%" in text and "No board was used" in text


def test_each_dot_lies_on_its_side_of_the_tolerance(report):
    errors = {0.0: "verified", 9.9e-6: "verified", 1.01e-5: "refuted", None: "refuted"}
    rewrites = [Rewrite("r", "n", v, v == "verified", error, 1e-5) for error, v in errors.items()]
    rewrites.append(Rewrite("r", "n", "unverified", True, 0.0, 1e-5))
    page = Page(replace(report, passes=[PassReport("p", "", rewrites)]))
    limit = float(page.all("line", "limit")[0]["x1"])
    sides = [(dot["class"], float(dot["cx"]) > limit) for dot in page.all("circle")]
    assert sides == [("verified", False)] * 2 + [("refuted", True)] * 2
    assert "1 unverified" in page.text


def test_what_remains_comes_with_what_to_do():
    text = Page(npuopt.optimize(nms_detector(), "rk1808").report).text
    assert "Not legal for rk1808: 1 node is in the way" in text and "--split-host" in text
    text = Page(npuopt.optimize(with_middle(), "rk1808", split_host=True).report).text
    assert "in 2 parts" in text and "3. NPU: part3" in text


def test_names_stay_text_and_nothing_is_fetched(hostile_reports):
    for each in hostile_reports:
        page = Page(each)
        assert HOSTILE in page.text
        assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
        assert all(link["href"].startswith("#") for link in page.all("a"))
        assert not re.search(r"https?:|url\(|@import", render(each))


def test_the_command_line_writes_the_page_that_its_json_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(nms_detector(), "m.onnx")
    reports = ["--report", "r.html", "--report", "r.json"]
    assert main(["m.onnx", "-t", "rk3588", "--split-host", *reports]) == 0
    written = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert written == render(npuopt.Report.load("r.json")) and "2. Host: post" in written


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs the dev extra's playwright")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and fails the test if the page fetches, runs or complains of anything."""
    events = []

    def show(report, width=1200):
        path = tmp_path / "report.html"
        path.write_text(render(report), encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.goto(path.as_uri())
        return page

    yield show
    assert not events


@pytest.mark.browser
@pytest.mark.parametrize("width", [1200, 400])
def test_in_a_browser_the_page_fits_and_hostile_names_do_nothing(show, hostile_reports, width):
    page = show(hostile_reports[1], width)
    assert page.title() == f"{HOSTILE} for rk1808"
    assert page.locator("h1").bounding_box()["y"] < 300
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    overflows = """labels => labels.filter(label =>
        label.getBBox().width > label.previousElementSibling.getBBox().width).length"""
    labels = page.locator("svg.graph rect + text")
    assert labels.count() >= 3 and labels.evaluate_all(overflows) == 0

    rewrites = page.locator("#rewrites details").first
    assert not rewrites.locator("table").is_visible()
    rewrites.locator("summary").click()
    assert HOSTILE in rewrites.locator("table").inner_text()


@pytest.mark.browser
def test_a_large_model_gives_the_browser_little_to_lay_out(show, report):
    rewrites = [Rewrite("r", f"n{i}", "verified", True, 1e-9 * i, 1e-5) for i in range(2000)]
    problems = [Problem(f"n{i}", "Sin", "cpu_operator", "cpu", "slow") for i in range(2000)]
    large = replace(report, passes=[PassReport("p", "", rewrites)], problems=problems)
    page = show(compiled(large, count=2000))
    shown = "[...document.querySelectorAll('body *')].filter(x => x.checkVisibility()).length"
    assert page.evaluate(shown) < 700 and len(page.content()) < 1_000_000
