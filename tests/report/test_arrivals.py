"""`fastdet report --arrivals` and `--every`."""

import shutil
from datetime import datetime

import pytest

from tests.cli.commands import files, run
from tests.media.clips import played, write_clip
from tests.models.builders import squares
from tests.paths import ROOT, SHARED
from tests.report.results import box, fastdet, rows, write_records
from tests.report.scenes import NOON, write_street

pytestmark = pytest.mark.usefixtures("workplace")
PARKED = box(300, 300, side=40)


def arrivals(flags="", *columns):
    fastdet(f"report out --arrivals --no-thumbnails {flags}")
    return [
        (float(x["start"]), float(x["end"]), *(x[key] for key in columns))
        for x in rows("out/report/arrivals.csv")
    ]


def scene(seconds, *things, rate=5):
    """Each thing is a function from a time to a box, or to something false."""
    return [[y for x in things if (y := x(n / rate))] for n in range(seconds * rate)]


def passing(start, y=100, name="red", score=0.9):
    """It takes 6 s from the left edge to the right."""
    return lambda t: 0 <= t - start <= 6 and box(100 * (t - start), y, name, score, side=40)


def write_scene(seconds, *things):
    write_records("out/a.mp4.jsonl", scene(seconds, *things), rate=5)


@pytest.mark.parametrize(("seed", "rate"), [(0, 5), (1, 5), (2, 5), (3, 10), (4, 10)])
def test_a_seeded_street_is_exact_across_the_joins_of_its_files(seed, rate):
    planted = write_street(seed, rate)
    fastdet("report out --arrivals --every 1m --no-thumbnails")
    table = rows("out/report/arrivals.csv")
    assert list(table[0])[:6] == ["source", "start", "end", "name", "score", "clock"]

    def since_noon(row, key):
        return (datetime.fromisoformat(row[key]) - NOON).total_seconds()

    found = sorted((x["name"], since_noon(x, "clock"), since_noon(x, "end_clock")) for x in table)
    for arrival in planted:
        nearest = min(
            found,
            key=lambda x: (x[0] != arrival[0], abs(x[1] - arrival[1]) + abs(x[2] - arrival[2])),
        )
        assert nearest == pytest.approx(arrival, abs=1)
        found.remove(nearest)
    assert not found
    assert sum(int(x["count"]) for x in rows("out/report/counts.csv")) == len(planted)


def test_what_stands_from_the_start_or_flickers_is_no_arrival():
    write_scene(
        120,
        lambda t: t % 40 < 15 and PARKED,
        lambda t: t > 0.3 and box(400, 300, side=40),
        lambda t: t > 9 and t % 3 < 0.5 and box(500, 300, side=40),
        lambda t: t > 9 and t % 10 < 1.5 and box(100, 300, side=40),
        lambda t: t > 50 and box(405, 305, side=25),
    )
    assert arrivals() == []


def test_what_appears_and_stays_arrives_once_however_often_it_is_hidden():
    write_scene(200, lambda t: t >= 10 and not 20 < t % 70 < 65 and PARKED)
    assert arrivals("", "still_there") == [(10, 160, "0")]


def test_a_car_that_stood_long_is_known_after_a_long_darkness_and_at_a_falling_rate():
    times = [x / 5 for x in range(600)] + [120 + 20 * x for x in range(60)]
    frames = [[PARKED] * (3 <= t < 120 or t > 1000) + [box(0, 0)] * (t >= 1200) for t in times]
    write_records("out/a.mp4.jsonl", frames, times=times)
    assert arrivals() == [(3, 1300), (1200, 1300)]


def test_a_second_box_on_one_who_walks_is_no_second_arrival():
    def upper_half(t):
        return 7 < t < 9.5 and box(100 * (t - 5) + 8, 100, side=24)

    write_scene(20, passing(5), upper_half)
    assert arrivals() == [(5, 11)]


