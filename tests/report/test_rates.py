"""Videos that state no frame rate, and `--rate`."""

from pathlib import Path

import cv2
import pytest

from tests.cli.commands import files, run, saved
from tests.media.clips import played, write_clip
from tests.models.builders import squares
from tests.report.results import events, fastdet, rows

pytestmark = pytest.mark.usefixtures("workplace")
LINE = "--line '48,0 48,64'"


def passing():
    """A square is in frames 20 to 25, and crosses the middle in frame 23."""
    return (squares(red=[(16 * (x - 20), 16)] * (20 <= x < 26)) for x in range(50))


def write_capture(name):
    Path(name).write_bytes(b"".join(cv2.imencode(".jpg", x)[1].tobytes() for x in passing()))


def write_untimed_hevc(name):
    options = {"x265-params": "log-level=none:vui-timing-info=0"}
    write_clip("bare.hevc", passing(), "libx265", options=options).rename(name)


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.mjpg", write_capture), ("a.hevc", write_untimed_hevc), ("a.dav", write_untimed_hevc)],
)
def test_counting_asks_for_the_rate_and_the_flag_gives_it(name, write):
    pytest.importorskip("trackers")
    write(name)
    run(f"{name} --out out")
    assert "Give the true one with --rate" in fastdet(f"report out {LINE}", status=2).stderr
    assert "too sparse to count in" in fastdet(f"report out {LINE} --rate 1", status=2).stderr
    assert "warning" not in fastdet(f"report out {LINE} --rate 8 --clips --crops").stderr
    assert events() == [(name, "red", 2.5, 3.125)]
    assert [(x["time"], x["frame"]) for x in rows("out/report/crossings.csv")] == [("2.875", "23")]
    clip = played(f"out/report/clips/{name}/00002.500-00003.125_red.mp4")
    shown = [(time, bool(pixels.max() > 200)) for time, pixels in clip]
    assert shown == [(x / 8, 8 <= x < 14) for x in range(22)]
    crops = [cv2.imread(f"out/report/crops/{x}") for x in files("out/report/crops")]
    assert [x[..., 2].mean() > 200 for x in crops] == [True] * 6


def test_the_rate_holds_only_for_videos_that_state_none_even_once_they_are_gone():
    write_capture("a.mjpg")
    write_clip("b.mp4", passing(), times=[x / 25 for x in range(50)])
    run("a.mjpg b.mp4 --out out")
    for _ in "there", "gone":
        said = fastdet("report out --no-thumbnails").stderr
        assert ("warning: a.mjpg: it states no frame rate" in said, "b.mp4" in said) == (
            True,
            False,
        )
        fastdet("report out --no-thumbnails --rate 1")
        assert events() == [("a.mjpg", "red", 20, 25), ("b.mp4", "red", 0.8, 1)]
        for name in "a.mjpg", "b.mp4":
            Path(name).unlink(missing_ok=True)
    fastdet("convert out --out new --rate 0.5")
    assert [x["time"] for x in saved("new/detections.jsonl")[:3]] == [0, 2, 4]


def test_a_rate_that_is_wrong_or_has_no_use_is_said_to_be():
    write_clip("a.mp4", 3)
    run("a.mp4 --out out")
    assert "no video lacks a rate" in fastdet("report out --rate 2").stderr
    for rate in "0", "nan", "inf":
        assert "expected a number from" in fastdet(f"report out --rate {rate}", status=2).stderr
