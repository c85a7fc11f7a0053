import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import fastdet
from fastdet import catalogue
from fastdet.cli import app
from fastdet.models.class_choice import chosen_classes
from tests.cli.commands import COMMAND, files, records, run, save, saved
from tests.models.builders import squares


@pytest.fixture(autouse=True)
def photos(workplace):
    save("photos/a.png", red=[(16, 32)])
    save("photos/trip/é 图.PNG", red=[(0, 0)], blue=[(64, 16)])
    save("photos/z.png")


def sources(arguments, status=0):
    return [Path(record["source"]).name for record in records(arguments, status)]


def test_the_table():
    result = run("photos/a.png photos/z.png")
    assert result.stdout.replace(os.sep, "/").splitlines() == [
        "photos/a.png (96x64): 1 found",
        "  class  score     x1     y1     x2     y2",
        "  red    0.964     16     32     32     48",
        "photos/z.png (96x64): nothing found",
    ]
    assert result.stderr.startswith("1 object in 2 images")


def test_json_lines_have_a_record_for_every_image():
    found = {"box": [16, 32, 32, 48], "score": 0.964351, "class_id": 0, "name": "red"}
    common = {"frame": 0, "time": None, "width": 96, "height": 64}
    assert records("photos/a.png photos/z.png") == [
        {"source": str(Path("photos/a.png")), **common, "detections": [found]},
        {"source": str(Path("photos/z.png")), **common, "detections": []},
    ]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--classes blue", ["blue"]),
        ("--classes 0", ["red"]),
        ("--classes 'red, 1'", ["red", "blue"]),
        ("--max-det 1", ["red"]),
        ("--conf 0.99", []),
        ("--size 128x192 --classes blue", ["blue"] * 4),
    ],
)
def test_flags_reach_the_detector(flags, names):
    assert [x["name"] for x in records(f"photos/trip {flags}")[0]["detections"]] == names


def test_folders_patterns_and_lists():
    Path("photos/a.txt").write_text("0 0.5 0.5 1 1")
    Path("photos/._a.png").write_text("Finder data")
    Path("photos/trip/loop").symlink_to("..")
    assert sources("photos photos/a.png") == ["a.png", "z.png", "é 图.PNG"]
    assert sources("'photos/*'") == ["a.png", "z.png"]
    save("[1].png")
    assert sources("[1].png") == ["[1].png"]
    listing = '\ufeff# chosen\r\n"photos/z.png"\r\n\r\ntrip/é 图.PNG '
    Path("photos/list.TXT").write_bytes(listing.encode())
    assert sources("photos/list.TXT") == ["z.png", "é 图.PNG"]


def test_results_mirror_the_source_folder():
    assert run("photos --out results --draw").stdout == ""
    names = ["a.png", "trip/é 图.PNG", "z.png"]
    assert files("results") == [name + end for name in names for end in (".drawn.jpg", ".jsonl")]
    assert [json.loads(Path("results/a.png.jsonl").read_text())] == records("photos/a.png")
    assert cv2.imread("results/a.png.drawn.jpg").shape == (64, 96, 3)


def test_drawing_alone_still_prints():
    assert "1 found" in run("photos/a.png --draw").stdout
    assert files("fastdet-out") == ["a.png.drawn.jpg"]


def test_images_with_one_name_keep_separate_results():
    save("other/a.png")
    run("photos/a.png other --out results")
    assert files("results") == ["other/a.png.jsonl", "photos/a.png.jsonl"]


def test_drawings_are_not_taken_as_input_and_never_replace_one():
    save("photos/a.png.drawn.jpg")
    assert len(sources("photos")) == 3
    before = Path("photos/a.png.drawn.jpg").read_bytes()
    result = run("photos/a.png photos/a.png.drawn.jpg --out photos --draw --overwrite", 1)
    assert "this is an input" in result.stderr
    assert Path("photos/a.png.drawn.jpg").read_bytes() == before


def test_bad_inputs_are_named_and_the_rest_is_done():
    Path("photos/b.jpg").write_text("not an image")
    Path("photos/c.mp4").write_text("")
    Path("empty").mkdir()
    result = run("missing.jpg empty 'x*' '' photos --format jsonl", status=1)
    assert len(result.stdout.splitlines()) == 3
    for problem in ("missing.jpg: No such", "empty: no images", "x*: no images", "b.jpg", "c.mp4"):
        assert problem in result.stderr
    assert "6 failed: empty, x*, '', missing.jpg, " in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weights squares.cfg", "squares.cfg: expected 132 bytes"),
        ("--classes Blu", "Did you mean 'blue'"),
        ("--conf 25", "--conf"),
        ("--conf nan", "conf"),
        ("--size big", "--size"),
        ("--format xml", "--format"),
        ("--format parquet", "need a folder"),
        ("--device cpu,cpu", "need a folder"),
        ("--device cpu,cuda:99 --out results", "device: expected only"),
        ("--start 1h", "--start"),
        ("--range 7000", "expected LOW,HIGH"),
        ("--range 9,1", "range: expected"),
        ("--track -1", "--track"),
        ("--data obj.data --names voc", "not both"),
        ("--start 1:00 --end 59", "after the start"),
        ("--fps 2 --stride 2", "one or the other"),
        ("--format table --out results", "only printed"),
        ("--out squares.cfg", "squares.cfg"),
    ],
)
def test_a_wrong_call_does_no_work(flags, message):
    result = run(f"photos {flags}", status=2)
    assert message in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("people", "person"),
        ("Persons", "person"),
        ("preson", "person"),
        ("buses", "bus"),
        ("television", "tvmonitor"),
        ("phone", "cell phone"),
        ("purple", None),
    ],
)
def test_an_unknown_class_suggests_the_one_that_was_meant_or_none(typed, meant):
    names = tuple((catalogue.FOLDER / "coco.names").read_text().splitlines())
    with pytest.raises(fastdet.FastdetError) as refusal:
        chosen_classes(typed, names)
    assert str(refusal.value).endswith(f"Did you mean {meant!r}?" if meant else repr(typed))


