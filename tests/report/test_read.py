"""`fastdet.read`, on folders in every state."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fastdet
from tests.cli.commands import contents, interrupted_at, run, save, save_pages
from tests.media.clips import write_clip
from tests.paths import ROOT
from tests.report.results import box, write_records
from tests.report.results import fastdet as command

pytestmark = [
    pytest.mark.usefixtures("workplace"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def places(path):
    return [(str(x.source), x.index) for x in fastdet.read(path)]


def test_it_gives_what_the_detector_gave():
    write_clip("in/a.mp4", 5)
    save_pages("in/b.tif", 2)
    save("in/c.png", blue=[(16, 16)])
    run("in --out out")
    saved = list(fastdet.read("out"))
    for frame, live in zip(saved, fastdet.load("squares.cfg").video("in/a.mp4"), strict=False):
        assert (frame.source, frame.index, frame.time) == (live.source, live.index, live.time)
        np.testing.assert_allclose(frame.detections.boxes, live.detections.boxes, atol=0.01)
        assert frame.detections.image_size == live.detections.image_size
    assert [(x.source.name, x.index, x.time, x.detections.labels) for x in saved[5:]] == [
        ("b.tif", 0, None, ["red"]), ("b.tif", 1, None, ["red"]), ("c.png", 0, None, ["blue"]),
    ]  # fmt: skip
    assert places("out/b.tif.jsonl") == places("out")[5:7]
    shutil.rmtree("out/.fastdet")
    assert len(places("out")) == 8


def test_the_names_are_the_folders_own_or_else_those_met():
    save("a.png", blue=[(16, 16)])
    run("a.png --out out")
    Path("out/.fastdet/names.json").write_text('["green", "blue"]')  # Not by its digest.
    assert next(fastdet.read("out")).detections.names == ("0", "blue")
    Path("out/.fastdet/names.json").write_text('["red", "blue"]')
    assert next(fastdet.read("out")).detections.names == ("red", "blue")


def test_version_1_is_read_and_left_as_it_is():
    shutil.copytree(ROOT / "tests/cli/version-1/out", "old")
    with Path("old/clip.mp4.jsonl.partial").open("ab") as file:
        file.write(b'{"source": "in/cl')
    before = contents("old")
    with pytest.warns(UserWarning, match="clip.mp4: unfinished"):
        assert places("old") == [("in/a.png", 0), *(("in/clip.mp4", x) for x in range(20))]
    assert contents("old") == before


def test_an_unfinished_job_gives_what_it_has_and_says_so():
    write_clip("a.mp4", 30)
    with interrupted_at(12):
        run("a.mp4 --out out", status=130)
    with pytest.warns(UserWarning, match="unfinished"):
        assert places("out") == [("a.mp4", x) for x in range(12)]


def test_no_source_counts_twice_or_under_other_settings():
    save("in/a.png", red=[(0, 0)])
    save("other.png")
    run("in other.png --out out")
    Path("in/a.png").rename("in/b.png")
    run("in --out out")
    assert places("out") == [("in/b.png", 0), ("other.png", 0)]
    run("in --out out --conf 0.5 --overwrite")
    with pytest.warns(UserWarning, match="other settings"):
        assert places("out") == [("in/b.png", 0)]


def test_a_file_saved_by_an_editor_and_a_still_frame():
    write_records("a.jsonl", [[box(0, 0)]], source="rtsp://camera/1")
    line = json.dumps(json.loads(Path("a.jsonl").read_text()) | {"still": True})
    Path("a.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n{line}".encode())
    assert [(x.source, x.still) for x in fastdet.read("a.jsonl")] == [("rtsp://camera/1", True)] * 2


def test_what_is_not_results_is_named():
    Path("empty").mkdir()
    Path("bad.jsonl").write_text("{}\n")
    for path, problem in ("no", "No such"), ("empty", "no results"), ("bad.jsonl", "line 1"):
        with pytest.raises(fastdet.FastdetError, match=f"{path}.*{problem}"):
            places(path)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ('"time": 0.1', '"time": "0.1"'),
        ('"time": 0.1', '"time": NaN'),
        ('"frame": 1', '"frame": null'),
        ('"width": 640', '"width": 0'),
        ('"source": "a"', '"source": 7'),
        ("0.9", "1e999"),
        ("0.9", "null"),
        ("16, 16]", "16, -Infinity]"),
        ("16, 16]", "16]"),
        (', "name": "red"', ""),
        ('"red"', "null"),
        ('"class_id": 0', '"class_id": -1'),
        ('"class_id": 0', '"class_id": 99999999999'),
    ],
)
def test_a_record_with_a_wrong_field_is_named_by_its_line(good, bad):
    write_records("a.jsonl", [[], [box(0, 0)]])
    first, second = Path("a.jsonl").read_text().splitlines()
    Path("a.jsonl").write_text(f"{first}\n{second.replace(good, bad)}\n")
    with pytest.raises(fastdet.FastdetError, match=r"a\.jsonl, line 2: this is not a record"):
        places("a.jsonl")


def test_records_of_two_models_are_read_by_name():
    def found(*classes):
        return [[box(0, 0) | {"class_id": number, "name": name} for number, name in classes]]

    write_records("out/a.jsonl", found((1, "dog"), (3, "cat")))
    write_records("out/b.jsonl", found((1, "sheep"), (3, "dog"), (0, "cow"), (4, "hen")))
    labels = [["dog", "cat"], ["sheep", "dog", "cow", "hen"]]
    frames = list(fastdet.read("out"))
    assert [x.detections.labels for x in frames] == labels
    assert [x.detections.class_ids.tolist() for x in frames] == [[1, 3], [4, 1, 0, 5]]
    command("convert out --format coco --out coco")
    coco = json.loads(Path("coco/detections.coco.json").read_text())
    names = {x["id"]: x["name"] for x in coco["categories"]}
    assert [names[x["category_id"]] for x in coco["annotations"]] == [*labels[0], *labels[1]]


def test_a_report_hides_none_of_the_users_records_and_an_export_is_not_read_twice():
    write_records("all/site/a.jsonl", [[box(0, 0)]])
    command("report all --out all/site --no-thumbnails")
    command("convert all --out all/export")
    assert places("all") == [("a", 0)]


def test_memory_does_not_grow_with_the_frames():
    write_records("a.jsonl", [[box(0, 0)]] * 5000)
    frames = fastdet.read("a.jsonl")
    tracemalloc.start()
    count, peak = sum(1 for _ in frames), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 200_000) == (5000, True)


def test_reading_and_events_need_no_pytorch():
    save("a.png", red=[(0, 0)])
    run("a.png --out out")
    program = (
        "import sys; sys.modules['torch'] = None; import fastdet, fastdet.cli; "
        "print(next(fastdet.read('out')).detections.labels); fastdet.cli.main()"
    )
    words = "report", "out", "--no-thumbnails", "--classes", "red", "--zone", "0,0 50,50"
    printed = subprocess.check_output([sys.executable, "-c", program, *words], text=True)
    assert printed.split() == ["['red']", "out/report/index.html"]
