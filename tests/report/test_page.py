"""The page, used in a browser from the disk."""

import re
import shutil
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest

from fastdet.jobs.picture_keeper import PictureKeeper
from fastdet.report import findings, page
from fastdet.store.records import read_records
from tests.cli.commands import run, save, save_pages
from tests.report.browser import CHROMIUM, chromium
from tests.report.results import box, fastdet, rows, write_records, write_visits

pytestmark = pytest.mark.usefixtures("workplace")
PAGE = "out/report/index.html"
FITS = "document.documentElement.scrollWidth <= innerWidth"
IN_SIGHT = """all("%s").map((x) => {
  const { left, top, right, bottom } = x.getBoundingClientRect();
  return left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight && bottom > top;
})"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium, or FASTDET_CHROMIUM")
    with chromium() as browser:
        yield browser


def write_passers(path, starts, **more):
    """Forty seconds, in which a red and then a blue thing cross the picture in turn."""
    frames = [
        [
            box(20 * (x - 5 * start), 100 + 60 * number, ("red", "blue")[number % 2], side=40)
            for number, start in enumerate(starts)
            if 0 <= x - 5 * start <= 30
        ]
        for x in range(200)
    ]
    write_records(path, frames, rate=5, **more)


def test_the_filters_and_ten_thousand_events(browser):
    visits = [[box(0, 0, "red" if x % 4 else "blue", (x % 100 + 0.5) / 100)] for x in range(5000)]
    for name in "Gate.mp4", "yard.mp4":
        write_records(f"out/{name}.jsonl", (y for x in visits for y in (x, [])), rate=0.5)
    fastdet("report out --no-thumbnails")
    script = """
        const seen = [], note = () => seen.push([byId("shown").textContent, all(".event").length,
          texts(".timeline .title b"), [...new Set(texts(".event .name"))].sort()]);
        note(); byId("more-events").click(); note();
        all(".class")[1].click(); note();
        enter("source", "gate"); note();
        enter("score", "0.96"); note();
        all(".class")[1].click(); enter("order", "score");
        all(".lane")[0].click();
        return [seen, texts(".class .row"), texts("#events .score")[0], texts("dialog[open] .when"),
          all("*").length < 2000];
    """
    videos, classes = ["Gate.mp4", "yard.mp4"], ["blue", "red"]
    browser.open(PAGE)
    assert browser.run(script) == [
        [
            ["10,000 of 10,000", 60, videos, classes],
            ["10,000 of 10,000", 120, videos, classes],
            ["2,500 of 10,000", 60, videos, ["blue"]],
            ["1,250 of 10,000", 60, ["Gate.mp4"], ["blue"]],
            ["50 of 10,000", 50, ["Gate.mp4"], ["blue"]],
        ],
        ["red150 events", "blue50 events"], "0.99", ["6:28.0"], True,
    ]  # fmt: skip


def test_names_stay_text_and_the_page_fits_a_narrow_window(browser, monkeypatch):
    monkeypatch.setattr(page, "_MOST_EMBEDDED_BYTES", 0)
    names, video = ["</script><u>{{ 1 }}", "__proto__"], f"<u>&amp; #?%20{'long' * 30}.mp4"
    Path("squares.names").write_text("\n".join(names))
    write_visits(f"in/{video}")
    Path("in/<u>.png").write_text("no image")
    run("in --out out", status=1)
    fastdet("report out --clips --zone '<u>=0,0 1,1'")
    browser.open(PAGE, width=390)
    script = f"""
        return [texts(".event .name"), texts(".event .source")[0], texts("dt"), all("u").length,
          {FITS}, all(".box").map((x) => x.getBBox().x), texts(".label")[0],
          [...events.map((x) => x.clip), ...data.pictures].map(decodeURIComponent)];
    """
    *facts, links = browser.run(script)
    assert facts == [[*names, names[0]], video, ["<u>.png"], 0, True, [16, 64, 16], "<u>"]
    assert {Path("out/report", x).is_file() for x in links} == {True}
    browser.click("#class-0")
    browser.load("Page.reload")
    assert browser.value('texts(".chip")') == names[:1]


def test_clips_play_in_the_page_and_filters_survive_back_and_a_reload(browser):
    write_visits("a.mp4")
    run("a.mp4 --out out")
    fastdet("report out --clips")
    browser.open(PAGE)
    browser.run('enter("score", "0.5"); enter("source", "A.m"); enter("order", "length")')
    browser.click("#class-1")
    state = '[...all("input, select").map((x) => x.value), ...texts(".chip, #shown")]'
    expected = ["0.5", "A.m", "length", "blue", "1 of 3"]
    browser.click(".play")
    browser.until('all("dialog[open] video")[0]?.currentTime > 0')
    browser.back()
    browser.until('!all("video").length')
    assert browser.value(state) == expected
    browser.load("Page.reload")
    assert browser.value(state) == expected
    browser.load("Page.navigate", url="about:blank")
    browser.back()
    browser.until('document.readyState === "complete" && all(".chip").length')
    assert browser.value(state) == expected


def test_totals_boxes_and_counts_follow_the_score_filter(browser):
    crowd = [box(40 * x, 0, score=score) for x, score in enumerate([0.7, 0.5, 0.3])]
    frames = [crowd, [box(0, 0, score=0.6)] * 2, [box(0, 0, "blue", 0.6999)]]
    write_records("out/a.mp4.jsonl", frames)
    fastdet("report out --no-thumbnails")
    browser.open(PAGE)
    script = """enter("score", "%s"); return [texts(".tile, .class .row, .facts, .score").join("|"),
        all(".box")[0].getAttribute("d").split("M").length - 1,
        /do not follow/.test(texts("#note"))]"""
    assert [browser.run(script % x) for x in ("0", "0.6", "0.7")] == [
        ["2events|red1 event|blue1 event| up to 3|0.70|0.69", 3, False],
        ["2events|red1 event|blue1 event| up to 2|0.70|0.69", 1, True],
        ["1event|red1 event|blue0 events|0.70", 1, True],
    ]


def test_empty_photos_are_listed_apart_from_those_of_other_things(browser):
    for name, found in {"a": [box(0, 0)], "b": [box(0, 0, "blue")], "c": [], "d": []}.items():
        write_records(f"out/{name}.png.jsonl", [found], None)
    said = fastdet("report out --classes red --no-thumbnails").stderr
    assert "(2 empty, 1 of other things)" in said
    empty = [x["source"] for x in rows("out/report/events.csv") if not x["name"]]
    browser.open(PAGE)
    browser.click("#view-empty")
    assert browser.value('texts("#events .source")') == empty == ["c.png", "d.png"]
    browser.click("#view-others")
    assert browser.value('texts("#events .source")') == ["b.png"]


def test_a_page_that_is_sent_alone_says_what_is_missing_and_so_does_the_command(
    browser, monkeypatch
):
    write_visits("a.mp4")
    run("a.mp4 --out out")
    assert "alone" not in fastdet("report out").stderr
    sizes = [x.stat().st_size for x in Path("out/report/thumbnails").iterdir()]
    monkeypatch.setattr(page, "_MOST_EMBEDDED_BYTES", sum(sizes) - 1)
    assert "index.html alone lacks 1 picture and 3 clips" in fastdet("report out --clips").stderr
    browser.open(shutil.copy(PAGE, "sent.html"))
    assert re.search(
        r"1 picture and 3 clips\s+of this report", browser.value('texts("#linked")[0]')
    )
    browser.until('all("#events .absent").length && all("#events image").length')
    browser.click(".play")
    browser.until('/clip is missing/.test(texts("dialog"))')
    assert "thumbnails/ and clips/" in browser.value('byId("missing").innerText')


@pytest.mark.parametrize("width", [390, 1200])
def test_a_cameras_report_is_readable_and_leads_with_arrivals_clocks_and_pictures(browser, width):
    folder, times = Path("out/door.live"), [1798886630 + x / 5 for x in range(200)]
    path = folder / "20270102T104350.000Z.jsonl"
    write_passers(
        path, [2, 12, 25], source="rtsp://192.168.1.20/Streaming/Channels/101", times=times
    )
    (folder / ".fastdet-feed").touch()
    keeper = PictureKeeper(folder)
    for record in read_records(path):
        keeper.offer(record, lambda: np.zeros((480, 640, 3), np.uint8))
    fastdet("report out --every 1m")
    clocks = [x["clock"][:19].replace("T", " ") for x in rows("out/report/arrivals.csv")]
    assert all(x["clock"] for x in rows("out/report/events.csv"))
    browser.open(PAGE, width)
    assert browser.value('texts("#listed, .total")') == ["1", "2", "Arrivals"]
    assert [x[:19] for x in browser.value('texts(".when")')] == clocks
    assert browser.value(f'[{FITS}, all("#events image").length]') == [True, 3]
    assert max(browser.value('all(".source, .title b").map((x) => x.getClientRects().length)')) <= 2
    assert "camera's frames" in browser.value('texts("#clocks")[0]')
    browser.click("#arrival-chart-1")
    browser.click("summary")
    browser.until('all("td").length')
    assert browser.value('texts("#shown, tr > :last-child")') == ["All", "1", "2", "2 of 3"]
    browser.click("#view-events")
    assert browser.value('all("#events image").length') == 3


@pytest.mark.parametrize("window", [(1200, 900), (390, 800), (1000, 380)])
def test_a_small_object_can_be_judged(browser, window):
    photo = np.zeros((1500, 2000, 3), np.uint8)
    photo[700:732, 900:932] = np.repeat([0, 255] * 8, 2)[None, :, None]  # Lost in a thumbnail.
    cv2.imwrite("a.bmp", photo)
    write_records("out/a.bmp.jsonl", [[box(900, 700, side=32)]], None, size=(2000, 1500))
    fastdet("report out")
    browser.open(PAGE, *window)
    browser.click(".enlarge")
    assert browser.value(IN_SIGHT % "#close, #large > svg") == [True] * 3
    x, y, width, height = browser.run("""
        const { x, y, width, height } = all("#large .box")[0].getBoundingClientRect();
        return [x, y, width, height].map(Math.round);""")
    assert width == pytest.approx(height, abs=1)
    assert width > 120
    shown = cv2.imdecode(np.frombuffer(browser.screenshot(), np.uint8), cv2.IMREAD_GRAYSCALE)
    assert np.count_nonzero(np.diff(shown[y + height // 2, x + 5 : x + width - 5] > 128)) >= 14
    browser.click("#close")
    assert not browser.value('byId("closer").open')


def test_the_keyboard_soon_reaches_the_slider_and_the_timelines(browser):
    many = [box(0, 0, f"class {x}") | {"class_id": x} for x in range(50)]
    write_records("out/a.mp4.jsonl", [many, [], [], many], rate=0.5)
    fastdet("report out --no-thumbnails")
    browser.open(PAGE)

    def after(*keys):
        for key in keys:
            browser.press(key)
        return browser.value("document.activeElement.ariaLabel")

    assert after("Tab", "Tab", "ArrowRight") == "Lowest score"
    assert browser.value('texts("#least")') == ["0.01"]
    lane = after(*["Tab"] * 4, "Enter", "Tab")
    assert lane == "class 0 in a.mp4: 2 events"
    after("Enter", "ArrowRight")
    assert browser.value('texts("dialog[open] .when")') == ["0:06.0"]
    assert after("Escape") == lane


def test_lines_zones_and_chosen_classes_are_named_and_stay_in_sight(browser):
    pytest.importorskip("trackers")
    write_passers("out/a.mp4.jsonl", [2, 10, 18, 26])
    write_records(
        "out/b.png.jsonl", [[box(0, 0, f"c{x}") | {"class_id": x} for x in range(2, 40)]], None
    )
    lines = "--line '0.3,0 0.3,1' --line '0.7,0 0.7,0.3'"
    fastdet(f"report out {lines} --zone yard=0,0,1,1 --zone 0,0,9,9 --no-thumbnails")
    browser.open(PAGE, height=600)
    labels = browser.value(
        'all(".event").map((x) => [...x.querySelectorAll(".label")].map((y) => y.textContent))'
    )
    assert (labels[0], labels[-1]) == (["yard", "Zone 2", "Line 1", "Line 2"], ["yard", "Zone 2"])
    assert "track" not in browser.value("document.body.innerText")
    assert browser.value('texts("#lines p")') == [
        "Line 12 blue right2 red right",
        "Line 21 red right",
    ]
    browser.run('all(".class").slice(1).forEach((x) => x.ariaPressed && byId(x.id).click())')
    browser.run('all(".chip").slice(3).forEach((x) => x.click()); scrollTo(0, 9999)')
    assert browser.value(IN_SIGHT % ".chip, #clear, #lines") == [True] * 5
    browser.click("#clear")
    assert browser.value('texts(".chip, #shown")') == ["42 of 42"]


def test_pages_count_from_1_and_a_name_is_found_in_either_form_of_its_accent(browser):
    name = unicodedata.normalize("NFD", "café.tif")
    save_pages(name, 2)
    run(f"{name} --out out")
    fastdet("report out")
    browser.open(PAGE)
    assert browser.run('enter("source", "CAF\\u00c9"); return texts(".when")') == ["", "page 2"]


def test_a_small_page_needs_no_other_file():
    save("a.png", red=[(0, 0)])
    run("a.png --out out")
    fastdet("report out")
    text = Path(PAGE).read_text("utf-8")
    assert text.count("data:image/jpeg") == 1
    assert re.findall(r"https?://[^\"]*", text) == ["http://www.w3.org/2000/svg"]


def test_past_its_limit_the_page_keeps_the_best_events(monkeypatch):
    monkeypatch.setattr(findings, "MOST_SHOWN", 2)
    for number, score in enumerate([0.31, 0.97, 0.32, 0.33, 0.34, 0.96, 0.35]):
        write_records(f"out/{number}.jpg.jsonl", [[box(0, 0, score=score)]], rate=None)
    fastdet("report out")
    text = Path(PAGE).read_text("utf-8")
    assert re.findall(r"null,null,(\d+),\[", text) == ["97", "96"]
    assert ("holds the 2 events" in text, len(rows("out/report/events.csv"))) == (True, 7)
