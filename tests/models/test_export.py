import json

import cv2
import numpy as np
import onnx
import pytest
import torch
from typer.testing import CliRunner

import fastdet
from fastdet.cli import app
from fastdet.models.export import export_onnx
from fastdet.models.onnx.runtime import onnx_runtime
from tests.models.builders import SMALL, write_model
from tests.models.ssd_builders import ssd_state
from tests.ops.inputs import seeded

TRUNK = SMALL.partition("[yolo]")[0]
KINDS = {
    "yolo": SMALL.replace("[net]", "[net]\nletter_box=1") + "scale_x_y=1.2\nnms_kind=diounms",
    "new_coords": SMALL + "new_coords=1\nscale_x_y=2",
    "region": TRUNK + "[region]\nclasses=2\nnum=2\nsoftmax=1\nanchors=1,2,3,1",
    "gaussian": SMALL.replace("yolo", "Gaussian_yolo").replace("=14", "=22")
    + "yolo_point=left_top",
}


def check_export(model, folder, batches=(1, 3)):
    out = folder / "model.onnx"
    result = CliRunner().invoke(
        app, ["export", "--model", str(model), "--out", str(out)], catch_exceptions=False
    )
    assert (result.exit_code, result.output) == (0, f"Saved {out}\n")
    detector = fastdet.load(model, device="cpu")
    session = onnx_runtime().InferenceSession(out)
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == list(detector.names)
    for count in batches:
        batch = torch.rand(count, 3, *detector.size, generator=seeded(count))
        net = cv2.dnn.readNet(str(out))
        net.setInput(batch.numpy())
        for rows in session.run(["predictions"], {"images": batch.numpy()})[0], net.forward():
            torch.testing.assert_close(
                torch.from_numpy(rows), detector.decode(batch), rtol=1e-3, atol=1e-3
            )
    check_loads_again(out, detector)


def check_loads_again(path, detector):
    exported = fastdet.load(path, device="cpu")
    assert (exported.names, exported.size) == (detector.names, detector.size)
    assert exported.model.evaluation.conf == detector.model.evaluation.conf
    image = torch.randint(256, (3, 50, 31), generator=seeded(0), dtype=torch.uint8)
    expected, found = (x(image, conf=0.001, iou=0.3, max_det=10) for x in (detector, exported))
    assert found.labels == expected.labels != []
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_head(tmp_path, kind):
    check_export(write_model(tmp_path, KINDS[kind]), tmp_path)


def test_an_export_of_the_first_release_loads(tmp_path):
    detector, path = fastdet.load(write_model(tmp_path), device="cpu"), tmp_path / "old.onnx"
    export_onnx(detector.model, path)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": '["0", "1"]', "letterbox": "false"})
    onnx.save(model, path)
    check_loads_again(path, detector)


def test_a_trained_model(shared, tmp_path):
    check_export(shared / "data/models/yolo-fastest-1.1.cfg", tmp_path)


def test_ssd(tmp_path):
    torch.save(ssd_state(), tmp_path / "ssd.pth")
    check_export(tmp_path / "ssd.pth", tmp_path, batches=[1])


def test_nothing_is_replaced_unasked(workplace, tmp_path):
    (tmp_path / "squares.onnx").write_text("mine")
    for more, message in ([], "this exists"), (["--out", "squares.weights"], "is an input"):
        result = CliRunner().invoke(app, ["export", "--model", "squares.cfg", *more])
        assert (result.exit_code, message in result.output) == (2, True)


def test_a_data_file_gives_the_names(tmp_path, monkeypatch):
    exported = []
    monkeypatch.setattr("fastdet.models.export.export_onnx", lambda x, _: exported.append(x.names))
    (tmp_path / "pets.txt").write_text("cat\ndog\n")
    (data := tmp_path / "obj.data").write_text("names = pets.txt\n")
    command = ["export", "--model", str(write_model(tmp_path, SMALL)), "--data", str(data)]
    assert CliRunner().invoke(app, command).exit_code == 0
    assert CliRunner().invoke(app, [*command, "--names", "coco"]).exit_code == 2
    assert exported == [("cat", "dog")]
