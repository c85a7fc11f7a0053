import errno
import json
import random
import signal
import subprocess
from collections import Counter
from fractions import Fraction
from pathlib import Path
from unittest import mock

import av
import pytest

import fastdet
from fastdet.media.video import writer
from fastdet.store.journal import Journal
from fastdet.store.records import json_line, read_records
from tests.cli.commands import COMMAND, records, run, save, stopped_after
from tests.media.clips import played, write_clip
from tests.models.builders import squares
from tests.report.results import fastdet as command
from tests.report.results import rows
from tests.streams.cameras import (
    PASSWORD,
    RtspCamera,
    http_camera,
    mjpeg_camera,
    needs_mediamtx,
    own_camera_key,  # noqa: F401
    piping,
    until,
    without_a_slice,
)

pytestmark = pytest.mark.usefixtures("workplace")


def found(pattern):
    return sorted(Path("out").glob(f"*.live/{pattern}"))


def red_camera():
    return mjpeg_camera(lambda _: squares(red=[(16, 16)]), fps=100)


def disk_with_room(room):
    """Journals take so many more bytes. The write that passes them is torn, and later ones fail."""
    opened = Journal._opened

    class Filling:
        def __init__(self, file):
            self.flush, self.fileno, self._file = file.flush, file.fileno, file

        def write(self, content):
            nonlocal room
            self._file.write(content[: max(0, room)])
            if (room := room - len(content)) < 0:
                raise OSError(errno.ENOSPC, "No space left on device")

    return mock.patch.object(Journal, "_opened", lambda journal: Filling(opened(journal)))


def test_standard_input_gives_a_files_records():
    piped = subprocess.run(
        [*COMMAND, "-", "--format", "jsonl", "--fps", "5"],
        input=write_clip("a.ts", 24).read_bytes(), capture_output=True, check=True,
    )  # fmt: skip
    expected = [x | {"source": "-"} for x in records("a.ts --fps 5")]
    assert list(map(json.loads, piped.stdout.splitlines())) == expected


def test_fps_and_still_frames_apply_to_a_camera_whose_results_lie_beside_those_of_files():
    save("a.png", blue=[(0, 0)])
    run("a.png --out out")
    with mjpeg_camera(lambda _: squares(red=[(16, 16)]), fps=50) as (url, _):
        result = run(f"{url}/a?pwd=hush --fps 5 --end 2 --skip-still --out out")
    assert "still frame" in result.stderr
    sources = [x.source for x in fastdet.read("out")]
    assert str(sources[0]) == "a.png"
    # Two seconds meet eleven fifths of a second, unless they begin just as one does.
    assert 2 <= len(sources[1:]) <= 11
    assert "hush" not in f"{sources}{found('*')}{result.output}"


def test_a_later_job_goes_on_with_the_numbers_and_begins_a_new_event():
    with mjpeg_camera(lambda _: squares(red=[(16, 16)])) as (url, _):
        for _ in range(2):
            run(f"{url}/a --end 0.7 --out out")
    later = found("*.jsonl")[-1]
    later.write_text(
        "".join(json_line(x | {"time": x["time"] + 3600}) for x in read_records(later))
    )
    command("report out")
    command("convert out --format yolo --out labels")
    assert len(rows("out/report/events.csv")) == 2
    labels = [x.name for x in Path("labels").rglob("*.txt")]
    assert len(labels) == len(list(fastdet.read("out")))
    assert all(x.startswith("127.0.0.1-") for x in labels)


def test_a_job_with_other_settings_is_refused_and_overwriting_keeps_what_a_camera_saw():
    save("a.png")
    Path("other.names").write_text("sheep\nred\n")
    with red_camera() as (url, _):
        with stopped_after(3):
            run(f"{url}/a --out out", status=130)
        for job, cause in [
            (f"{url}/a --names other.names", "(names)"),
            (f"{url}/b --conf 0.5 --end 9", "(conf)"),
            ("a.png --classes red", "(classes)"),
        ]:
            assert f"other settings {cause}" in run(f"{job} --out out", status=2).stderr
        with stopped_after(2):
            run(f"{url}/a --names other.names --fps 20 --out out --overwrite", status=130)
    assert [x.detections.labels for x in fastdet.read("out")] == [["red"]] * 3 + [["sheep"]] * 2


def test_a_camera_is_refused_beside_files_of_other_settings():
    save("a.png")
    run("a.png --out out")
    with red_camera() as (url, asked):
        assert "other settings (conf)" in run(f"{url}/a --conf 0.5 --out out", status=2).stderr
    assert not asked


def test_each_run_of_a_pipe_is_a_source_and_a_stopped_one_is_named():
    content = write_clip("a.ts", 12).read_bytes()
    with piping(content), stopped_after(5):
        run("pipe --out out", status=130)
    with piping(content):
        assert "12 frames of 1 video" in run("pipe --out out").stderr
    with pytest.warns(UserWarning, match="pipe.*: unfinished") as said:
        sources = Counter(str(x.source) for x in fastdet.read("out"))
    assert (sources, len(said)) == ({"pipe": 5, "pipe (run 2)": 12}, 1)
    assert "unfinished" in command("report out").stderr
    assert [x["source"] for x in rows("out/report/events.csv")] == list(sources)
    found("*.partial")[0].unlink()
    with piping(content):
        run("pipe --out out")
    assert {str(x.source) for x in fastdet.read("out")} == {"pipe (run 2)", "pipe (run 3)"}


