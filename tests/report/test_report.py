"""`fastdet report`: its events, its pictures, and the folder that it writes."""

import json
import shutil
from itertools import accumulate
from pathlib import Path
from unittest import mock

import cv2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdet.report import build
from fastdet.report.events import find_events
from fastdet.store.saved_results import SavedSource
from fastdet.written_paths import comparable
from tests.cli.commands import contents, files, run, save, save_pages
from tests.media.clips import played, write_clip
from tests.models.builders import squares
from tests.paths import ROOT
from tests.report.results import box, events, fastdet, rows, write_records, write_visits

pytestmark = pytest.mark.usefixtures("workplace")


def thumbnails(folder="out"):
    return files(f"{folder}/report/thumbnails")


@pytest.mark.parametrize(("flags", "step"), [("", 0), ("--stride 3", 0.3), ("--fps 1", 1)])
def test_planted_visits_are_found_within_a_sampled_frame(flags, step):
    write_visits("a.mp4")
    run(f"a.mp4 --out out {flags}")
    assert "3 events in 1 video" in fastdet("report out").stderr
    planted = ("red", 1, 2.9), ("blue", 2, 3.9), ("red", 6, 7.9)
    assert events() == [pytest.approx(("a.mp4", *x), abs=step) for x in planted]
    assert list(rows("out/report/events.csv")[0])[:5] == ["source", "start", "end", "name", "score"]


@given(st.lists(st.integers(0, 3), max_size=40), st.integers(0, 3))
def test_events_are_the_runs_that_no_long_absence_parts(scores, gap):
    records = (
        {"frame": x, "time": x, "width": 9, "height": 9, "detections": [box(0, 0, score=y)] * y}
        for x, y in enumerate(scores)
    )
    found = find_events(SavedSource("a", Path("a"), True, records, None), gap).events
    seen = [x for x, score in enumerate(scores) if score]
    starts = [x for x in seen if not any(scores[max(0, x - gap - 1) : x])]
    ends = [x for x in seen if not any(scores[x + 1 : x + gap + 2])]
    assert [(x.start, x.end) for x in found] == list(zip(starts, ends, strict=True))
    for event in found:
        best = max(scores[event.start : event.end + 1])
        assert (event.score, event.count) == (best, best)
        assert event.frame == scores.index(best, event.start)


def test_recordings_an_hour_apart_are_two_events_with_a_clip_each():
    times = [x / 10 + 3600 * (x >= 15) for x in range(30)]
    write_clip("a.mkv", [squares(red=[(16, 16)])] * 30, times=times)
    run("a.mkv --out out")
    fastdet("report out --clips")
    assert events() == [("a.mkv", "red", 0, 1.4), ("a.mkv", "red", 3601.5, 3602.9)]
    assert [len(played(f"out/report/clips/{x}")) for x in files("out/report/clips")] == [15, 15]
    fastdet("report out --gap 4000")
    assert len(events()) == 1


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        ([3600, *[0.1] * 9], 2),
        ([*[0.1] * 9, 3600], 2),
        ([*[0.1] * 9, 3600, 3600, *[0.1] * 9], 3),
        ([5, 3600, 5], 2),
        ([60] * 9, 1),
        ([*[0.1] * 9, *[5] * 9, *[0.1] * 9], 1),
        ([*[0.1] * 9, 0.9, *[0.1] * 9], 1),
    ],
    ids=["first", "last", "twice", "sampled", "time lapse", "rate falls", "short"],
)
def test_an_outage_ends_an_event_and_a_low_rate_does_not(steps, count):
    times = list(accumulate(steps, initial=0))
    write_records("out/a.mp4.jsonl", [[box(0, 0)]] * len(times), times=times)
    fastdet("report out --no-thumbnails")
    assert len(events()) == count


