"""Jobs that skip still frames, and that share one video in parts."""

import json
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

from fastdet.jobs import parts, runner
from fastdet.jobs.file_writers import _PartWriter
from fastdet.store import drawings
from fastdet.store.journal import Journal
from tests.cli.commands import (
    contents,
    counting_frames,
    interrupted_at,
    records,
    run,
    save,
    saved,
    shown,
    table,
)
from tests.media.clips import blank, box_of, cut, played, texture, write_clip
from tests.models.builders import squares

COUNT, STAY = 200, 13


@pytest.fixture(autouse=True)
def short_parts(workplace, monkeypatch):
    monkeypatch.setattr(parts, "_FEWEST_FRAMES", 10)
    monkeypatch.setattr(runner, "_CORES_PER_DECODER", 10**6)  # Only --workers leads to cuts.
    monkeypatch.setattr(drawings, "_PIECE_FRAMES", 25)


@pytest.fixture
def joins(monkeypatch):
    """The number of records that each join of a part brought."""
    counts, copy = [], Journal.copy_from

    def counting(journal, other, skipped):
        counts.append(other.count - skipped)
        copy(journal, other, skipped)

    monkeypatch.setattr(Journal, "copy_from", counting)
    return counts


def camera(name="cam.mp4", **options):
    """A square that moves after each `STAY` frames."""
    return write_clip(name, (squares(red=[box_of(x // STAY)[:2]]) for x in range(COUNT)), **options)


def counts(result):
    return re.findall(r"[\d,]+ (?:objects?|frames? of \d+ videos?|still|file)", result.stderr)


def hidden_parts(folder):
    return list(Path(folder).rglob("*.cuts"))


def test_a_still_frame_has_the_earlier_detections_and_a_mark():
    camera()
    with counting_frames() as detected:
        skipping = records("cam.mp4 --skip-still")
    moved = [x for x in range(COUNT) if x % STAY == 0 or x % 20 == 0]
    assert [x["frame"] for x in skipping if "still" not in x] == moved
    assert len(detected) == len(moved)
    for record, plain in zip(skipping, records("cam.mp4"), strict=True):
        earlier = skipping[max(x for x in moved if x <= record["frame"])]
        mark = {} if record is earlier else {"still": True}
        assert record == plain | {"detections": earlier["detections"]} | mark
        assert record["detections"][0]["box"] == pytest.approx(plain["detections"][0]["box"], abs=1)


def test_every_format_with_room_for_it_has_the_mark():
    camera("in/cam.mp4")
    save("in/a.png")
    assert "175 still frames" in run("in --skip-still --out out --format csv").stderr
    marks = ["still" in x for x in saved("out/cam.mp4.jsonl")]
    assert [row[-1] for row in table("out/cam.mp4.csv")] == ["still", *map(str, marks)]
    assert [row[-1] for row in table("out/images.csv")] == ["still", "False"]
    assert run("in/cam.mp4 --skip-still --format csv").stdout == Path("out/cam.mp4.csv").read_text()
    for kind in "coco", "darknet", "parquet":
        run(f"in --skip-still --out out --format {kind}")
    coco, darknet = (
        json.loads(Path(f"out/cam.mp4.{x}.json").read_text()) for x in ("coco", "darknet")
    )
    assert [x.get("still", False) for x in coco["images"]] == marks
    assert [x.get("still", False) for x in darknet] == marks
    parquet = pytest.importorskip("pyarrow.parquet")
    assert parquet.read_table("out/cam.mp4.parquet")["still"].to_pylist() == marks
    assert run("in/cam.mp4 --skip-still").stdout.count(" s, still: ") == sum(marks)
    assert "other settings (skip-still)" in run("in --out out", status=2).stderr


@pytest.mark.parametrize("options", ["", "--draw", "--fps 3 --start 1.5"])
def test_still_frames_depend_on_neither_batches_nor_resuming(options):
    camera()
    job = f"cam.mp4 --skip-still {options}"
    run(f"{job} --out whole --batch-size 1")
    for size, frame in enumerate([19, 21, 27, 28, 55, 104, 105, 190], 2):
        with interrupted_at(frame):
            run(f"{job} --out out --batch-size {size}", status=130)
    run(f"{job} --out out")
    assert shown("out") == shown("whole")
    if "--draw" in options:
        assert len(played("out/cam.mp4.drawn.mp4")) == COUNT


UNEVEN = sorted(x / 1000 for x in random.Random(0).sample(range(30_000), COUNT))


@pytest.mark.parametrize(
    ("name", "encoding", "options"),
    [
        ("a.mp4", {}, "--format csv"),
        ("a.mp4", {"options": {"x264-params": "open-gop=1", "g": "33"}}, "--skip-still"),
        ("a.ts", {"first": 500}, "--stride 2 --start 3.3 --end 17"),
        ("a.mkv", {"times": UNEVEN}, "--fps 5 --skip-still"),
        ("a.mp4", {"codec": "libx265"}, "--fps 3 --start 0.7"),
        ("a.webm", {"codec": "libvpx-vp9", "options": {"deadline": "realtime"}}, "--stride 3"),
        ("a.avi", {"codec": "mjpeg", "layout": "yuvj420p", "options": {"bf": "0"}}, ""),
    ],
)
def test_parts_give_the_results_of_one_worker(joins, name, encoding, options):
    camera(name, **encoding)
    alone = run(f"{name} {options} --out whole --workers 1")
    assert not joins
    with counting_frames() as detected:
        shared = run(f"{name} {options} --out out --workers 4")
    assert contents("out") == contents("whole")
    assert counts(shared) == counts(alone)
    assert len(joins) == 3
    assert len(detected) == sum("still" not in x for x in saved(f"out/{name}.jsonl")) + len(joins)
    assert not hidden_parts("out")


@pytest.mark.parametrize("seed", range(4))
def test_parts_resume_with_any_number_of_workers(joins, seed):
    camera()
    rng, options = random.Random(seed), "--skip-still" * (seed % 2)
    run(f"cam.mp4 {options} --out whole --draw")
    for frame in sorted(rng.sample(range(30, COUNT), 4)):
        with interrupted_at(frame):
            workers = rng.choice([1, 2, 5]) if hidden_parts("out") else rng.choice([1, 3, 4])
            run(f"cam.mp4 {options} --out out --workers {workers} --batch-size 2", status=130)
    run(f"{Path('cam.mp4').absolute()} {options} --out out --draw")
    assert joins
    assert shown("out") == shown("whole")
    assert not hidden_parts("out")


def test_a_join_that_was_stopped_goes_on_without_detection():
    camera()
    run("cam.mp4 --out whole")
    copy = Journal.copy_from

    def stopping(journal, other, skipped):
        copy(journal, other, skipped)
        if journal.count > COUNT * 0.6:
            raise KeyboardInterrupt

    with mock.patch.object(Journal, "copy_from", stopping):
        run("cam.mp4 --out out --workers 4", status=130)
    cut(Path("out/cam.mp4.jsonl.partial"), 0.9)
    shutil.move("out", "moved")
    with counting_frames() as detected:
        run("cam.mp4 --out moved")
    assert not detected
    assert contents("moved") == contents("whole")


def test_the_parts_of_a_changed_video_are_refused_or_replaced():
    camera()
    with interrupted_at(150):
        run("cam.mp4 --out out --workers 3", status=130)
    assert hidden_parts("out")
    write_clip("cam.mp4", COUNT)
    assert "before it changed" in run("cam.mp4 --out out --workers 3", status=1).stderr
    run("cam.mp4 --out out --workers 3 --overwrite")
    run("cam.mp4 --out whole")
    assert contents("out") == contents("whole")


def test_parts_that_counted_the_frames_differently_are_not_joined(joins, monkeypatch):
    camera()
    alone = run("cam.mp4 --out whole")
    append = Journal.append

    def miscounting(journal, record):
        append(journal, record | {"frame": record["frame"] + (journal.path.name[0] == "1")})

    monkeypatch.setattr(Journal, "append", miscounting)
    assert counts(run("cam.mp4 --out out --workers 4")) == counts(alone)
    assert len(joins) == 1
    assert contents("out") == contents("whole")


@pytest.mark.parametrize(
    ("name", "options"), [("a.h264", {}), ("a.avi", {}), ("a.mp4", {"g": "1000"})], ids=str
)
def test_a_file_that_cannot_be_cut_is_done_whole(joins, name, options):
    camera(name, options=options)
    run(f"{name} --out whole --workers 1")
    with counting_frames() as detected:
        run(f"{name} --out out --workers 4")
    assert (len(detected), joins) == (COUNT, [])
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("spoil", [cut, lambda path: blank(path, 0.01, 0.6)], ids=["cut", "blank"])
def test_a_damaged_video_gives_the_records_and_one_error_of_one_worker(name, spoil):
    spoil(write_clip(name, texture(120)))
    run(f"{name} --out whole --workers 1", status=1)
    assert run(f"{name} --out out --workers 4", status=1).stderr.count("damaged") == 1
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("options", ["", "--skip-still"])
@pytest.mark.parametrize("frame", [20, 75, 190])
def test_frames_that_are_redone_after_a_parts_fault_are_counted_once(monkeypatch, options, frame):
    camera()
    alone, write = run(f"cam.mp4 {options} --out whole"), _PartWriter.write

    def failing(part, record, drawn):
        if record["frame"] == frame:
            part.note_damage("a frame has errors")
        write(part, record, drawn)

    monkeypatch.setattr(_PartWriter, "write", failing)
    shared = run(f"cam.mp4 {options} --out out --workers 4")
    assert counts(shared) == counts(alone)
    assert contents("out") == contents("whole")


def test_only_a_video_that_is_worth_several_workers_is_cut(joins):
    for name in "abc":
        camera(f"in/{name}.mp4")
    run("in --out three --workers 3")
    assert not joins
    write_clip("in/long.mp4", 3 * COUNT)
    save("in/a.png")
    assert "1 image and 1,200 frames of 4 videos" in run("in --out out --workers 3").stderr
    assert len(joins) == 1
    assert "5 files already done" in run("in --out out --workers 3 --overwrite").stderr