@pytest.mark.parametrize(
    ("size", "nearest"),
    [("1000", "992x992 or 1024x1024"), ("720x1280", "704x1280 or 736x1280"), ("10", "32x32")],
)
def test_a_size_that_does_not_fit_names_the_nearest_that_do(size, nearest):
    result = run(f"photos --model yolov4-tiny --weights squares.weights --size {size}", status=2)
    assert result.stderr.endswith(f": {nearest}\n")


def test_a_data_file_gives_the_names():
    Path("obj.names").write_text("ruby\nsapphire\n")
    Path("obj.data").write_text("classes = 2\nnames = obj.names\n")
    assert records("photos/a.png --data obj.data")[0]["detections"][0]["name"] == "ruby"


def test_a_range_states_black_and_white():
    cv2.imwrite("thermal.png", squares(red=[(16, 32)]).astype(np.uint16) * 4 + 7000)
    assert "--range" in run("thermal.png", status=1).stderr
    [found] = records("thermal.png --range 7000,8020")
    assert found["detections"] == records("photos/a.png")[0]["detections"]


def test_the_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"fastdet {version('fastdet')}\n")


def test_names_stay_text():
    Path("squares.names").write_text("[bold]\x1b[2J\nblue\n")
    assert r"[bold]\x1b[2J" in run("photos/a.png").stdout
    assert "[red]x.jpg" in run("[red]x.jpg", status=1).stderr


def test_a_terminal_gets_a_progress_bar_and_standard_output_stays_clean():
    reader, terminal = pytest.importorskip("pty").openpty()
    command, environment = [*COMMAND, "photos", "--format", "jsonl"], os.environ | {"TERM": "xterm"}
    output = subprocess.check_output(command, stderr=terminal, env=environment)
    shown = os.read(reader, 2**16)
    os.close(reader)
    os.close(terminal)
    assert b"3/3 files, 3 objects" in shown
    assert [json.loads(line)["width"] for line in output.splitlines()] == [96] * 3


def test_a_pattern_in_a_folder_with_brackets_in_its_name():
    Path("photos").rename("trip [2024]")
    assert sources("'trip [2024]/[a-m]*.png'") == ["a.png"]


def test_boxes_can_be_drawn_without_labels():
    painted = []
    for flag in "labels", "no-labels":
        run(f"photos/a.png --out {flag} --draw --{flag}")
        change = cv2.absdiff(cv2.imread(f"{flag}/a.png.drawn.jpg"), cv2.imread("photos/a.png"))
        change[28:52, 12:36] = 0  # The box.
        painted.append(change.max() > 100)
    assert painted == [True, False]


def test_tiles_and_reduced_decoding_belong_to_a_folders_settings():
    cv2.imwrite("large.jpg", squares(512, 768, red=[(128, 256)], side=128))
    hint = "1 picture shrunk more than 6 times, so try --tile"
    assert hint in run("large.jpg --out out --reduce-jpeg --draw").stderr
    assert cv2.imread("out/large.jpg.drawn.jpg").shape == (512, 768, 3)
    assert "(tile, reduce-jpeg)" in run("large.jpg --out out --tile 256", status=2).stderr
    assert "--tile" not in run("large.jpg --out out --tile 256 --overwrite").stderr
    assert "--tile" not in run("photos").stderr
    assert hint in run("large.jpg --tile 9999").stderr


def test_the_process_that_only_deals_out_a_job_needs_no_gpu_for_triton(monkeypatch):
    backends = []
    monkeypatch.setattr(
        "fastdet.inference.placement.kernels_for", lambda backend, _: backends.append(backend)
    )
    monkeypatch.setattr(
        "fastdet.cli.run.run_on_devices",
        lambda job, *_: backends.append(dict(job.model)["backend"]),
    )
    run("photos --out out --device cpu,cpu --backend triton")
    assert backends == ["auto", "triton"]


def test_a_picture_with_too_many_tiles_fails_alone():
    cv2.imwrite("photos/0.png", squares(2400, 2400))
    result = run("photos --tile 32 --out out --draw", status=1)
    assert "photos/0.png: tile: expected at most 10,000 tiles" in result.stderr
    assert saved("out/a.png.jsonl")[0]["detections"]


def test_a_folder_keeps_the_names_of_classes_that_were_not_found():
    run("photos/a.png --out out")
    assert next(fastdet.read("out")).detections.names == ("red", "blue")


def test_the_clips_and_crops_of_a_report_are_not_sources():
    run("photos --out photos/out")
    assert CliRunner().invoke(app, ["report", "photos/out", "--crops"]).exit_code == 0
    assert list(Path("photos/out/report/crops").rglob("*.jpg"))
    assert len(sources("photos")) == 3


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-det" in result.stdout
    assert "torch" not in result.stderr