@pytest.mark.parametrize("seconds", [0.2, 0.6, 1, 3])
def test_what_moves_in_hops_arrives_once(seconds):
    """As in a video that repeats its frames."""
    write_scene(30, lambda t: 0 <= (hops := (t - 3.99) // seconds) < 6 and box(16 * hops, 100))
    assert arrivals() == [pytest.approx((4, 3.8 + 6 * seconds))]


def test_a_parked_car_is_not_carried_off_by_one_that_hides_it():
    write_scene(30, lambda t: t >= 3 and not 12.5 < t < 13.5 and PARKED, passing(10, y=300))
    assert arrivals("", "still_there") == [(3, 29.8, "1"), (10, 16, "0")]


def test_a_place_that_one_car_has_left_can_be_taken_by_another():
    def parking(start, end):
        return lambda t: (
            start <= t <= end + 3 and box(100 * (min(t - start, 3) + max(t - end, 0)), 300, side=40)
        )

    write_scene(60, parking(-9, 10), parking(20, 40))
    assert arrivals() == [(20, 43)]


def test_an_entry_names_its_zone_and_jitter_on_a_border_is_none():
    write_scene(
        40,
        passing(5),
        lambda t: box(178 + 4 * (t % 2 < 1), 200, side=40),
        lambda t: box(20 + 100 * min(max(t - 20, 0), 2), 400, side=40),
    )
    zones = "--zone 'the =gate=200,0 300,480' --zone '400,0 500,480'"
    assert arrivals(zones, "zone") == [
        (6.8, 7.8, "the =gate"),
        (8.8, 9.8, "2"),
        (21.6, 39.8, "the =gate"),
    ]
    assert arrivals("--exclude-zone '0,0 310,480'", "zone") == [(8, 11, "")]


def test_weak_and_mislabelled_boxes_hold_an_arrival_together():
    def wavering(t):
        return passing(5, name="blue" if 7 < t < 9 else "red", score=0.9 if t == 10 else 0.3)(t)

    write_scene(20, wavering, passing(5, y=300, name="blue", score=0.5))
    assert arrivals("--conf 0.6", "name") == [(5, 11, "red")]
    assert arrivals("--classes 1", "name") == [(5, 11, "blue")]
    assert arrivals("--merge any=red,blue --classes any", "name") == [(5, 11, "any")] * 2


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("{1:%Y%m%d%H%M%S}_cam{0}", ""),
        ("{1:%Y-%m-%d}/cam{0}/{1:%Y-%m-%dT%H-%M-%S}", ""),
        ("cam{0} {1:%d.%m.%y %H-%M-%S}", "--clock '%d.%m.%y %H-%M-%S'"),
    ],
)
def test_each_cameras_files_are_one_timeline_over_midnight(name, flags):
    for camera, thing in (1, passing(7)), (2, lambda t: t >= 4 and PARKED):
        frames = scene(20, thing)
        for start, part in ("2027-01-31 23:59:50", frames[:50]), ("2027-02-01", frames[50:]):
            path = name.format(camera, datetime.fromisoformat(start)) + ".mp4"
            write_records(f"out/{path}.jsonl", part, rate=5, source=path)
    assert arrivals(flags, "end_clock") == [
        (7, 13, "2027-02-01T00:00:03.000"), (4, 19.8, "2027-02-01T00:00:09.800"),
    ]  # fmt: skip


def test_seconds_that_two_files_share_count_once():
    frames = scene(20, passing(6))
    write_records("out/20270102_100000.mp4.jsonl", frames[:50], rate=5)
    write_records("out/20270102_100007.mp4.jsonl", frames[35:], rate=5)
    assert arrivals() == [(6, 12)]


def test_counts_have_zeros_where_a_camera_watched_and_no_row_where_it_did_not():
    def parked(t):
        return PARKED

    write_records(
        "out/20270102_095950.mp4.jsonl", scene(20, passing(2), lambda t: t > 3 and PARKED), 5
    )
    write_records("out/20270102_120000.mp4.jsonl", scene(20, parked, passing(2), passing(9)), 5)
    assert "4 arrivals" in fastdet("report out --every 1h --no-thumbnails").stderr
    assert [
        (x["source"], x["clock"], x["count"], x["watched"]) for x in rows("out/report/counts.csv")
    ] == [
        ("*.mp4", "2027-01-02T09:00:00", "2", "10.0"),
        ("*.mp4", "2027-01-02T10:00:00", "0", "9.8"),
        ("*.mp4", "2027-01-02T12:00:00", "2", "19.8"),
    ]
    assert rows("out/report/arrivals.csv")[1]["end_clock"] == "2027-01-02T12:00:19.800"


def test_crossings_are_counted_and_a_video_without_a_clock_counts_from_its_start():
    pytest.importorskip("trackers")
    write_scene(20, passing(2), passing(9))
    said = fastdet("report out --every 10s --line '0.5,0 0.5,1' --arrivals --no-thumbnails").stderr
    assert "No clock for 1 source" in said
    table = rows("out/report/counts.csv")
    assert [(x["clock"], x["start"], x["kind"], x["count"]) for x in table] == [
        ("", "0.0", "arrival", "2"), ("", "0.0", "crossing", "1"),
        ("", "10.0", "arrival", "0"), ("", "10.0", "crossing", "1"),
    ]  # fmt: skip


def test_clips_are_of_arrivals_even_where_one_lies_within_another():
    write_clip(
        "a.mp4",
        (squares(red=[(0, 0)] * (x >= 20) + [(64, 32)] * (30 <= x < 45)) for x in range(70)),
    )
    run("a.mp4 --out out")
    fastdet("report out --arrivals --clips")
    lengths = {x: len(played(f"out/report/clips/{x}")) for x in files("out/report/clips")}
    assert lengths == {
        "a.mp4/00002.000-00006.900_red.mp4": 60,
        "a.mp4/00003.000-00004.400_red.mp4": 35,
    }


@pytest.mark.parametrize("version", [1, 2])
def test_folders_of_earlier_versions_give_every_table(version):
    shutil.copytree(ROOT / f"tests/cli/version-{version}", "old")
    fastdet("report old/out --arrivals --every 1h --merge square=red,blue")
    assert {"arrivals.csv", "counts.csv"} <= {*files("old/out/report")}
    kinds = {(x["name"], x["clock_from"]) for x in rows("old/out/report/events.csv")}
    assert (("square", "") in kinds, ("square", "camera") in kinds) == (True, version == 2)


def test_the_parked_vehicles_in_a_real_video_do_not_arrive():
    if not (data := SHARED / "data").exists():
        pytest.skip("needs the shared video and model")
    video, model = data / "videos/pedestrians.mp4", data / "models/yolo-fastest-1.1-xl.cfg"
    fastdet(f"detect {video} --model {model} --fps 2 --end 30 --out out")
    names = {name for _, _, name in arrivals("", "name")}
    assert {"car", "truck"} <= {x["name"] for x in rows("out/report/events.csv")}
    assert ("person" in names, names & {"car", "truck", "bus"}) == (True, set())