def test_photos_and_pages_tell_the_empty_from_the_rest():
    save("in/=both.png", red=[(0, 0), (32, 32)], blue=[(64, 0)])
    save("in/empty.png")
    save_pages("in/pages.tif", 2)
    run("in --out out")
    assert "4 events in 3 photos (1 empty)" in fastdet("report out").stderr
    found = [
        (Path(x["source"]).stem, x["name"], x["frame"], x["count"])
        for x in rows("out/report/events.csv")
    ]
    assert sorted(found) == [
        ("=both", "blue", "0", "1"), ("=both", "red", "0", "2"), ("empty", "", "0", "0"),
        ("pages", "red", "0", "1"), ("pages", "red", "1", "1"),
    ]  # fmt: skip
    assert len(thumbnails()) == 3


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--conf 0.5", ["red"]),
        ("--conf red=0.95", ["a, b"]),
        ("--conf 1=0.4,0.95", ["a, b"]),
        ("--conf both=0.6 --merge both=0,1", ["both"]),
        ("--classes 'a, b'", ["a, b"]),
        ("--classes 0,1", ["red", "a, b"]),
        ("--zone '0,0 100,0 0,100'", ["red"]),
        ("--zone 0.4,0.5,1,1", ["a, b"]),
        ("--zone '0,0 50,50' --zone '(290, 290); (320, 320)'", ["red", "a, b"]),
        ("--exclude-zone '0,0 50,50'", ["a, b"]),
    ],
)
def test_filters(flags, kept):
    write_records("out/a.mp4.jsonl", [[box(0, 0), box(300, 300, "a, b", 0.5)]])
    fastdet(f"report out {flags}")
    assert [x[1] for x in events()] == kept


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--conf 0.1", "only scores above 0.25 were saved"),
        ("--conf aruco=0.1,0.5", "only scores above 0.25 were saved"),
        ("--conf nan", "expected a number from 0 to 1"),
        ("--classes qr", "the job left out 'qr'"),
        ("--classes arco", "Did you mean 'aruco'"),
        ("--zone 1,2,3", "expected x,y"),
        ("--zone nan,0,9,9", "expected x,y"),
        ("--zone '0,0 5,5 9,9'", "around an area"),
        ("--line '5,5 5,5'", "two different points"),
        ("--tracks", "track"),
        ("--merge code", "expected NAME=CLASS,CLASS"),
        ("--merge code=qr,aruco", "--merge: the job left out 'qr'"),
        ("--merge code=arco", "Did you mean 'aruco'"),
        ("--merge a=aruco --merge b=aruco", "'aruco' is in two merged classes"),
        ("--merge code=aruco --classes aruco", "is merged into 'code'"),
        ("--zone a=0,0,5,5 --zone a=0,0,9,9", "a name of its own"),
        ("--every 1", "expected a period"),
        ("--every 0h", "expected a period"),
        ("--clock %H%M", "expected a year, month, day, hour and minute"),
        ("--follow --clips", "it only prints arrivals"),
    ],
)
def test_what_the_records_cannot_answer_is_refused(flags, problem):
    save("a.png")
    fastdet("detect a.png --model markers --classes aruco --out out")
    assert problem in fastdet(f"report out {flags}", status=2).stderr
    assert not Path("out/report").exists()


def test_a_class_that_was_saved_from_a_higher_score_is_named():
    save("a.png", red=[(0, 0)])
    run("a.png --conf red=0.5,0.25 --out out")
    assert "for 'red', only scores above 0.5" in fastdet("report out --conf 0.3").stderr
    assert "warning" not in fastdet("report out --conf blue=0.3").stderr


def test_merged_classes_are_one_in_reports_and_exports():
    def thing(x, name, class_id, score=0.9):
        return box(x, 0, name, score) | {"class_id": class_id}

    pickup = [thing(0, "car", 2, 0.6), thing(1, "truck", 7)]
    write_records("out/a.mp4.jsonl", [[*pickup, thing(50, "bus", 5), thing(90, "person", 0)]])
    fastdet("report out --merge vehicle=car,truck,bus --no-thumbnails")
    found = [(x["name"], x["count"]) for x in rows("out/report/events.csv")]
    assert found == [("vehicle", "2"), ("person", "1")]
    fastdet("convert out --out new --format csv --merge vehicle=2,truck,bus --classes vehicle")
    found = [(x["name"], x["class_id"], x["x1"]) for x in rows("new/detections.csv")]
    assert found == [("vehicle", "2", "1"), ("vehicle", "2", "50")]
    fastdet("convert out --out cars --format csv --merge truck=car")
    assert [x["class_id"] for x in rows("cars/detections.csv")] == ["7", "5", "0"]


