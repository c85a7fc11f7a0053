"""`fastdet convert`: exports, drawings and whole datasets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
import yaml

import fastdet as api
from tests.cli.commands import contents, files, run, save, save_pages, shown
from tests.media.clips import write_clip
from tests.models.builders import squares
from tests.report.results import box, fastdet, rows, write_records, write_visits

pytestmark = pytest.mark.usefixtures("workplace")
NAMES = ["no: #1", "007"]
DATUMARO = """
import datumaro, json
for folder, kind in ("coco", "coco_instances"), ("yolo", "yolo"):
    dataset = datumaro.Dataset.import_from(folder, kind)
    names = [x.name for x in dataset.categories()[datumaro.AnnotationType.label]]
    sizes = [x.media.data.shape for x in dataset]
    print(json.dumps([names, len(sizes), sum(len(x.annotations) for x in dataset)]))
"""


@pytest.fixture
def datasets(workplace):
    """Of 15 pictures with 15 objects, whose names clash in every way."""
    Path("squares.names").write_text("\n".join(NAMES))
    write_clip("in/a.mp4", 8)
    save_pages("in/a.tif", 2)
    save("in/a.png", red=[(0, 0)], blue=[(32, 32)])
    save("in/a_000001.png", blue=[(16, 0)])
    save("in/trip/é #1.png", blue=[(0, 16)])
    save("in/trip_é_1.png")
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # It is stored on its side.
    on_its_side = PIL.Image.fromarray(squares(red=[(64, 16)])[..., ::-1]).rotate(90, expand=True)
    on_its_side.save("in/turned.jpg", exif=exif, quality=95)
    run("in --out out")
    for kind in "coco", "yolo":
        fastdet(f"convert out --out {kind} --format {kind} --dataset")


def test_drawings_and_labels_equal_a_new_detection():
    write_visits("in/a.mp4")
    save_pages("in/b.tif", 2)
    for name in "b.png", "trip/c.png":
        save(f"in/{name}", red=[(0, 0)], blue=[(32, 32)])
    run("in --out out --stride 4")
    run("in --out direct --stride 4 --classes blue --draw --format yolo")
    fastdet("convert out --out new --classes blue --draw --format yolo")
    direct, new = shown("direct"), shown("new")
    assert new.pop(".fastdet-report") == b""
    assert new == {name: x for name, x in direct.items() if not name.endswith(".jsonl")}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "coco", "darknet"])
def test_tables_equal_a_new_detection(kind):
    write_clip("in/a.mp4", 3)
    save("in/b.png", blue=[(0, 0)])
    run("in --out out")
    scores = sorted({float(x.detections.scores[0]) for x in api.read("out")})
    conf = (scores[-2] + scores[-1]) / 2
    fastdet(f"convert out --out new --format {kind} --conf {conf}")
    assert (
        contents("new")[files("new")[1]].decode() == run(f"in --format {kind} --conf {conf}").stdout
    )


def test_a_folder_with_files_is_never_written_to():
    save("a.png")
    run("a.png --out out")
    pytest.importorskip("pyarrow")
    fastdet("convert out --out new --format parquet")
    assert files("new") == [".fastdet-report", "detections.parquet"]
    assert "not empty" in fastdet("convert out --out new", status=2).stderr


def test_datasets_score_against_their_model_and_load_in_supervision(datasets):
    assert files("coco/images") == files("yolo/images")
    assert len({Path(x).stem.casefold() for x in files("coco/images")}) == 15
    assert sorted(f"{x['split']}/{x['file']}" for x in rows("coco/origins.csv")) == files(
        "coco/images"
    )
    assert yaml.safe_load(Path("yolo/data.yaml").read_text())["names"] == dict(enumerate(NAMES))
    annotations, detector = "coco/annotations/instances_{}.json".format, api.load("squares.cfg")
    for data in annotations("train"), annotations("val"), "yolo/data.yaml":
        assert api.evaluate(detector, data, metric="coco").metrics["ap50"] >= 0.95
    loader = pytest.importorskip("supervision").DetectionDataset
    for load in (
        lambda x: loader.from_coco(f"coco/images/{x}", annotations(x)),
        lambda x: loader.from_yolo(f"yolo/images/{x}", f"yolo/labels/{x}", "yolo/data.yaml"),
    ):
        train, val = load("train"), load("val")
        objects = sum(len(x[2]) for x in (*train, *val))
        assert (train.classes, val.classes, len(train), len(val), objects) == (
            NAMES,
            NAMES,
            12,
            3,
            15,
        )


@pytest.mark.skipif("FASTDET_DATUMARO" not in os.environ, reason="FASTDET_DATUMARO is not set")
def test_datasets_load_in_datumaro(datasets):
    environment = os.environ | {"PYTHONPATH": os.environ["FASTDET_DATUMARO"]}
    printed = subprocess.check_output([sys.executable, "-c", DATUMARO], env=environment)
    assert list(map(json.loads, printed.splitlines())) == [[NAMES, 15, 15]] * 2


def test_a_dataset_leaves_out_thinned_still_and_missing_pictures():
    write_clip("a.mp4", 30)
    save("b.png")
    run("a.mp4 b.png --out out")
    records = Path("out/a.mp4.jsonl")
    records.write_text(records.read_text().replace('"frame": 10,', '"still": true, "frame": 10,'))
    Path("b.png").unlink()
    said = fastdet("convert out --out new --format yolo --dataset --fps 1", status=1).stderr
    assert "b.png: the file is not where it was" in said
    assert "Saved in new, apart from the 1 source named above" in said
    assert files("new/images") == ["train/a_000000.jpg", "val/a_000020.jpg"]
    assert files("new/labels") == ["train/a_000000.txt", "val/a_000020.txt"]


def test_an_object_with_two_classes_gets_one_label():
    save("a.png")
    pickup = [box(0, 0, score=0.6), box(1, 2, "blue", 0.7)]
    rider = [box(40, 0), box(40, 8, "blue")]
    write_records("out/a.png.jsonl", [pickup + rider], None, size=(96, 64))
    for kind in "coco", "yolo":
        fastdet(f"convert out --out {kind} --format {kind} --dataset")
    labels = Path("yolo/labels/train/a.txt").read_text().splitlines()
    assert sorted(x.split()[0] for x in labels) == ["0", "1", "1"]
    labels = json.loads(Path("coco/annotations/instances_train.json").read_text())["annotations"]
    assert sorted(x["bbox"][:2] for x in labels) == [[1, 2], [40, 0], [40, 8]]
    fastdet("convert out --out red --format yolo --dataset --classes red")
    assert len(Path("red/labels/train/a.txt").read_text().splitlines()) == 1
    fastdet("report out --out yolo")
    assert len(rows("yolo/origins.csv")) == 1


@pytest.mark.parametrize(
    ("job", "flags", "names", "numbers"),
    [
        ("", "--classes blue", ["blue"], "0"),
        ("--classes blue", "", ["blue"], "0"),
        ("", "--classes blue,red", ["blue", "red"], "01"),
        ("", "--merge square=red,blue", ["square"], "00"),
    ],
)
def test_a_dataset_has_only_the_chosen_classes_numbered_from_0(job, flags, names, numbers):
    save("a.png", blue=[(0, 0)], red=[(32, 32)])
    run(f"a.png --out out {job}")
    for kind in "coco", "yolo":
        fastdet(f"convert out --out {kind} --format {kind} --dataset {flags}")
    settings = yaml.safe_load(Path("yolo/data.yaml").read_text())
    assert settings == {"train": "images/train", "names": dict(enumerate(names))}
    labels = sorted(Path("yolo/labels/train/a.txt").read_text().splitlines(), key=lambda x: x[2:])
    assert "".join(x[0] for x in labels) == numbers
    coco = json.loads(Path("coco/annotations/instances_train.json").read_text())
    assert [x["name"] for x in coco["categories"]] == names
    assert sorted(str(x["category_id"] - 1) for x in coco["annotations"]) == list(numbers)


def splits(flags=""):
    fastdet(f"convert out --out new --format yolo --dataset {flags}")
    return sorted((x["source"], int(x["frame"]), x["split"]) for x in rows("new/origins.csv"))


@pytest.mark.parametrize(
    ("videos", "flags", "share"), [(5, "", 0.2), (2, "", 0.5), (5, "--val 0", 0)]
)
def test_whole_videos_go_to_one_side_of_the_split(videos, flags, share):
    for number in range(videos):
        write_clip(f"{number}.mp4", 4)
        write_records(f"out/{number}.mp4.jsonl", [[]] * 4, size=(96, 64))
    sides = {(source, split) for source, _, split in splits(flags)}
    assert (len(sides), sum(x == "val" for _, x in sides)) == (videos, share * videos)
    assert ("val: images/val" in Path("new/data.yaml").read_text()) == bool(share)


def test_a_lone_video_is_cut_once():
    write_clip("a.mp4", 20)
    write_records("out/a.mp4.jsonl", [[]] * 20, size=(96, 64))
    assert [x[2] for x in splits()] == ["train"] * 16 + ["val"] * 4


@pytest.mark.parametrize(
    "name", ["20270102_1{}000{}.png", "frame_{}{}.png"], ids=["bursts", "series"]
)
def test_neighbouring_photos_go_to_one_side_of_the_split(name):
    for path in (name.format(group, number) for group in range(5) for number in range(3)):
        save(path)
        write_records(f"out/{path}.jsonl", [[]], None, size=(96, 64))
    sides = [x[2] for x in splits()]
    assert sorted(sides[x : x + 3] for x in range(0, 15, 3)) == [["train"] * 3] * 4 + [["val"] * 3]


@pytest.mark.parametrize("flags", ["--format yolo --dataset", "--format coco --dataset", "--draw"])
def test_a_cameras_results_are_refused_where_pictures_are_needed(flags):
    write_records("out/door.live/20270102T104400.120Z.jsonl", [[box(0, 0)]], source="rtsp://door/1")
    Path("out/door.live/.fastdet-feed").touch()
    said = fastdet(f"convert out --out new {flags}", status=2).stderr
    assert "a camera or a pipe leaves no file to take pictures from. Record the video" in said
    assert ("Saved" in said, Path("new").exists()) == (False, False)
