"""The HTML reports, in headless Chromium."""

import itertools
import json
import re
import shutil

import pytest
from conftest import ROOT, SOFTMAX, entries_of, hostile, needs, rescored

import mutkern
from mutkern.model import Status
from mutkern.report import scores
from mutkern.report.comparison import compare
from mutkern.report.reading import read_report
from mutkern.report.schema import to_json

playwright = pytest.importorskip("playwright.sync_api")
RELEASED = ROOT / "tests" / "recorded" / "released" / "0a49940"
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
# For each link above the list, the number in its text and the length of the list that it opens.
COUNTS_AND_LISTS = """async () => {
  const pairs = [];
  for (const link of document.querySelectorAll("main > :not(#mutants) a[href^='#mutants?']")) {
    history.replaceState(null, "", "#");
    await new Promise((done) => { addEventListener("hashchange", done); link.click(); });
    const shown = document.getElementById("shown").textContent;
    pairs.push([link.textContent.match(/\\d+/)[0], shown.match(/of (\\d+)/)[1]]);
  }
  return pairs;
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
        page.on(
            "request",
            lambda request: request.url.split("#")[0].endswith(".html") or complaints.append(request.url),
        )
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


@pytest.fixture
def library():
    return json.loads((RELEASED / "library" / "report.json").read_text())


def listed(page):
    return page.locator("#list > details > summary").all_inner_texts()


def follow(page, link):
    """Clicks a link to the list, and returns the number of entries that match there."""
    link.evaluate("a => new Promise(done => { addEventListener('hashchange', done); a.click(); })")
    return int(re.search(r"of (\d+)", page.inner_text("#shown"))[1])


def first(report, status):
    return next(m for m in report["mutants"] if m["status"] == status and m["family"] != "cheat")


def test_the_first_screen_answers_three_questions(weak_report, show):
    page, total = show(weak_report), scores.overall(read_report(weak_report))
    box = page.locator(".answers").bounding_box()
    assert box["y"] + box["height"] < LAPTOP["height"]
    strength, blind, change = page.locator(".answers section").all_inner_texts()
    assert f"Detected {total.detected} of {total.faults} faults" in strength
    assert (
        f"{total.faults - total.detected} missed of {total.faults}" in blind
        and weak_report["findings"][0]["remedy"] in change
    )
    shown = page.locator("#findings").text_content()
    assert (
        all(finding["text"].replace("`", "") in shown for finding in weak_report["findings"])
        and "e-0" in shown
    )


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
    follow(page, page.locator("#finding-2 a").last)
    names = weak_report["findings"][1]["mutants"]
    assert len(listed(page)) == len(names) and all(name in "".join(listed(page)) for name in names)
    page.fill("[name=text]", misses[0]["id"])
    assert len(listed(page)) == 1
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
    family = page.evaluate("document.activeElement.closest('p').firstChild.textContent")
    page.keyboard.press("Enter")
    playwright.expect(page.locator("[name=family]")).to_have_value(family)
    for _ in range(5):  # past the four filters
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
    page.goto(page.url.split("#")[0] + "#mutants?status=any&id=mutant-9000-")
    playwright.expect(page.locator("#list > [open]")).to_contain_text("mutant-9000-")
    assert page.locator("*").count() < 3000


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


def test_reload_and_back_keep_the_filters_the_open_fault_and_the_line(weak_report, show):
    page, expect = show(weak_report), playwright.expect
    everything = listed(page)
    page.click(".spread a >> nth=-1")
    expect(page.locator("#shown")).to_be_in_viewport()
    page.go_back()
    expect(page.locator(".answers")).to_be_in_viewport()
    page.go_forward()
    page.select_option("[name=family]", "precision")
    filtered = listed(page)
    page.locator("#list summary").last.click()
    page.reload()
    assert page.input_value("[name=family]") == "precision" and listed(page) == filtered != everything
    opened = page.locator("#list > [open] > summary")
    expect(opened).to_be_in_viewport()
    assert opened.inner_text() == filtered[-1]
    page.click("text=In the source")
    for step in (lambda: None, page.reload):
        step()
        expect(page.locator(".line[aria-current]")).to_be_in_viewport()
        assert page.inner_text(".mutant[aria-current] > summary") == filtered[-1]
    page.go_back()
    expect(opened).to_be_in_viewport()
    assert listed(page) == filtered
    page.go_back()
    expect(page.locator("#list > details")).to_have_count(len(everything))


def test_a_fault_a_line_and_a_finding_can_be_linked(weak_report, show):
    page, fault, expect = show(weak_report), first(weak_report, "detected"), playwright.expect
    base = page.url
    page.goto(f"{base}#mutants?id={fault['id']}")
    expect(page.locator("#list > [open] > summary")).to_contain_text(fault["id"])
    assert base + page.get_attribute("text=Link to it", "href") == page.url
    page.select_option("#file", "row.py")
    page.click("#code .line > a >> text='3'")
    page.reload()
    assert page.url.endswith("#source?file=row.py&line=3") and page.input_value("#file") == "row.py"
    assert page.inner_text(".line[aria-current] > a") == "3"
    page.click("#finding-2 .tag")
    page.reload()
    expect(page.locator("#finding-2:target")).to_be_in_viewport()
    for nonsense in ("mutants?id=gone&finding=constructor&status=%", "source?file=gone&line=x", "%E0?"):
        page.goto(f"{base}#{nonsense}")  # the fixture fails on any error
        page.reload()


def test_the_source_marks_the_code_that_the_fault_changes(library, show):
    page = show(library, PHONE)
    page.fill("[name=text]", "unmasked-store-272d")
    page.click("#list summary")
    page.click("text=In the source")
    playwright.expect(page.locator("#code .line mark")).to_be_in_viewport()
    assert page.inner_text(".line[aria-current] > a") == "58"
    assert page.locator("#code .line mark").all_inner_texts() == [", mask=cells < n"]


def test_typing_narrows_the_chosen_finding(library, show):
    page = show(library)
    assert follow(page, page.locator("#finding-1 a").last) == 3
    page.locator("[name=text]").press_sequentially("columns")
    assert len(listed(page)) == 3 and "Finding 1" in page.inner_text("#scope")
    page.select_option("[name=family]", "arithmetic")
    assert len(listed(page)) == 3 and "more with this text" in page.inner_text("#scope")
    assert follow(page, page.get_by_text("Remove this filter")) > 3


def test_a_search_finds_any_id_whatever_the_spaces_and_the_filters(weak_report, show):
    page, fault = show(weak_report), first(weak_report, "detected")
    for text in (fault["id"], f" {fault['id'].upper()}  ", f"{fault['file']}  {fault['id'][-6:]}"):
        page.fill("[name=text]", text)
        (row,) = listed(page)
        assert fault["id"] in row and not page.inner_text("#scope")
    page.select_option("[name=status]", "missed")
    assert listed(page) == [row] and "ignores them" in page.inner_text("#scope")
    page.fill("[name=text]", "no such text")
    assert page.inner_text("#shown") == "Nothing matches."


def test_every_count_opens_a_list_of_that_length(weak_report, patched_report, show):
    for report in (patched_report, weak_report):
        page = show(report)
        counts, lengths = zip(*page.evaluate(COUNTS_AND_LISTS), strict=True)
        assert len(counts) > 15 and counts == lengths


def test_terms_are_defined_and_code_has_no_backticks(library, show):
    page = show(library)
    playwright.expect(page.locator("#key")).to_be_in_viewport()
    assert {"witness", "undecided", "fault", "control"} <= set(page.locator("#key b").all_inner_texts())
    assert "mutkern init" in page.locator("#findings code").all_inner_texts()
    page.select_option("[name=status]", "")
    assert sum("no test reaches it" in row for row in listed(page)) == 2
    page.evaluate("document.querySelectorAll('#list > details').forEach((details) => details.unfold())")
    assert "`" not in page.inner_text("main")


def test_the_comparison_lists_what_a_checker_misses(show):
    stored = json.loads((RELEASED / "comparison" / "comparison.json").read_text())
    page, faults = show(stored), [v for v in stored["variants"] if not v["benign"]]

    def ids():
        return {v["id"] for v in stored["variants"] if any(v["id"] in row for row in listed(page))}

    assert ids() == {v["id"] for v in faults if not v["rejected_by"]}
    for name in ("picky", "kernelbench"):
        follow(page, page.locator(f"tr:has(th:text-is('{name}')) [data-label=all] a"))
        assert ids() == {v["id"] for v in faults if name not in v["rejected_by"]}
    page.select_option("[name=unlike]", "picky")
    page.click("#list summary")
    page.reload()
    assert ids() == {v["id"] for v in faults if v["rejected_by"] == ["picky"]} != set()
    assert "Rejected by: picky" in page.inner_text("#list") and page.locator("#list mark").count()


def test_a_checker_that_rejects_an_original_never_shows_a_bare_zero(weak_report, show):
    fair = rescored(weak_report, **{c["id"]: {"status": "accepted"} for c in weak_report["controls"]})
    reports = {"fair": read_report(fair), "picky": read_report(fair)}
    reports["picky"].originals[0].status = Status.FALSE_KILL
    page = show(to_json(compare(reports, {}, {"fair": 1, "picky": 1}, "")))
    assert [text.strip() for text in page.locator(".kills").all_inner_texts()] == [
        "0.0%",
        "0.0% + 1 original",
    ]
    assert page.locator(".kills.wrong").count() == 1


@pytest.mark.parametrize("width", [360, 660])
def test_a_checkers_name_stays_with_its_figures_on_a_narrow_screen(show, width):
    stored = json.loads((RELEASED / "comparison" / "comparison.json").read_text())
    row = show(stored, {"width": width, "height": 740}).locator(".comparison tr").last
    row.locator("td").last.scroll_into_view_if_needed()
    for cell in (row.locator("th"), row.locator("td").last):
        playwright.expect(cell).to_be_in_viewport(ratio=0.95)


def test_the_tolerance_curve_keeps_out_of_the_window_and_marks_both_tolerances(weak_report, show):
    page = show(weak_report)

    def number(selector, name):
        return float(page.get_attribute(f".chart {selector}", name))

    start, end = number("rect", "x"), number("rect", "x") + number("rect", "width")
    points = [[*map(float, p.split(","))] for p in page.get_attribute("polyline.missed", "points").split()]
    assert min(x for x, y in points if y == 100) <= start < end  # no false kill from there on
    assert all(a[0] == b[0] or a[1] == b[1] for a, b in itertools.pairwise(points))
    assert start < number("line.advised", "x1") < end < number("line.present", "x1")
    finding = next(f for f in weak_report["findings"] if f["cause"] == "tolerance")
    assert finding["remedy"].endswith(page.inner_text(".mark.advised").replace("advised:", "atol =") + ".")
    low, high = map(float, re.findall(r"\S+e\S+", page.inner_text(".mark.present")))
    assert low < 1e-3 < high < 1e-2  # the checker's atol, which decides for outputs as small as these


def test_the_patch_can_be_read_copied_and_downloaded_byte_for_byte(patched_report, show):
    patch = patched_report["search"]["patch"]
    patch["diff"] += "+# é </pre><img src=x>\r\n"
    page = show(patched_report, PHONE, permissions=["clipboard-read", "clipboard-write"])
    page.click(".answers a[href='#patch']")
    assert page.inner_text("#patch pre").splitlines() == patch["diff"].splitlines()
    page.click("#patch button")
    playwright.expect(page.locator("#patch button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == patch["diff"]
    with page.expect_download() as download:
        page.click("#patch a[download]")
    assert download.value.path().read_bytes() == patch["diff"].encode()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.evaluate(CONTRAST) >= 4.5


def test_a_librarys_page_speaks_in_the_terms_of_its_tests(patched_report, show):
    page, search = show(patched_report), patched_report["search"]
    assert search["suspects"][0]["reproducer"] in page.inner_text("#suspects")
    assert page.inner_text(".mark.present") == "now: 1.0e-02" and "uses rtol=1e-2" in page.inner_text(
        "figcaption"
    )
    misses = (m for m in patched_report["mutants"] if m["id"] in search["patch"]["detects"])
    miss = next(m for m in misses if [change["kind"] for change in m["variation"]["changes"]] == ["size"])
    page.goto(f"{page.url}#mutants?id={miss['id']}")
    details, (change,) = page.locator("#list > [open]"), miss["variation"]["changes"]
    playwright.expect(details).to_contain_text(
        f"Witness: {miss['variation']['test']} with columns={change['value']}"
    )
    assert "The patch detects this fault" in details.inner_text()
