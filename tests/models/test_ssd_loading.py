import argparse
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import fastdet
from fastdet import FastdetError, catalogue
from fastdet.graph.nodes import Normalise
from fastdet.models.ssd.checkpoint import read_checkpoint
from fastdet.models.ssd.config import read_config, read_overrides
from tests.models.builders import squares
from tests.models.ssd_builders import LAYOUTS, save, ssd_state


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "ssd.pth"
    for file in tmp_path.iterdir():
        file.unlink()  # Whole checkpoints are 100 MB.


def weights_of(detector):
    fields = (x for node, _ in detector.model.network.steps.values() for x in vars(node).values())
    return [x for x in fields if isinstance(x, torch.Tensor)]


def first_prior(detector):
    return round(float(detector.model.spec.priors[0, 2]) * detector.size[0], 2)


def test_every_layout_and_wrapping_gives_the_same_weights(path, monkeypatch):
    torch.save(ssd_state(), path)
    expected = weights_of(fastdet.load(path))
    parallel = {f"module.{key}": x for key, x in ssd_state("old").items()}
    for content in ssd_state("amdegroot"), {"model": parallel, "optimizer": {"state": {}}}:
        torch.save(content, path)
        torch.testing.assert_close(weights_of(fastdet.load(path)), expected, rtol=0, atol=0)
    safetensors.torch.save_file(parallel, other := path.with_suffix(".safetensors"))
    torch.testing.assert_close(weights_of(fastdet.load(other)), expected, rtol=0, atol=0)

    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    torch.save(ssd_state("old"), path, _use_new_zipfile_serialization=False)
    assert b"cuda:3" in path.read_bytes()[:1000]
    torch.testing.assert_close(weights_of(fastdet.load(path)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layout", "size", "scores", "prior", "fourth_name"),
    [
        ("old", 300, 21, 30, "boat"),
        ("new", 512, 21, 35.84, "boat"),
        ("new", 300, 81, 21, "motorcycle"),
        ("old", 512, 81, 20.48, "motorcycle"),
        ("amdegroot", 300, 21, 30, "boat"),
        ("amdegroot", 300, 201, 21, "3"),
    ],
)
def test_size_classes_and_priors_follow_the_tensors(path, layout, size, scores, prior, fourth_name):
    detector = fastdet.load(save(ssd_state(layout, size, scores), path))
    assert (detector.size, len(detector.names)) == ((size, size), scores - 1)
    assert (first_prior(detector), detector.names[3]) == (prior, fourth_name)


@pytest.mark.parametrize(("layout", "size", "scores"), [("new", 300, 2), ("amdegroot", 512, 21)])
def test_priors_are_not_guessed(path, layout, size, scores):
    save(ssd_state(layout, size, scores), path)
    with pytest.raises(FastdetError, match=f"SSD{size} with {scores - 1} classes.*YAML config"):
        fastdet.load(path)
    detector = fastdet.load(
        f"ssd{size}_voc0712", path, overrides=["MODEL.NUM_CLASSES", str(scores)]
    )
    assert len(detector.names) == scores - 1


def test_files_beside_each_other_are_found(path):
    save(ssd_state(scores=3), path)
    sizes = "MIN_SIZES: (15, 60, 111, 162, 213, 264)"
    path.with_suffix(".yml").write_text(f"MODEL:\n  NUM_CLASSES: 3\n  PRIORS:\n    {sizes}")
    path.with_suffix(".names").write_text("__background__\ncar\nvan\n")
    for model in path, path.with_suffix(".yml"):
        detector = fastdet.load(model)
        assert (detector.names, first_prior(detector)) == (("car", "van"), 15)


def test_someone_elses_twenty_classes_do_not_get_voc_names(path):
    detector = fastdet.load(save(ssd_state(), path), overrides={"DATASETS.TEST": "fruit_val"})
    assert detector.names[0] == "0"


@pytest.mark.parametrize(
    ("layout", "name", "bgr", "reversed_"),
    [
        *((layout, "ssd", bgr, bgr) for layout in LAYOUTS for bgr in (False, True)),
        ("amdegroot", "ssd_300_VOC0712", False, True),
        ("amdegroot", "ssd_300_VOC0712 (1)", True, True),
        ("amdegroot", "ssd300_mAP_77.43_v2", False, False),
        ("old", "ssd_300_VOC0712", False, False),
    ],
)
def test_channel_order_and_means(path, monkeypatch, layout, name, bgr, reversed_):
    path = path.with_stem(name)
    state = {key: x.flatten()[:1].clone().expand(x.shape) for key, x in ssd_state(layout).items()}
    first = next(key for key in state if key.endswith("vgg.0.weight"))
    state[first], state[first.replace("weight", "bias")] = torch.zeros(64, 3, 3, 3), torch.zeros(64)
    state[first][:3, :, 1, 1] = torch.eye(3)
    torch.save(state, path)

    def stop_after_one(x, kernel, bias, *_):
        raise InterruptedError(torch.conv2d(x, kernel, bias)[0, :3, 0, 0].round().tolist())

    monkeypatch.setattr("fastdet.graph.nodes.convolve", stop_after_one)
    monkeypatch.setattr("fastdet.backends.runner_for", lambda *_: "PyTorch")
    with pytest.raises(InterruptedError) as seen:
        fastdet.load(path, bgr=bgr, device="cpu")(squares(red=[(0, 0)]))
    assert seen.value.args[0] == [255 - 123, -117, -104][:: -1 if reversed_ else 1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ssd.safetensors", r"turn to zeros in vgg\.7\.weight"),
        ("ssd.pth", "ends in zeros"),
        ("old.pth", "zeros"),
    ],
)
def test_a_tail_of_zeros_is_refused(path, name, message):
    path, state = path.with_name(name), {k: x.half() for k, x in ssd_state("old").items()}
    if path.suffix == ".safetensors":
        safetensors.torch.save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=name != "old.pth")
    with path.open("r+b") as file:
        file.seek(-200_000, os.SEEK_END)
        file.write(bytes(200_000))
    with pytest.raises(FastdetError, match=f"{name}: .*{message}.*unfinished download"):
        read_checkpoint(path)