@pytest.mark.parametrize("shape", [Fraction(1), Fraction(2), Fraction(10, 11)])
def test_the_drawn_video_of_a_pipe_or_a_camera_declares_the_shape_of_its_pixels(shape):
    def declare(stream):
        stream.codec_context.sample_aspect_ratio = shape

    content = write_clip("a.ts", prepare=declare).read_bytes()
    with piping(content):
        run("pipe --out out --draw")
    with http_camera(lambda _: (200, {}, [content])) as (url, _), stopped_after(2):
        run(f"{url}/a --out out --draw", status=130)
    declared = []
    for path in found("*.drawn.mp4"):
        with av.open(path) as drawn:
            declared.append(drawn.streams.video[0].sample_aspect_ratio)
    assert declared == [shape, shape]


def test_a_damaged_pipe_fails_and_is_read_as_damaged():
    with piping(without_a_slice(Path("a.h264"), 15).read_bytes()):
        assert "pipe: damaged: a frame has errors" in run("pipe --out out", status=1).stderr
    with pytest.warns(UserWarning, match="damaged: a frame has errors"):
        assert len(list(fastdet.read("out"))) == 40


@pytest.mark.parametrize("seed", range(6))
def test_a_full_disk_loses_only_the_frame_at_hand_and_leaves_a_folder_that_reads(seed):
    room, appended, append = random.Random(seed).randrange(1, 4000), [], Journal.append

    def counted(journal, record):
        appended.append(record["frame"])
        append(journal, record)

    with red_camera() as (url, _):
        job = f"{url}/a --out out --roll {1 + seed % 2 * 999}" + " --draw" * (seed % 3 == 0)
        with disk_with_room(room), mock.patch.object(Journal, "append", counted):
            assert "Make room" in run(job, status=1).stderr
        assert [x.index for x in fastdet.read("out")] == appended[:-1]
        assert not found("*.partial*")
        assert all(x.read_bytes().endswith(b"\n") for x in found("*.jsonl"))
        with stopped_after(2):
            run(job, status=130)
    numbers = [x.index for x in fastdet.read("out")]
    assert (numbers, len(numbers)) == (sorted(set(numbers)), len(appended) + 1)
    command("report out")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_disk_that_is_full_for_the_drawn_video_keeps_the_records(monkeypatch):
    create = writer._create
    monkeypatch.setattr(writer, "_create", lambda _, options: create(Path("/dev/full"), options))
    with red_camera() as (url, _):
        assert "Make room" in run(f"{url}/a --out out --draw", status=1).stderr
    assert "Make room" in run(f"{write_clip('a.ts', 90)} --out file --draw", status=1).stderr
    assert list(fastdet.read("out"))
    assert [x.suffix for x in found("2*")] == [".jsonl"]


def test_two_channels_of_a_recorder_are_two_sources_and_no_output_has_a_secret():
    paths = [f"/user=admin_password=hush_channel={x}_stream=0.sdp" for x in (1, 2)]
    paths += ["/video?u=admin&p=hush", "/video?pwd=ab&hush", "/mjpg?password=a@hush", "/hush/cam"]
    said = ""
    with red_camera() as (url, asked):
        for path in paths:
            with stopped_after(1):
                said += run(f"'{url}{path}' --out out", status=130).output
    assert asked == paths
    assert len({x.source for x in fastdet.read("out")}) == len(found("")) == len(paths)
    said += command("report out").output
    everything = [str(x).encode() + x.read_bytes() for x in Path("out").rglob("*") if x.is_file()]
    assert b"hush" not in b"".join([*everything, said.encode()])


@needs_mediamtx
def test_files_roll_and_a_job_goes_on_after_a_kill(tmp_path):
    with RtspCamera(tmp_path) as camera:
        arguments = [*COMMAND, camera.url, "--out", "out", "--draw"]
        with subprocess.Popen([*arguments, "--roll", "1"]) as job:
            until(lambda: len(found("*.jsonl")) >= 2)
            assert "another job" in run(f"'{camera.url}' --out out", status=2).stderr
            job.terminate()
        assert (job.returncode, found("*.partial*")) == (143, [])

        with subprocess.Popen([*arguments, "--roll", "999999"]) as job:
            until(lambda: any(x.read_text().count("\n") > 40 for x in found("*.partial")))
            command("report out")
            job.kill()
        event = rows("out/report/events.csv")[-1]
        assert (event["source"], event["name"]) == (camera.label, "red")
        (left,) = found("*.partial")

        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as job:
            until(lambda: found("*.partial") not in ([], [left]))
            camera.stall()
            job.send_signal(signal.SIGINT)
            messages = job.communicate()[1]
    assert (job.returncode, found("*.partial*")) == (130, [])
    assert "of 1 video" in messages
    for file in found("*.jsonl"):
        lost = len(list(read_records(file))) - len(played(file.with_suffix(".drawn.mp4")))
        assert 0 <= lost <= (25 if file == left.with_suffix("") else 0)
    everything = [str(x).encode() + x.read_bytes() for x in Path("out").rglob("*") if x.is_file()]
    assert PASSWORD[:6].encode() not in b"".join([*everything, messages.encode()])


def test_a_list_of_paths_opens_no_address_and_shows_no_password():
    with mjpeg_camera(lambda _: squares()) as (url, asked):
        Path("list.txt").write_text(url.replace("//", "//me:hush@") + "/a.mjpg\n")
        result = run("list.txt", status=1)
    assert (asked, "hush" in result.output) == ([], False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("- a.png", "a job of their own"),
        ("- --draw", "needs --out"),
        ("- --out out --format csv", "fastdet convert"),
        ("me:hush@127.0.0.1:554/a", "error: 127.0.0.1:554/a: expected"),
        ("rtmp://me:hush@127.0.0.1/a", "error: rtmp://127.0.0.1/a: expected"),
    ],
)
def test_wrong_calls(arguments, message):
    assert message in run(arguments, status=2).stderr
