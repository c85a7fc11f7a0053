"""What a job stores of its model."""

import hashlib

import fastdet
from fastdet import catalogue
from fastdet.jobs.settings import settings_of
from fastdet.media.choice import FrameChoice
from fastdet.options import DetectOptions
from fastdet.store.ledger import digest_of
from tests.models.builders import HEADER
from tests.models.ssd_builders import save, ssd_state


def stored(*files, **arguments):
    model = fastdet.load(*files, device="cpu", **arguments).model
    return settings_of(model, {"precision": "fp32", **arguments}, DetectOptions(), FrameChoice())


def first_release(*contents, bgr=False):
    return digest_of([[hashlib.sha256(x).hexdigest() for x in contents], (), bgr])


def test_a_checkpoint_that_was_once_read_as_rgb_does_not_resume(tmp_path):
    save(ssd_state("amdegroot"), path := tmp_path / "mine.pth")
    content = path.read_bytes()
    assert stored(path)["model"] == first_release(content)
    published = path.rename(tmp_path / "ssd_300_VOC0712.pth")
    assert stored(published)["model"] == first_release(content, bgr=True) != first_release(content)


def test_the_built_in_anchors_are_part_of_the_model(tmp_path):
    cfg = (catalogue.FOLDER / "yolov3-tiny.cfg").read_bytes()
    weights = HEADER + b"\1" * (35_434_956 - len(HEADER))
    (path := tmp_path / "tiny.weights").write_bytes(weights)
    settings = stored("yolov3-tiny", path)
    assert settings["model"] == first_release(cfg, weights)
    assert not {"layout", "bgr"} & set(settings)
