"""Agreement with answers recorded from Darknet itself."""

import json
import runpy

import cv2
import numpy as np
import pytest
import torch

import fastdet
from fastdet import FastdetError, catalogue
from fastdet.models.darknet import darknet_graph, read_architecture
from fastdet.models.darknet.weights import stored_convolutions
from tests.paths import SHARED

BUILT_IN = ["yolov3", "yolov3-tiny", "yolov4", "yolov4-tiny"]
# The published yolov3-tiny needs other anchors than those of the stock cfg.
AS_IN_STOCK = set(BUILT_IN) - {"yolov3-tiny"}


def stems(pattern):
    return sorted(path.stem for path in SHARED.glob(pattern)) or ["absent"]


@pytest.mark.parametrize("name", stems("oracle/darknet/*.npz"))
def test_stock_networks_on_seeded_weights(shared, tmp_path, name):
    seeded = runpy.run_path(shared / "oracle/seeded.py")
    path, weights = shared / f"oracle/darknet/{name}.npz", tmp_path / "seeded.weights"
    seeded["write_darknet_weights"](path, weights)
    with np.load(path) as data:
        recording = dict(data)
    channels, height, width = recording["input_shape"].tolist()
    batch = torch.from_numpy(seeded["seeded_input"](channels, height, width))[None]
    for model in [shared / f"data/cfg/{name}.cfg", *{name} & AS_IN_STOCK]:
        detector = fastdet.load(model, weights, precision="fp32")
        rows = detector.decode(batch)[0].cpu().numpy()
        assert len(rows) == recording["total_rows"]
        rows = rows[recording["rows"]]
        rows[:, :4] /= [width, height, width, height]
        rows[:, 5:] *= rows[:, 4:5]
        np.testing.assert_allclose(rows, recording["values"], rtol=1e-3, atol=1e-3)
    weights.unlink()


def assert_same_detections(found, recorded, size):
    expected = np.array(recorded).reshape(-1, 6)
    expected[:, :4] = expected[:, :4].clip(0, [size[1], size[0]] * 2)
    actual = np.column_stack([found.boxes, found.scores, found.class_ids])
    close = (abs(actual[:, None] - expected[None]) <= [0.5] * 4 + [0.002, 0]).all(2)
    # A score this close to the threshold may fall on either side.
    assert ((close.sum(1) == 1) | (actual[:, 4] < 0.252)).all()
    assert ((close.sum(0) == 1) | (expected[:, 4] < 0.252)).all()


@pytest.mark.parametrize("name", stems("oracle/detections/*.json"))
def test_trained_models_on_photos(shared, backend, device, name):
    recorded = json.loads((shared / f"oracle/detections/{name}.json").read_text())
    cfg = shared / f"data/models/{name}.cfg"
    detector = fastdet.load(cfg, device=device, precision="fp32", backend=backend)
    paths = [shared / "data/images" / image for image in recorded]
    assert sum(map(len, recorded.values())) > 10
    for path, found in zip(paths, detector(paths), strict=True):
        assert_same_detections(found, recorded[path.name], cv2.imread(path).shape)


@pytest.mark.gpu
def test_the_default_device_and_precision_find_the_dog(shared):
    detector = fastdet.load(shared / "data/models/yolo-fastest-1.1-xl.cfg")
    found = detector(shared / "data/images/dog.jpg", conf=0.5)
    assert found.labels == ["dog", "bicycle", "car"]


REFUSED = {
    "darknet19": r"\[softmax\]: .* classifier",
    "tiny-yolo_xnor": "xnor=1",
    "yolo9000": "tree=",
    "yolov3-tiny_occlusion_track": r"\[crnn\]",
    "yolov3-tiny_xnor": "xnor=1",
    "yolov4-tiny_contrastive": r"\[contrastive\]",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", sorted(set(stems("data/cfg/*.cfg")) - set(REFUSED)))
def test_every_stock_detector_runs(shared, name):
    architecture = read_architecture(shared / f"data/cfg/{name}.cfg")
    with torch.device("meta"):
        weights = {
            index: (torch.empty(layer.kernel_shape), torch.empty(layer.kernel_shape[0]))
            for index, layer in stored_convolutions(architecture).items()
        }
        heads = darknet_graph(architecture, weights)(torch.empty(1, 3, *architecture.input.size))
    spec = architecture.spec
    assert [head.shape[1] for head in heads] == [len(h.anchors) * spec.fields for h in spec.heads]


@pytest.mark.parametrize("name", REFUSED)
def test_the_other_stock_files_are_refused_by_line(shared, name):
    with pytest.raises(FastdetError, match=rf"{name}.cfg, line \d+, .*{REFUSED[name]}"):
        fastdet.load(shared / f"data/cfg/{name}.cfg")


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_networks_equal_the_stock_ones(shared, tmp_path, name):
    text = (shared / f"data/cfg/{name}.cfg").read_text()
    if name not in AS_IN_STOCK:
        text = text.replace("mask = 0,1,2", "mask = 1,2,3")
    (tmp_path / f"{name}.cfg").write_text(text)
    ours, stock = (read_architecture(x / f"{name}.cfg") for x in (catalogue.FOLDER, tmp_path))
    assert (ours.input, ours.spec) == (stock.input, stock.spec)
    assert [(x.operation, x.sources) for x in ours.layers] == [
        (x.operation, x.sources) for x in stock.layers
    ]
