"""The HTML reports, in headless Chromium."""

import re
import shutil

import pytest
from conftest import SOFTMAX, entries_of, hostile, needs, rescored

import mutkern
from mutkern.report import scores
from mutkern.report.reading import read_report

playwright = pytest.importorskip("playwright.sync_api")
PHONE, LAPTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 720}
# The least ratio between any visible text and what lies behind it, as WCAG defines it.
CONTRAST = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  return Math.min(...[...document.body.querySelectorAll("*")]
    .filter((node) => node.checkVisibility())
    .filter((node) => [...node.childNodes].some((c) => c.nodeType === 3 && c.data.trim()))
    .map((node) => luminance(getComputedStyle(node).color) / luminance(behind(node)))
    .map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def browser():
    path = needs("Chromium", shutil.which("chromium") or shutil.which("chromium-browser"))
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Whatever a test does, the page must ask for no other file, open no dialog and log no error."""
    complaints, pages = [], []

    def show(report, viewport=LAPTOP, **options):
        (path,) = mutkern.write_report(report, tmp_path)
        pages.append(page := browser.new_page(viewport=viewport, offline=True, **options))
        page.on("request", lambda request: request.url.endswith(".html") or complaints.append(request.url))
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda what: complaints.append(str(what)))
        page.goto(f"file://{path}")
        return page

    yield show
    for page in pages:
        page.close()
    assert not complaints


@pytest.fixture(scope="module")
def comparison():
    checkers = ["kernelbench_legacy", "bitwise", SOFTMAX / "checker.py"]
    return mutkern.compare_checkers(
        checkers, SOFTMAX, rule=["half-exp", "wide-exp"], device="cpu", explain=False
    )


def listed(page):
    return page.locator("#list > details > summary").all_inner_texts()


def test_the_first_screen_answers_three_questions(weak_report, show):
    page, total = show(weak_report), scores.overall(read_report(weak_report))
    box = page.locator(".answers").bounding_box()
    assert box["y"] + box["height"] < LAPTOP["height"]
    strength, blind, change = page.locator(".answers section").all_inner_texts()
    assert f"Detected {total.detected} of {total.faults} faults" in strength
    assert "get through" in blind and weak_report["findings"][0]["remedy"] in change
    shown = page.locator("#findings").text_content()
    assert all(finding["text"] in shown for finding in weak_report["findings"]) and "e-0" in shown


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_pages_fit_a_phone_and_can_be_read(weak_report, comparison, show, scheme):
    for report in (weak_report, comparison, hostile(weak_report)):
        page = show(report, PHONE, color_scheme=scheme)
        page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert page.evaluate(CONTRAST) >= 4.5
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") == (scheme == "light")


def test_filters_findings_and_the_margin_agree_with_the_report(weak_report, show):
    page, misses = show(weak_report), [m for m in weak_report["mutants"] if m["status"] == "missed"]
    assert len(listed(page)) == len(misses)
    page.select_option("[name=family]", "precision")
    assert len(listed(page)) == sum(m["family"] == "precision" for m in misses) > 0
    page.click("#finding-2 a")
    names = weak_report["findings"][1]["mutants"]
    assert len(listed(page)) == len(names) and all(name in "".join(listed(page)) for name in names)
    page.fill("[name=text]", misses[0]["id"])
    page.click("#list summary")
    page.wait_for_selector("#list pre")
    assert f"N={misses[0]['witness']['dims']['N']}" in page.inner_text("#list")
    page.click("text=In the source")
    page.wait_for_selector("#code .under")
    assert misses[0]["id"] in page.inner_text("#code .under")
    wrong = [e for e in entries_of(weak_report) if e["status"] in ("missed", "rejected")]
    marks = page.locator("#code .line > :nth-child(2)").all_inner_texts()
    assert sum(int(mark[:-1] or 0) for mark in marks) == sum(e["file"] == misses[0]["file"] for e in wrong)


def test_it_works_by_keyboard(weak_report, show):
    page = show(weak_report)
    page.keyboard.press("Tab")
    family = page.evaluate("document.activeElement.textContent")
    page.keyboard.press("Enter")
    assert page.input_value("[name=family]") == family
    for _ in range(6):  # past the five filters
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector("#list pre ins, #list pre del")
    assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"


def test_hostile_text_stays_text(weak_report, show):
    plain, page = show(weak_report), show(hostile(weak_report))
    page.click("#list summary")
    page.wait_for_selector("#list pre")
    assert (
        page.locator("img").count() == 0 and page.locator("script").count() == plain.locator("script").count()
    )
    for part in ("h1", "#findings", "#code", "#list pre", "#provenance"):
        assert "</script><img src=x onerror=alert(1)>" in page.locator(part).first.text_content()
    assert "{{ 7 * 7 }}" in page.inner_text("h1")


def test_ten_thousand_mutants_are_all_within_reach_and_few_are_drawn(weak_report, show):
    own = weak_report["mutants"]
    many = [own[i % len(own)] | {"id": f"mutant-{i}-"} for i in range(10_000)]
    page = show(rescored(weak_report | {"mutants": many}))
    assert page.locator("*").count() < 3000
    assert (
        page.inner_text("#shown") == f"Showing 50 of {sum(m['status'] == 'missed' for m in many)} that match."
    )
    page.click("#more")
    assert len(listed(page)) == 100
    page.select_option("[name=status]", "")
    page.fill("[name=text]", "mutant-9999-")
    assert len(listed(page)) == 1


def test_a_presets_page_says_that_it_is_not_the_upstream_code(comparison, weak_report, show):
    assert ["not the upstream code" in show(r).inner_text("header") for r in (comparison, weak_report)] == [
        True,
        False,
    ]


def test_the_comparison_ranks_checkers_and_shows_their_false_kills(comparison, show):
    rows = [
        re.split(r"\s+", row.strip())
        for row in show(comparison).locator(".comparison tr").all_inner_texts()[1:]
    ]
    assert (rows[0][:2], rows[-1][:2]) == (["bitwise", "100.0%"], ["kernelbench_legacy", "0.0%"])
    assert rows[0][-2] != rows[-1][-2] == "0.0%"
