import pytest
import torch

import fastdet
from bench.checks import share_matched
from bench.peers import pytorch
from tests.models.builders import squares, write_square_finder


def test_the_pytorch_peers_find_the_same_without_our_convolution(tmp_path, monkeypatch):
    detector = fastdet.load(write_square_finder(tmp_path), device="cpu")
    images = [squares(red=[(16, 16)])]
    (expected,) = detector(images)
    monkeypatch.setattr("fastdet.graph.nodes.convolve", None)
    usual = pytorch.usual(detector.model, detector.device)
    for peer in usual, pytorch.best(detector, 1, "by batch"):
        assert peer(images)[0][:, 4].tolist() == pytest.approx(expected.scores.tolist(), abs=1e-4)
    assert len(expected) == 1
    with pytest.raises(TypeError):  # The model's own network is as it was.
        detector.model.network(torch.zeros(1, 3, *detector.size))


@pytest.mark.parametrize(
    ("change", "share"),
    [({}, 1), ({"class_id": 1}, 0), ({"score": 0.7}, 0), ({"box": [3, 0, 13, 10]}, 0)],
)
def test_a_detection_matches_only_its_like(change, share):
    found = {"box": [0, 0, 10, 10], "score": 0.8, "class_id": 0}
    marginal = found | {"score": 0.26}
    runs = [{"detections": [found, marginal]}], [{"detections": [found | change]}]
    assert share_matched(*runs, 0.25, 0.03, 0.9) == share
    assert share_matched(runs[0], [{"detections": []}], 0.25, 0.03, 0.9) == 0