def test_thumbnails_clips_and_crops_show_their_moment():
    write_visits("a.mp4")
    run("a.mp4 --out out --stride 4")
    fastdet("report out --classes blue --clips --crops")
    (thumbnail,) = thumbnails()
    assert cv2.imread(f"out/report/thumbnails/{thumbnail}")[40, 72, 0] > 200
    clip = played("out/report/clips/a.mp4/00002.000-00003.600_blue.mp4")
    assert [bool(x[40, 72].max() > 200) for _, x in clip] == [10 <= x < 30 for x in range(37)]
    crops = files("out/report/crops")
    assert crops == [f"blue/a.mp4_{x:06}_0.jpg" for x in range(20, 40, 4)]
    for crop in map(cv2.imread, (f"out/report/crops/{x}" for x in crops)):
        assert (crop.shape, crop[..., 0].mean() > 200) == ((16, 16, 3), True)
    fastdet("report out --clips --gap 0.1")  # Now the margins of red's clips overlap.
    lengths = [len(played(f"out/report/clips/{x}")) for x in files("out/report/clips")]
    assert (lengths, files("out/report/crops")) == ([29, 37, 21, 30], crops)


def test_a_clip_is_whole_where_the_picture_is_refreshed_gradually():
    options = {"x264-params": "intra-refresh=1:keyint=50", "bf": "0"}
    write_clip("a.mp4", [squares(red=[(16, 16)])] * 100, options=options)
    run("a.mp4 --out out --start 7 --end 7.25")
    fastdet("report out --clips")
    assert len(played("out/report/clips/a.mp4/00007.000-00007.200_red.mp4")) == 23


def test_a_clip_that_the_video_is_too_short_for_fails():
    write_clip("a.mp4", 30)
    write_records("out/a.mp4.jsonl", [[]] * 25 + [[box(0, 0)]] * 20, size=(96, 64))
    assert "ends before its records do" in fastdet("report out --clips", status=1).stderr
    assert files("out/report/clips") == []


def test_names_stay_text_in_the_table_and_in_paths():
    Path("squares.names").write_text("../../up\n=1+1\n")
    save("@a.png", red=[(0, 0)], blue=[(32, 0)])
    run("@a.png --out out")
    fastdet("report out --crops")
    assert sorted(events()) == [("'@a.png", "'=1+1"), ("'@a.png", "../../up")]
    assert [Path(x).parent.name for x in files("out/report/crops")] == ["1_1", "up"]
    write_records(
        "printed.jsonl", [[box(0, 0)]], None, str(Path("out/../@a.png").absolute()), (96, 64)
    )
    before = files(".")
    fastdet("report printed.jsonl --crops")
    assert {Path(x).parts[0] for x in {*files(".")} - {*before}} == {"report"}


@pytest.mark.parametrize(
    ("names", "folders"),
    [
        (["grade A+", "grade A-"], ["grade_A+", "grade_A-"]),
        (["कल", "कील"], ["कल", "कील"]),
        (["ป่า", "ป้า"], ["ป่า", "ป้า"]),
        (["Car", "car"], None),
        (["a/b", "a b"], None),
        (["caf\u00e9", "cafe\u0301"], None),
        (["a" + "x" * 60, "b" + "x" * 60], None),
    ],
)
def test_classes_with_like_names_share_no_folder_and_no_clip(names, folders):
    write_clip("a.mp4", 1)
    found = [box(0, 0, name) | {"class_id": number} for number, name in enumerate(names)]
    write_records("out/a.mp4.jsonl", [found], size=(96, 64))
    fastdet("report out --crops --clips")
    made = [Path(x).parent.name for x in files("out/report/crops")]
    assert len(set(map(comparable, made))) == len(files("out/report/clips")) == 2
    assert made == (folders or made)


@pytest.mark.parametrize("second", ["report out --conf 1", "convert out --out out/report"])
def test_a_second_writer_of_one_folder_is_refused(second):
    write_records("out/a.mp4.jsonl", [[box(0, 0)]])
    find_events, said = build.events.find_events, []

    def meanwhile(*arguments):
        before = contents("out")
        said.append(fastdet(second, status=2).stderr)
        assert contents("out") == before
        return find_events(*arguments)

    with mock.patch.object(build.events, "find_events", meanwhile):
        fastdet("report out")
    assert "another report is being written here" in said[0]
    assert files("out/report") == [".fastdet-report", "events.csv", "index.html"]
    assert len(events()) == 1
    fastdet("report out --conf 1")


