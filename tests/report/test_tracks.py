"""Tracks, and exact counts of known crossings."""

import shutil
import sys
from collections import Counter

import numpy as np
import pytest

from tests.cli.commands import run
from tests.media.clips import write_clip
from tests.models.builders import squares
from tests.report.results import box, fastdet, rows, write_records

pytest.importorskip("trackers")
pytestmark = pytest.mark.usefixtures("workplace")


def crossings():
    return rows("out/report/crossings.csv")


def test_squares_that_cross_a_clip():
    def frame(x):  # Each moves by its own width in a frame, and the two red ones are 3 s apart.
        red = [(16 * (x % 30), 0)] * (x % 30 < 6)
        return squares(red=red, blue=[(80 - 16 * (x - 10), 48)] * (10 <= x < 16))

    write_clip("a.mp4", map(frame, range(40)))
    run("a.mp4 --out out")
    assert "3 tracks; 3 crossings" in fastdet("report out --line '48,0 48,64'").stderr
    assert [(x["time"], x["name"], x["direction"]) for x in crossings()] == [
        ("0.3", "red", "right"), ("1.3", "blue", "left"), ("3.3", "red", "right"),
    ]  # fmt: skip
    spans = [(x["start"], x["end"]) for x in rows("out/report/tracks.csv")]
    assert spans == [("0.0", "0.5"), ("1.0", "1.5"), ("3.0", "3.5")]
    fastdet("report out --line '48,64 48,32' --line '16,0 16,32'")
    assert Counter((x["line"], x["direction"]) for x in crossings()) == {
        ("1", "left"): 1, ("2", "right"): 2,
    }  # fmt: skip


def count(frames, flags="", line="0.5,0 0.5,1", status=0, **timing):
    shutil.rmtree("out", ignore_errors=True)
    write_records("out/a.mp4.jsonl", frames, **timing)
    fastdet(f"report out --no-thumbnails --line '{line}' {flags}", status)
    return Counter((x["name"], x["direction"]) for x in crossings())


def sightings(rng, steps, place, name):
    """One object's boxes at each step. It jitters, is missed, and is taken for another class."""
    other, missed = "red" if name == "blue" else "blue", 0
    for step in range(steps):
        is_missed = step > 0 and missed < 3 and rng.random() < 0.3
        missed = is_missed * (missed + 1)
        best, second = (other, name) if step % 5 == 2 else (name, other)
        x, y = place(step) + rng.normal(0, 1, 2)
        found = [box(x, y, best, rng.uniform(0.4, 0.45) if step else 0.9, 40)]
        if rng.random() < 0.5:
            found.append(box(x + rng.uniform(-4, 4), y + rng.uniform(-3, 3), second, 0.3, 40))
        yield [] if is_missed else found


@pytest.mark.parametrize("rate", [5, 10])
@pytest.mark.parametrize("seed", range(5))
def test_counts_are_exact_for_objects_that_flicker_stand_still_and_change_class(seed, rate):
    rng, frames, expected = np.random.default_rng(seed), [[] for _ in range(70)], Counter()

    def add(start, steps, x, y, speed=0):
        name = rng.choice(["red", "blue"]).item()
        path = sightings(rng, steps, lambda step: np.array([x, y + speed * step]), name)
        for step, found in enumerate(path):
            frames[start + step] += found
        return name

    for lane in range(4):
        speed = rng.uniform(8, 16) * rng.choice([-1, 1])
        steps, y = int(400 / abs(speed)), 220 - 200 * np.sign(speed)
        expected[
            add(rng.integers(20), steps, 90 * lane, y, speed), "down" if speed > 0 else "up"
        ] += 1
    for x, y in (380, 20), (380, 420), (470, 100), (470, 340), (590, 220):  # One is on the line.
        add(rng.integers(3), 65, x, y)
    assert count(frames, "--conf 0.5", "0,0.5 1,0.5", rate=rate) == expected
    assert len(rows("out/report/tracks.csv")) == 9


@pytest.mark.parametrize(
    "lefts",
    [
        [[50], [540], *[[50, 540]] * 20],
        [[50], [], [540], [], *[[50, 540]] * 20],
        [[265], [325], *[[265, 325]] * 20],
        [*[[265]] * 10, [325], *[[265, 325]] * 20],
        [*[[265]] * 10, *[[325]] * 10],
        [[265], [325]] * 10,
        [*[[265]] * 10, [325], *[[265, 333 + 8 * x] for x in range(20)]],
    ],
    ids=["far", "missed twice", "near", "near and later", "replaced", "in turn", "one walks off"],
)
def test_objects_that_stay_on_their_sides_cross_nothing(lefts):
    assert count([[box(x, 200, side=50) for x in frame] for frame in lefts]) == {}


