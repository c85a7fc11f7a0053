import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from fastdet.cli import app
from tests.evaluation.datasets import write_coco, write_text, write_voc
from tests.models.builders import squares, write_square_finder
from tests.models.ssd_builders import save, ssd_state


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_square_finder(tmp_path)
    write_voc(tmp_path, "VOC2007", "test")


def run(arguments, status=0):
    result = CliRunner().invoke(app, shlex.split(arguments), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_the_report_names_the_protocol_and_thresholds():
    result = run("eval --model squares.cfg --data VOCdevkit --out results")
    assert result.stdout.replace(os.sep, "/").splitlines() == [
        "class    objects   11-point  all-point",
        "blue           1     100.00     100.00",
        "red            4      72.73      75.00",
        "mean           5      86.36      87.50",
        "",
        "At a score above 0.25 and an IoU of 0.5:",
        "class       true      false     missed  precision     recall         F1  best conf",
        "blue           1          1          0       50.0      100.0       66.7       0.48",
        "red            3          0          1      100.0       75.0       85.7       0.48",
        "all            4          1          1       80.0       80.0       80.0       0.48",
        "The best F1, 80.0, is at --conf 0.48",
        "",
        "PASCAL VOC 11-point mAP at IoU 0.5: 86.36",
        "Score above 0.005, NMS at 0.45",
        "Images: 5, from VOCdevkit/VOC2007/ImageSets/Main/test.txt",
    ]
    assert metrics("results")["map_all_points"] == 0.875


def test_the_report_says_when_tiles_would_help():
    cv2.imwrite("big.png", squares(512, 768, red=[(128, 256)], side=128))
    labels = {
        "images": [{"id": 0, "file_name": "big.png"}],
        "categories": [{"id": 0, "name": "red"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 0, "bbox": [128, 256, 128, 128]}],
    }
    write_text(Path("big.json"), json.dumps(labels))
    command = "eval --model squares.cfg --data big.json --images ."
    assert "1 picture shrunk more than 6 times, so try --tile" in run(command).stdout
    assert "--tile" not in run(f"{command} --tile 256").stdout


def test_images_in_another_folder(tmp_path):
    data = write_coco(tmp_path).relative_to(tmp_path).as_posix()
    Path("coco/val2017").rename("elsewhere")
    assert "Name the images' folder" in run(f"eval --model squares.cfg --data {data}", 1).stderr
    assert "87.62" in run(f"eval --model squares.cfg --data {data} --images elsewhere").stdout


def test_thermal_images_need_their_range():
    for path in Path("VOCdevkit/VOC2007/JPEGImages").iterdir():
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
        path.write_bytes(cv2.imencode(".png", 7000 + 4 * pixels.astype(np.uint16))[1])
    command = "eval --model squares.cfg --data VOCdevkit"
    assert "--range" in run(command, 1).stderr
    assert "86.36" in run(f"{command} --range 7000,8020").stdout


def test_the_flags_of_lufficcs_script(monkeypatch):
    monkeypatch.setenv("VOC_ROOT", "VOCdevkit")
    monkeypatch.setenv("LOCAL_RANK", "0")
    write_text(Path("VOCdevkit/VOC2007/ImageSets/Main/test.txt"), "a")
    write_text(Path("own.yaml"), 'MODEL:\n  NUM_CLASSES: 3\nDATASETS:\n  TEST: ("voc_2007_test", )')
    write_text(Path("own.names"), "red\nblue")
    save(ssd_state("old", scores=3), "ssd.pth")
    command = "eval --config-file own.yaml --weights ssd.pth --local_rank=0"
    run(command)
    defaults = {"metric": "voc07", "conf": 0.01, "iou": 0.45, "max_det": 100}
    assert defaults.items() <= metrics("eval_results/voc_2007_test").items()
    overrides = "TEST.NMS_THRESHOLD 0.3 TEST.MAX_PER_IMAGE -1 MODEL.DEVICE cpu"
    run(f"{command} --output_dir there {overrides}")
    assert {"iou": 0.3, "max_det": None}.items() <= metrics("there/voc_2007_test").items()
    assert "Set COCO_ROOT" in run(f"{command} DATASETS.TEST coco_2014_minival", 1).stderr


def test_detect_takes_ssd_settings():
    save(ssd_state(scores=3), "ssd.pth")
    command = "detect VOCdevkit/VOC2007/JPEGImages/a.png --model ssd300_voc0712 --weights ssd.pth"
    assert "NUM_CLASSES to be 3" in run(command, 2).stderr
    assert "2 found" in run(f"{command} --set MODEL.NUM_CLASSES=3 --bgr --max-det 2").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data VOCdevkit", "--model"),
        ("--model squares.cfg", "--data"),
        ("--model squares.cfg --data VOCdevkit --cnof 0.5", "--cnof"),
        ("--model squares.cfg --data VOCdevkit --classes green", "classes: expected"),
        ("--model squares.cfg --data VOCdevkit --range 9,1", "range: expected"),
        ("--model squares.cfg --data VOCdevkit --out squares.cfg", "squares.cfg"),
    ],
)
def test_a_wrong_call(arguments, message):
    assert message in run(f"eval {arguments}", 2).stderr


def two_ranks(arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [
        sys.executable,
        *f"{launcher} -m fastdet eval --model squares.cfg {arguments}".split(),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | loopback
    )


@pytest.mark.gpu
def test_two_ranks_give_the_metrics_of_one_and_print_them_once():
    write_text(Path("VOCdevkit/VOC2007/ImageSets/Main/test.txt"), "d\né\na\nc\nb.1")
    alone = run("eval --model squares.cfg --data VOCdevkit --out one")
    together = two_ranks("--data VOCdevkit --out two")
    assert together.returncode == 0, together.stderr
    assert together.stdout.count(alone.stdout) == together.stderr.count("Saved in") == 1
    assert metrics("two") == metrics("one")
    assert Path("two/detections.json").read_text() == Path("one/detections.json").read_text()


def test_a_fault_on_one_rank_stops_both():
    Path("VOCdevkit/VOC2007/JPEGImages/é.png").write_text("damaged")
    result = two_ranks("--data VOCdevkit --out two")
    assert result.returncode != 0
    assert "png: the file is damaged" in result.stderr
    assert not Path("two/metrics.json").exists()