@pytest.mark.parametrize(("flags", "status"), [("--classes red", 1), ("--conf 1", 0)])
@pytest.mark.parametrize("gone", ["a.mp4", "a" * 245 + ".mp4"], ids=["short", "long"])
def test_only_a_missing_source_keeps_its_stale_clips_and_crops(gone, flags, status):
    for name in gone, "b.mp4":
        write_clip(f"in/{name}", [squares(red=[(0, 0)], blue=[(32, 0)])])
    run("in --out out")
    fastdet("report out --clips --crops")
    before = [x for x in files("out/report") if x.startswith(("clips", "crops"))]
    Path("in", gone).unlink()
    fastdet(f"report out --clips --crops {flags}", status)
    stale = [x for x in before if "b.mp4" in x and ("blue" in x or not status)]
    assert (len(before), {*before} - {*files("out/report")}) == (8, {*stale})


def test_moved_missing_and_changed_sources():
    save("old/in/trip/a.png", red=[(0, 0)])
    run("old/in --out old/out")
    Path("old").rename("new")
    assert "warning" not in fastdet("report new/out --crops").stderr
    Path("new/in").rename("elsewhere")
    assert "--sources" in fastdet("report new/out --crops", status=1).stderr
    assert (len(thumbnails("new/out")), len(files("new/out/report/crops"))) == (1, 1)
    shutil.rmtree("new/out/report")
    assert "not where it was" in fastdet("report new/out").stderr
    assert (events("new/out"), thumbnails("new/out")) == ([("old/in/trip/a.png", "red")], [])
    fastdet("report new/out --sources elsewhere")
    assert len(thumbnails("new/out")) == 1
    save("elsewhere/trip/a.png")
    assert "has changed" in fastdet("report new/out --sources elsewhere --crops", status=1).stderr


def test_a_moved_folder_of_version_1():
    shutil.copytree(ROOT / "tests/cli/version-1", "old")
    assert "clip.mp4: unfinished" in fastdet("report old/out").stderr
    assert events("old/out") == [("in/a.png", "red"), ("in/clip.mp4", "red", 0, 1.9)]
    assert len(thumbnails("old/out")) == 2


def test_failed_files_are_named_and_the_rest_is_reported():
    for name in "abc":
        save(f"in/{name}.png", red=[(0, 0)])
    Path("in/d.mp4").write_text("no video")
    run("in --out out", status=1)
    Path("out/a.png.jsonl").write_text("{")
    Path("out/.fastdet/sources/b.png.json").write_text("{")
    said = fastdet("report out", status=1).stderr
    page = Path("out/report/index.html").read_text()
    for problem in "line 1: this is not a record", "this file is damaged", "this is not a video":
        assert problem in said
        assert problem in page
    assert (events(), str(Path.cwd()) in page) == ([("in/c.png", "red")], False)


def test_only_a_reports_own_files_are_replaced_or_removed():
    save("in/report/thumbnails/a.png", red=[(0, 0)])
    run("in --out in")
    Path("in/report/events.csv").write_text("mine")
    before = files("in")
    assert "not from a report" in fastdet("report in", status=2).stderr
    assert files("in") == before
    Path("in/report/events.csv").unlink()
    fastdet("report in")
    assert len(thumbnails("in")) == 3
    assert "1 file already done" in run("in --out in").stderr
    with Path("in/report/.fastdet-report").open("a") as listing:
        listing.write(f"\n{json.dumps('../../squares.cfg')}")
    fastdet("report in --conf 1")
    assert (thumbnails("in"), Path("squares.cfg").exists()) == (["a.png", "a.png.jsonl"], True)


def test_a_class_is_selected_by_any_spelling_that_detect_takes():
    save("a.png", red=[(16, 16)], blue=[(64, 32)])
    Path("room.names").write_text("sofa\ntvmonitor\n")
    run("a.png --names room.names --out out")
    fastdet("report out --classes couch")
    assert events() == [("a.png", "sofa")]
