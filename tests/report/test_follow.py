"""`fastdet report --follow`, and the pictures that a camera's job keeps for it."""

import errno
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cv2
import pytest

from fastdet.jobs.picture_keeper import PictureKeeper
from fastdet.report import announcing
from fastdet.store.journal import Journal
from fastdet.store.records import json_line
from tests.cli.commands import files, records, run, save
from tests.models.builders import squares
from tests.report.results import box, fastdet, rows
from tests.streams.cameras import mjpeg_camera, own_camera_key  # noqa: F401

pytestmark = pytest.mark.usefixtures("workplace")
START, FOLDER = 1798886640, Path("out/door.live")


def record(frame):
    """At 5 a second: a car parks at 4 s, and a person passes every 20 s from 10 s on."""
    time = frame / 5
    found = [box(300, 300, side=40)] * (time >= 4 and not 25 < time < 45)
    found += [box(100 * (time % 20 - 10), 100, "blue", side=40)] * (10 <= time % 20 <= 16)
    return {
        "source": "rtsp://door/1", "frame": frame, "time": START + time,
        "width": 640, "height": 480, "detections": found,
    }  # fmt: skip


def append(name, frames):
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / ".fastdet-feed").touch()
    with (FOLDER / name).open("a") as file:
        file.writelines(json_line(record(x)) for x in frames)


def follow(steps=(), flags=""):
    """The printed arrivals' starts. Whenever it has read everything, one of the steps is taken."""
    steps = iter(steps)

    def sleep(_):
        if (step := next(steps, None)) is None:
            raise KeyboardInterrupt
        step()

    with mock.patch.object(announcing.time, "sleep", sleep):
        printed = fastdet(f"report out --follow {flags}", status=130).stdout
    return [round(json.loads(x)["start"] - START, 3) for x in printed.splitlines()]


def test_an_arrival_is_printed_once_a_second_of_it_is_saved():
    append("20270102T104400.000Z.jsonl.partial", range(26))
    assert follow() == [4]
    append("20270102T104400.000Z.jsonl.partial", range(26, 53))
    assert follow() == [10]


def test_it_waits_for_the_job_and_goes_on_through_torn_lines_new_files_and_a_kill():
    first, second = (
        FOLDER / "20270102T104400.000Z.jsonl.partial",
        "20270102T104424.000Z.jsonl.partial",
    )
    line = json_line(record(60))

    def add(text):
        with first.open("a") as file:
            file.write(text)

    steps = [
        lambda: append(first.name, range(60)),
        lambda: add(line[:50]),
        lambda: add(line[50:] + "no record\n"),
        lambda: (append(first.name, range(61, 120)), first.rename(first.with_suffix(""))),
        lambda: append(second, range(120, 200)),
        lambda: (FOLDER / second).rename((FOLDER / second).with_suffix("")),
        lambda: append("20270102T104447.000Z.jsonl.partial", range(235, 300)),
    ]
    assert follow(steps) == [4, 10, 30, 50]
    assert follow() == []


def test_a_restart_prints_what_was_missed_and_nothing_twice():
    printed = []
    for end in range(17, 400, 17):
        append(f"20270102T{104400 + end // 100:06}.000Z.jsonl", range(end - 17, end))
        printed += follow()
    assert printed == [4, 10, 30, 50, 70]
    fastdet("report out --arrivals")
    assert [float(x["start"]) - START for x in rows("out/report/arrivals.csv")] == printed
    assert follow(flags="--out other --classes blue --zone '400,0 640,480'") == [
        13.8,
        33.8,
        53.8,
        73.8,
    ]


def test_a_first_run_leaves_old_arrivals_alone_and_a_second_follower_is_refused():
    append("20270102T094400.000Z.jsonl", range(100))
    append("20270102T104400.000Z.jsonl", range(100, 200))
    said = []
    assert follow([lambda: said.append(fastdet("report out --follow", status=2).stderr)]) == [30]
    assert "another --follow" in said[0]


def test_a_line_that_nobody_read_is_printed_by_the_next_run():
    append("20270102T104400.000Z.jsonl", range(30))

    def to_a_closed_pipe(text):
        if text:
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    with mock.patch("fastdet.cli.console.print_result", to_a_closed_pipe):
        fastdet("report out --follow", status=1)
    assert follow() == [4]


def test_a_job_keeps_few_pictures_of_parked_and_flickering_things():
    keeper = PictureKeeper(FOLDER)
    for frame in range(600):
        found = [box(300, 300, side=40)] + [box(0, 0, "blue")] * (frame % 7 == 0)
        keeper.offer(record(frame) | {"detections": found}, squares)
    assert len(files(FOLDER)) == 4  # One in 30 s, for the flicker's events.


@pytest.mark.parametrize(
    ("flag", "free", "keeps"), [("", 2**31, True), ("--no-pictures", 2**31, False), ("", 9, False)]
)
def test_pictures_can_be_turned_off_and_leave_room_for_records(monkeypatch, flag, free, keeps):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    saved, append_record = [], Journal.append

    def a_few(journal, record):
        if len(saved) == 3:
            raise KeyboardInterrupt
        saved.append(append_record(journal, record))

    monkeypatch.setattr(Journal, "append", a_few)
    with mjpeg_camera(lambda _: squares(red=[(0, 0)])) as (url, _):
        run(f"{url}/a --out out {flag}", status=130)
    assert any(name.endswith(".jpg") for name in files("out")) == keeps


def test_a_cameras_arrival_is_printed_while_its_job_runs_with_a_picture_that_reports_show():
    saved, lines, append_record = [], [], Journal.append

    def picture(_):
        has_come = len(saved) > 3 and saved[-1] > saved[0] + 1
        return squares(red=[(0, 0)], blue=[(64, 32)] * has_come)

    def until_printed(journal, record):
        if lines or len(saved) > 3000:
            raise KeyboardInterrupt
        saved.append(record["time"])
        append_record(journal, record)

    command = [sys.executable, "-m", "fastdet", "report", "out", "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as follower:
        threading.Thread(target=lambda: lines.append(follower.stdout.readline())).start()
        try:
            with (
                mjpeg_camera(picture) as (url, _),
                mock.patch.object(Journal, "append", until_printed),
            ):
                run(f"{url}/a --out out --roll 1", status=130)
        finally:
            follower.kill()
    arrival = json.loads(lines[0])
    assert (arrival["source"], arrival["name"]) == (f"{url}/a", "blue")
    assert cv2.imread(arrival["picture"])[40, 72, 0] > 200
    assert follow() == []
    assert "warning" not in fastdet("report out --arrivals").stderr
    assert [x["clock"] for x in rows("out/report/arrivals.csv")] == [arrival["clock"]]
    assert len(files("out/report/thumbnails")) >= 1
    save("out/mine.png")
    assert [x["source"] for x in records("out")] == ["out/mine.png"]