def test_an_object_that_is_missed_after_its_first_box_starts_there():
    lefts = [[280], [], [], *[[310 + 10 * x] for x in range(10)]]
    assert count([[box(x, 200, side=50) for x in frame] for frame in lefts]) == {
        ("red", "right"): 1
    }
    assert [x["start"] for x in rows("out/report/tracks.csv")] == ["0.0"]


def test_an_object_that_outruns_its_own_size_is_counted_and_noise_is_not():
    for step in 30, 50, 80:
        assert count([[box(x, 200)] for x in range(0, 620, step)]) == {("red", "right"): 1}
    places = np.random.default_rng(0).uniform([200, 0], [440, 460], (150, 2))
    assert count([[box(x, y, side=8)] for x, y in places]) == {}


def test_an_object_with_two_classes_counts_once_whichever_classes_are_chosen():
    def pickup(x):  # Its other box lags, and is the better one near the line.
        other = box(200 + 10 * x - 8, 200, "blue", 0.8 if 8 <= x < 13 else 0.5, 60)
        return [box(200 + 10 * x, 200, "red", 0.7, 60), other]

    frames = list(map(pickup, range(20)))
    for flags in "", "--classes red", "--classes 0", "--classes red,blue":
        assert count(frames, flags) == {("red", "right"): 1}
    assert count(frames, "--classes blue") == {}


def test_a_rider_and_a_bicycle_are_two_objects():
    frames = [[box(x, 200, side=60), box(x, 225, "blue", 0.6, 60)] for x in range(200, 400, 10)]
    assert count(frames) == {("red", "right"): 1, ("blue", "right"): 1}


def test_an_object_that_enters_where_another_left_keeps_its_class():
    leaving = [[box(x, 200, side=50)] for x in range(200, 600, 10)]
    entering = [[box(x, 200, "blue", side=50)] for x in range(590, 100, -10)]
    assert count(leaving + leaving[-1:] * 5 + entering) == {
        ("red", "right"): 1,
        ("blue", "left"): 1,
    }


def walkers(times):
    """Records in which somebody crosses the middle at 2.5 s, and another every 10 s after."""
    frames = [[box(50 + 100 * (x % 10), 200, side=50)] * bool(x % 10 < 5) for x in times]
    write_records("out/a.mp4.jsonl", frames, times=times)


@pytest.mark.parametrize(
    ("times", "stretch", "crossed"),
    [
        ([*np.arange(0, 30, 0.1), *range(30, 50)], "from 30.0 to 49.0 s", 3),
        ([*range(20), *np.arange(20, 40, 0.1)], "from 0.0 to 20.0 s", 2),
        (
            [*np.arange(0, 10, 0.1), *range(10, 20), *np.arange(20, 30, 0.1)],
            "from 10.0 to 20.0 s",
            2,
        ),
        (
            [*np.arange(0, 10, 0.1), *(x // 3 + x % 3 / 30 for x in range(30, 60))],
            "from 10.1 to 19",
            1,
        ),
    ],
    ids=["falls", "rises", "dips", "bursts"],
)
def test_a_sparse_stretch_is_named_and_the_rest_is_counted(times, stretch, crossed):
    walkers(times)
    said = fastdet("report out --line '0.5,0 0.5,1'", status=1).stderr
    assert f"a.mp4: nothing is counted {stretch}" in said
    assert len(crossings()) == crossed


def test_an_outage_or_a_dropped_frame_is_no_sparse_stretch():
    walkers([x / 5 + 3600 * (x >= 50) for x in range(100) if x not in (20, 24)])
    assert "2 crossings" in fastdet("report out --line '0.5,0 0.5,1'").stderr


def test_sparse_records_are_refused_with_what_to_rerun():
    walk = [[box(20 * x, 0, side=40)] for x in range(10)]
    write_records("out/sampled.mp4.jsonl", walk, rate=1, stride=10)
    assert "have 1. Run `fastdet detect` with --fps 10" in fastdet("report out --tracks", 2).stderr
    write_records("out/slow.mp4.jsonl", walk, rate=2)
    write_records("out/whole.mp4.jsonl", walk)
    assert "which is every frame" in fastdet("report out --line 99,0,99,99", status=1).stderr
    assert [x["source"] for x in crossings()] == ["whole.mp4"]


def test_the_missing_extra_names_its_command(monkeypatch):
    write_records("out/a.mp4.jsonl", [[]])
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert "pip install trackers" in fastdet("report out --tracks", status=2).stderr