def test_pruned_filters_at_the_end_of_a_file_load(path):
    path, state = (
        path.with_suffix(".safetensors"),
        {k: x.half() for k, x in ssd_state("old").items()},
    )
    state["vgg.7.weight"][40:] = state["vgg.7.bias"][40:] = 0
    safetensors.torch.save_file(state, path)
    assert path.read_bytes().endswith(bytes(200_000))
    assert read_checkpoint(path).origin == "lufficc"


def test_l2_norm_does_not_overflow_in_fp16(path):
    network = fastdet.load(save(ssd_state(), path), device="cpu").model.network
    x = torch.zeros(1, 512, 1, 2, dtype=torch.float16)
    x[0, :4, 0, 0] = 50_000
    [norm] = (node for node, _ in network.steps.values() if isinstance(node, Normalise))
    assert norm.run(x)[0, 0, 0].tolist() == [10, 0]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_checkpoint_cannot_run_code(path, monkeypatch, legacy):
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"model": Payload()}, path, _use_new_zipfile_serialization=not legacy)
    with pytest.raises(FastdetError, match="could run code"):
        fastdet.load(path)
    assert not (path.parent / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(1, 1), r"whole pickled model.*Linear.*torch.save\(model.state_dict\(\)"),
        ({"args": argparse.Namespace()}, "argparse.Namespace"),
        ({"0.weight": torch.ones(1)}, "a backbone without detection heads"),
        ({"features.0.weight": torch.ones(1)}, "a backbone without detection heads"),
        ({"conv1.weight": torch.ones(1)}, "expected a VGG-SSD .* named conv1.weight"),
        ({"loc.0.weight": torch.ones(16)}, "6 levels .* got 1"),
        ({"loc.0.weight": torch.ones(1).expand(2**30)}, "at most 131,072 channels"),
        ([torch.ones(1)], "expected a state dict"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04 cut", "damaged"),
        (np.arange(99).tobytes(), "damaged"),
    ],
    ids=range(13),
)
def test_other_files_are_named_for_what_they_are(path, content, message):
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(FastdetError, match=f"ssd.pth: .*{message}"):
        fastdet.load(path)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("vgg.1.running_mean", torch.ones(64), "also has vgg.1.running_mean"),
        ("extras.3.bias", None, "lacks extras.3.bias"),
        ("conf.2.bias", torch.ones(12), r"conf.2.bias: expected shape \[126\], got \[12\]"),
        ("vgg.0.bias", torch.ones(64).int(), "expected plain floats"),
        ("vgg.0.bias", torch.full((64,), torch.nan), "has NaN"),
    ],
)
def test_a_wrong_tensor_is_named(path, key, tensor, message):
    state = {k: x for k, x in (ssd_state("amdegroot") | {key: tensor}).items() if x is not None}
    with pytest.raises(FastdetError, match=message):
        fastdet.load(save(state, path))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("ssd300_coco_trainval35k", {}, "MODEL.NUM_CLASSES to be 21, got 81"),
        ("ssd512_voc0712.yaml", {}, "levels of MODEL.PRIORS.FEATURE_MAPS to be 6, got 7"),
        ("ssd300_voc0712", {"overrides": {"INPUT.IMAGE_SIZE": 320}}, r"320 to be \(40, 20, 10,"),
        ("ssd300_voc0712", {"overrides": {"MODEL.PRIORS.ASPECT_RATIOS": [[2]] * 6}}, "per cell"),
        ("ssd300_voc0712", {"overrides": ["MODEL.DEVICE", "cuda:99"]}, "device: expected"),
        ("ssd300_voc0712", {"size": 512}, "fix it at 300x300"),
        ("markers", {"bgr": True}, "for SSD models"),
    ],
)
def test_settings_that_do_not_fit_the_tensors_are_refused(path, model, options, message):
    with pytest.raises(FastdetError, match=message):
        fastdet.load(model, save(ssd_state(), path), **options)


