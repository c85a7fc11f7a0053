"""What an output folder does with the results that it already holds."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import cv2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.store import locks
from fastdet.store.journal import Journal
from fastdet.store.ledger import stored_settings
from tests.cli.commands import (
    contents,
    counting_frames,
    files,
    interrupted_at,
    run,
    save,
    saved,
    table,
)
from tests.media.clips import blank, box_of, cut, texture, write_clip
from tests.models.builders import squares, write_square_finder


@pytest.fixture(autouse=True)
def sources(workplace):
    save("in/a.png", red=[(0, 0)])
    write_clip("in/clip.mp4", 120)


def test_a_video_gets_a_record_for_each_frame():
    summary = run("in --out out --batch-size 8").stderr
    assert summary.startswith("121 objects in 1 image and 120 frames of 1 video")
    assert "frames/s, limited by" in summary
    for index, record in enumerate(saved("out/clip.mp4.jsonl")):
        [found] = record.pop("detections")
        size = {"width": 96, "height": 64}
        assert record == {
            "source": str(Path("in/clip.mp4")),
            "frame": index,
            "time": index / 10,
            **size,
        }
        assert found["box"] == box_of(index)
    assert index == 119


def test_finished_files_are_skipped_and_other_formats_need_no_detection():
    run("in --out out")
    before = contents("out")
    save("in/new.png")
    with counting_frames() as frames:
        assert "2 files already done" in run("in --out out --format csv --batch-size 3").stderr
    assert len(frames) == 1
    assert contents("out").items() > before.items()
    assert len(Path("out/clip.mp4.csv").read_text().splitlines()) == 121
    save("other.png")
    run("other.png --out out")
    assert len(Path("out/images.csv").read_text().splitlines()) == 4


@settings(max_examples=8)
@given(frame=st.integers(1, 110), torn=st.sampled_from([b"", b'{"source": "in', b"\0\0\0}\n"]))
def test_a_stopped_video_goes_on_from_its_last_frame(frame, torn):
    shutil.rmtree("out", ignore_errors=True)
    run("in/clip.mp4 --out whole --format csv")
    with interrupted_at(frame):
        run("in/clip.mp4 --out out --format csv", status=130)
    assert files("out") == ["clip.mp4.jsonl.partial"]
    with Path("out/clip.mp4.jsonl.partial").open("ab") as file:
        file.write(torn)
    with counting_frames() as frames:
        run(f"'{Path('in/clip.mp4').absolute()}' --out out --format csv")
    assert len(frames) == 120 - frame
    assert contents("out") == contents("whole")


def test_a_full_disk_stops_the_job():
    save("in/z.png")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert "Make room" in run("in --out out --workers 1", status=1).stderr
    assert files("out") == ["a.png.jsonl", "clip.mp4.jsonl.partial"]
    run("in --out out")
    assert len(saved("out/clip.mp4.jsonl")) == 120


@pytest.mark.parametrize(
    "change",
    [
        "--conf 0.5",
        "--iou 0.1",
        "--max-det 1",
        "--classes red",
        "--size 128",
        "--precision bf16",
        "--stride 2",
        "--fps 1",
        "--start 1",
        "--end 1",
        "--track 0",
        "--range 0,4095",
    ],
)
def test_other_settings_are_refused(change):
    with interrupted_at(50):
        run("in/clip.mp4 --out out", status=130)
    before = contents("out")
    assert f"other settings ({change.split()[0][2:]})" in run(f"in --out out {change}", 2).stderr
    assert contents("out") == before


def test_a_setting_that_is_left_out_differs_from_one_that_was_given():
    run("in/a.png --out out --range 0,4095")
    assert "1 file already done" in run("in/a.png --out out --range 0,4095").stderr
    assert "other settings (range)" in run("in/a.png --out out", status=2).stderr


def test_a_mistyped_overwrite_changes_nothing():
    run("in --out out --format csv")
    before = contents("out")
    run("typo --out out --conf 0.9 --overwrite", status=1)
    assert contents("out") == before
    assert "No new results" in run("in --out out --format csv").stderr


def test_other_weights_or_names_are_refused(tmp_path):
    run("in --out out")
    write_square_finder(tmp_path, gain=2)
    Path("squares.names").write_text("a\nb")
    assert "other settings (model, names)" in run("in --out out", status=2).stderr


def test_overwriting_leaves_nothing_of_the_old_settings_and_itself_resumes():
    save("left-out.png")
    run("in left-out.png --out out --draw --format coco")
    with interrupted_at(50):
        run("in --out out --format csv --stride 2 --overwrite", status=130)
    with counting_frames() as frames:
        run("in --out out --format csv --stride 2 --overwrite")
    assert len(frames) <= 35 + 1
    run("in --out fresh --format csv --stride 2")
    assert {k: x for k, x in contents("out").items() if "left-out" not in k} == contents("fresh")
    assert "comes from other settings" in run("left-out.png --out out --stride 2", 1).stderr


@pytest.mark.parametrize("finished", [True, False])
def test_a_changed_source_is_refused_and_the_rest_is_done(finished):
    with interrupted_at(999 if finished else 50):
        run("in/clip.mp4 --out out", status=0 if finished else 130)
    before = contents("out")
    write_clip("in/clip.mp4", 60)
    assert "before it changed" in run("in --out out", status=1).stderr
    assert contents("out") == before | {"a.png.jsonl": mock.ANY}
    run("in --out out --overwrite")
    assert (files("out"), len(saved("out/clip.mp4.jsonl"))) == (
        ["a.png.jsonl", "clip.mp4.jsonl"],
        60,
    )


def test_another_file_of_the_same_name_size_and_time_is_refused():
    for name, byte in ("x", b"x"), ("y", b"y"):
        save(f"{name}/a.png")
        with Path(name, "a.png").open("ab") as file:
            file.write(byte)
        os.utime(f"{name}/a.png", (1, 1))
    run("x --out out")
    assert "comes from another file" in run("y --out out", status=1).stderr


def test_files_that_are_not_ours_are_kept():
    Path("in/a.txt").write_text("0 0.5 0.5 1 1")
    Path("in/images.csv").write_text("mine")
    assert "a.txt: this exists" in run("in/a.png --out in --format yolo", status=1).stderr
    assert "images.csv: this exists" in run("in --out in --format csv", status=2).stderr
    assert Path("in/a.txt").read_text() == "0 0.5 0.5 1 1"
    Path("in/a.txt").write_text("a.png")
    assert "is an input" in run("in/a.txt --out in --format yolo --overwrite", status=1).stderr
    assert (Path("in/a.txt").read_text(), Path("in/images.csv").read_text()) == ("a.png", "mine")


def test_bad_videos_keep_their_frames_and_fail_on_every_run():
    cut(write_clip("in/cut.mp4", texture(30)))
    blank(write_clip("in/holed.mkv", texture(30)))
    Path("in/junk.MOV").write_text("junk")
    for _ in range(2):
        summary = run("in --out out", status=1).stderr.splitlines()[-1]
        assert all(name in summary for name in ("3 failed", "cut.mp4", "holed.mkv", "junk.MOV"))
    assert files("out") == ["a.png.jsonl", "clip.mp4.jsonl", "cut.mp4.jsonl", "holed.mkv.jsonl"]
    assert len(saved("out/cut.mp4.jsonl")) >= 20
    assert saved("out/holed.mkv.jsonl")[-1]["time"] == 2.9
    write_clip("in/junk.MOV", 3)
    run("in/junk.MOV --out out")


def test_damage_before_a_stop_is_remembered():
    blank(write_clip("holed.mp4", texture(120)), share=0.02, at=0.2)
    with interrupted_at(100):
        run("holed.mp4 --out out", status=130)
    assert "damaged" in run("holed.mp4 --out out", status=1).stderr


def test_a_video_that_another_run_holds_is_left_alone(monkeypatch):
    monkeypatch.setattr("fastdet.jobs.file_writers.SECONDS_FOR_WORKERS_TO_LEAVE", 0.1)
    with locks.locked(Path("out/.fastdet/sources/clip.mp4.json")):
        assert "another run is working" in run("in --out out", status=1).stderr
    assert files("out") == ["a.png.jsonl"]


def test_a_later_format_version_is_refused():
    run("in/a.png --out out")
    path = Path("out/.fastdet/folder.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    assert "a later fastdet" in run("in --out out", status=2).stderr


def test_a_damaged_entry_fails_only_its_source():
    run("in --out out")
    Path("out/.fastdet/sources/a.png.json").write_text("{")
    assert "1 file already done; saved in out; 1 failed" in run("in --out out", status=1).stderr


def test_a_copy_resumes_unless_its_content_differs_anywhere():
    cv2.imwrite("in/large.bmp", squares(400, 400))
    run("in --out out --format csv")
    for folder in "in", "out":
        shutil.copytree(folder, f"copy/{folder}", copy_function=shutil.copyfile)
    with counting_frames() as frames:
        summary = run("copy/in --out copy/out --format csv").stderr
    assert (frames, contents("copy/out")) == ([], contents("out"))
    assert summary == f"No new results; 3 files already done; saved in {Path('copy/out')}\n"
    cv2.imwrite("copy/in/large.bmp", squares(400, 400, red=[(200, 200)]))
    os.utime("copy/in/large.bmp", (1, 1))
    assert "before it changed" in run("copy/in --out copy/out", status=1).stderr


def test_a_second_job_is_refused_unless_it_has_other_sources(monkeypatch):
    save("other/b.png")
    finish, second_jobs = Journal.finish, []

    def with_second_jobs(journal):
        for job, status in ("in/a.png", 2), ("other --conf 0.9 --overwrite", 2), ("other", 0):
            second_jobs.append(run(f"{job} --out out --format csv", status).stderr)
        finish(journal)

    monkeypatch.setattr(Journal, "finish", with_second_jobs)
    run("in --out out --format csv")
    assert "another job is working on the same sources" in second_jobs[0]
    assert "another job is writing here, with other settings" in second_jobs[1]
    assert len(table("out/images.csv")) == 3
    assert "already done" in run("in/a.png --out out").stderr


def test_a_folders_settings_are_read_without_changing_it():
    save("a.png")
    assert stored_settings(Path("out")) is stored_settings(Path("a.png")) is None
    assert not Path("out").exists()
    run("a.png --conf 0.5 --out out")
    before = {x: x.stat().st_mtime_ns for x in Path("out").rglob("*")}
    settings = stored_settings(Path("out"))
    assert (settings["conf"], settings["precision"]) == (0.5, "fp32")
    assert {x: x.stat().st_mtime_ns for x in Path("out").rglob("*")} == before
