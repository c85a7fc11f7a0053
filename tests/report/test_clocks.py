"""The date and time of records: from cameras, headers and names, and never from a guess."""

import time
from pathlib import Path

import PIL.Image
import pytest
from PIL.ExifTags import IFD, Base

from fastdet.report.name_times import pattern_of, time_in_name
from tests.media.clips import write_clip
from tests.report.results import box, fastdet, rows, write_records

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def clocks(flags=""):
    said = fastdet(f"report out --no-thumbnails {flags}").stderr
    return [(x["clock"], x["clock_from"]) for x in rows("out/report/events.csv")], said


def write_video(name, created):
    tags = {"creation_time": created} if created else {}
    write_clip(name, 1, prepare=lambda stream: stream.container.metadata.update(tags))
    write_records(f"out/{name}.jsonl", [[]] * 15 + [[box(0, 0)]])


@pytest.mark.parametrize(
    ("name", "time_format", "told"),
    [
        ("gate_20270102_104400.mp4", None, "2027-01-02T10:44:00"),
        ("ch1_20270102104400_20270102105400.dav", None, "2027-01-02T10:44:00"),
        ("PXL_20270102_104400120.jpg", None, "2027-01-02T10:44:00.120000"),
        ("2027-01-02T10:44:00Z.mkv", None, "2027-01-02T10:44:00+00:00"),
        ("Shot 2027-01-02 at 1.04.05 PM.png", None, "2027-01-02T13:04:05"),
        ("2027-01-02_10h44.mp4", None, "2027-01-02T10:44:00"),
        ("yard/2027/01/02/10.44.00-10.45.00.mp4", None, "2027-01-02T10:44:00"),
        ("02-01-2027_10.44.00.mp4", None, None),
        ("270102_104400.mp4", None, None),
        ("IMG_20270102_0001.jpg", None, None),
        ("20270102.jpg", None, None),
        ("20271302_104400.mp4", None, None),
        ("1798886640.mp4", None, None),
        ("backup_20270102_104400/a.mp4", None, None),
        ("20270305_090000_copy_of_20270102_104400.mp4", None, None),
        ("a02-01-2027_10.44.00.mp4", "%d-%m-%Y_%H.%M.%S", "2027-01-02T10:44:00"),
        ("02-01-2027_10.44.00.mp4", "%m-%d-%Y_%H.%M", "2027-02-01T10:44:00"),
        ("270102_104400.mp4", "%y%m%d_%H%M%S", "2027-01-02T10:44:00"),
        ("2 Jan 2027 (1.44pm).mp4", "%d %b %Y (%I.%M%p)", "2027-01-02T13:44:00"),
        ("1798886640120.mp4", "%s", "2027-01-02T10:44:00.120000+00:00"),
    ],
)
def test_names_tell_a_time_only_without_doubt(name, time_format, told):
    found = time_in_name(name, time_format and pattern_of(time_format))
    assert (found and found[0].isoformat()) == told


@pytest.mark.parametrize(
    ("name", "created", "clock"),
    [
        ("a.mp4", "2027-07-02T10:44:00Z", ("2027-07-02T12:44:01.500+02:00", "creation_time")),
        ("a.mkv", "2027-01-02T10:44:00Z", ("2027-01-02T11:44:01.500+01:00", "creation_time")),
        ("a.mp4", "2000-01-01T00:03:00Z", ("", "")),
        ("a.mp4", None, ("", "")),
        ("20270102_104400.mp4", None, ("2027-01-02T10:44:01.500", "name")),
        ("20270102_104400.mjpg", None, ("", "")),
    ],
)
def test_a_videos_clock(in_berlin, name, created, clock):
    if name.endswith(".mjpg"):  # It states no rate, so its times are a guess.
        write_records(f"out/{name}.jsonl", [[box(0, 0)]], rate=25)
    else:
        write_video(name, created)
    assert clocks()[0] == [clock]


def test_a_header_and_a_name_that_disagree_are_named_and_the_flag_decides():
    write_video("20270102_104400.mp4", "2027-03-05T09:00:00Z")
    found, said = clocks()
    assert (found[0][1], "name and header tell different times in 1 file" in said) == (
        "creation_time",
        True,
    )
    found, said = clocks("--clock %Y%m%d_%H%M%S")
    assert (found, "warning" in said) == ([("2027-01-02T10:44:01.500", "name")], False)
    assert "no file's name fits" in clocks("--clock %s")[1]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
def test_a_photos_clock(suffix):
    taken = {Base.DateTimeOriginal: "2027:01:02 10:44:00"}
    for name, tags in enumerate(
        [
            taken,
            taken | {Base.OffsetTimeOriginal: "-05:00"},
            {Base.DateTimeOriginal: "0000:00:00 00:00:00"},
            {},
        ]
    ):
        exif = PIL.Image.Exif()
        exif[Base.DateTime], exif[IFD.Exif] = "2027:03:05 09:00:00", tags
        photo = PIL.Image.new("RGB", (8, 8))
        if suffix == ".heic":
            photo = pytest.importorskip("pillow_heif").from_pillow(photo)
        photo.save(f"{name}{suffix}", exif=exif.tobytes())
        write_records(f"out/{name}{suffix}.jsonl", [[box(0, 0)] * (name != 1)], None)
    found, said = clocks()
    assert found == [
        ("2027-01-02T10:44:00", "exif"),
        ("2027-01-02T10:44:00-05:00", "exif"),
        ("", ""),
        ("", ""),
    ]
    assert "Clock of 2 sources: a photo's EXIF time" in said


@pytest.mark.parametrize(
    ("every", "periods"),
    [
        (
            "1h",
            [
                ("T01:00:00+02:00", "1800.0"),
                ("T02:00:00+02:00", "3600.0"),
                ("T02:00:00+01:00", "1800.0"),
            ],
        ),
        ("1d", [("T00:00:00+02:00", "7200.0")]),
    ],
)
def test_a_cameras_periods_follow_the_clock_when_summer_time_ends(in_berlin, every, periods):
    times = [1824939000 + 60 * x for x in range(120)] + [1824939000 + 7199.999]
    write_records(
        "out/a.live/20271030T233000.000Z.jsonl", [[]] * 121, source="rtsp://a/1", times=times
    )
    Path("out/a.live/.fastdet-feed").touch()
    fastdet(f"report out --every {every}")
    found = [(x["clock"], x["watched"]) for x in rows("out/report/counts.csv")]
    assert found == [(f"2027-10-31{clock}", seconds) for clock, seconds in periods]