def test_a_config_as_people_save_it(tmp_path):
    clean = catalogue.FOLDER / "ssd512_voc0712.yaml"
    text = "\ufeff" + clean.read_text().lower() + "solver:\n  lr: 1e-3\ntest:\n\n"
    (tmp_path / "a.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    assert read_config(tmp_path / "a.yaml") == read_config(clean)


def test_overrides_are_read_as_python_literals():
    words = ["test.confidence_threshold", "1e-3", "DATASETS.TEST", "('a', 'b')", "SOLVER.LR", "1"]
    assert read_overrides([*words, "MODEL.PRIORS.CLIP", "false"]) == {
        "TEST.CONFIDENCE_THRESHOLD": 0.001,
        "DATASETS.TEST": ("a", "b"),
        "MODEL.PRIORS.CLIP": False,
    }
    with pytest.raises(FastdetError, match="KEY VALUE pairs"):
        read_overrides(words[:3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "MODEL:\n  NUM_CLASS: 3",
            "unknown setting 'MODEL.NUM_CLASS'. Did you mean MODEL.NUM_CLASSES",
        ),
        ("MODEL:\n  NUM_CLASSES: many", "NUM_CLASSES: expected a whole number from 1, got 'many'"),
        ("MODEL:\n  BACKBONE:\n    NAME: efficient_net-b3", "only VGG-SSD"),
        ("MODEL:\n\tNUM_CLASSES: 3", "line 2: not valid YAML"),
        ("MODEL: !!python/object/apply:os.mkdir [ran]", "line 1: not valid YAML"),
        ("MODEL: &a\n  MODEL: *a", "unknown setting 'MODEL.MODEL'"),
        ("- a list", "expected lufficc/SSD's settings"),
    ],
)
def test_a_broken_config_is_explained(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(FastdetError, match=f"a.yaml.*{message}"):
        read_config(tmp_path / "a.yaml")
