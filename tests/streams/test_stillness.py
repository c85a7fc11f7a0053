"""Which frames of a noisy, compressed camera go through the network."""

import cv2
import numpy as np
import pytest
import torch

import fastdet
from fastdet.media.images import Picture, as_picture
from fastdet.streams import stillness
from fastdet.streams.stillness import StillFrames
from tests.cli.commands import counting_frames
from tests.media.clips import box_of, read, write_clip
from tests.models.builders import squares

pytestmark = pytest.mark.usefixtures("workplace")
SIZE, COUNT = (240, 320), 40
FORCED = {0, 20}  # At ten frames a second.


def detected(change, noise=4, crf=23, size=SIZE, layout="yuv420p"):
    """The frames that are not still, where `change(picture, index)` alters each in place."""
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.uniform(70, 170, (30, 40, 3)).astype(np.float32), size[::-1])
    grain = noise * rng.standard_normal((size[0] + COUNT * 7, size[1], 1), np.float32)

    def frames():
        for index in range(COUNT):
            change(picture := scene.copy(), index)
            yield (picture + grain[7 * index :][: size[0]]).clip(0, 255).astype(np.uint8)

    options = {"crf": str(crf), "g": "7", "preset": "veryfast"}
    decoded, _ = read(write_clip("camera.mkv", frames(), layout=layout, options=options))
    judge = StillFrames()
    return {x.index for x in decoded if not judge.is_still(x.pixels(), x.time)}


@pytest.mark.parametrize(("noise", "crf"), [(0, 23), (3, 18), (4, 28), (10, 23)])
def test_noise_and_keyframes_leave_only_the_run_in_each_window(noise, crf):
    assert detected(lambda *_: None, noise, crf) == FORCED


@pytest.mark.parametrize(
    ("size", "side", "layout"),
    [(SIZE, 6, "yuv420p"), ((239, 321), 6, "yuv444p"), ((160, 1920), 12, "yuv420p")],
)
def test_no_frame_of_a_small_objects_visits_is_missed(size, side, layout):
    def visit(picture, index):
        if 5 <= index < 15 or index == 30:
            picture[101 : 101 + 2 * side, 5 * index : 5 * index + side] -= 60

    found, needed = detected(visit, size=size, layout=layout), FORCED | {*range(5, 16), 30, 31}
    assert needed <= found
    assert len(found - needed) <= 2  # The encoder leaves a trace of the object for a while.


@pytest.mark.parametrize("edge", [np.s_[-3:, 40:80], np.s_[40:80, -3:]], ids=["bottom", "right"])
@pytest.mark.parametrize("layout", ["yuv420p", "yuv444p"])
def test_an_object_beyond_the_last_whole_cell_is_seen(edge, layout):
    def visit(picture, index):
        picture[edge] += 80 * (index >= 9)

    assert detected(visit, size=(126, 1030), layout=layout) == FORCED | {9}


@pytest.mark.parametrize("kind", ["floats", "bytes", "grey"])
def test_changes_are_seen_in_any_kind_of_image(device, kind):
    images = [
        torch.from_numpy(squares(red=[(16 * (x // 3), 0)])).permute(2, 0, 1) for x in range(9)
    ]
    images = [{"floats": x / 255, "bytes": x, "grey": x[2:]}[kind].to(device) for x in images]
    judge = StillFrames()
    assert [judge.is_still(as_picture(x, "rgb"), 0) for x in images] == [False, True, True] * 3


def test_an_object_that_differs_only_in_colour_is_seen():
    def visit(picture, index):
        picture[50:62, 50:62] += np.float32([0, -30, 59]) * (index >= 9)

    assert detected(visit) == FORCED | {9}


@pytest.mark.parametrize("lit", [np.s_[:], np.s_[:40, :40]], ids=["all", "a corner"])
def test_a_change_of_light_is_seen(lit):
    def lamp(picture, index):
        picture[lit] += 7 * (index >= 9)

    assert FORCED | {9} <= detected(lamp) <= FORCED | {9, 10, 14}


@pytest.mark.parametrize("what", ["light", "object"])
def test_drift_too_slow_to_see_between_neighbours_adds_up(what):
    def drift(picture, index):
        if what == "light":
            picture += 0.6 * index
        else:  # A tenth of a pixel in each frame.
            picture[80:120] -= (
                70 * np.clip(10 - abs(np.arange(320) - 90 - index / 10), 0, 1)[:, None]
            )

    assert 2 <= np.diff(sorted({*detected(drift), COUNT})).max() <= 12


@pytest.mark.parametrize("seed", range(5))
def test_verdicts_are_the_same_from_any_detected_frame_and_without_the_shortcut(seed, monkeypatch):
    rng, picture, frames = np.random.default_rng(seed), np.full((45, 50, 3), 128, np.uint8), []
    for index in range(80):
        picture, (y, x) = picture.copy(), rng.integers(45, size=2)
        picture[y : y + 5, x : x + 5] = 128 + rng.integers(-40, 40) * rng.integers(2)
        frames.append((Picture(picture[: 45 if index < 70 else 9], "bgr"), index / 10))

    def verdicts(start):
        judge = StillFrames()
        return [judge.is_still(*frame) for frame in frames[start:]]

    whole = verdicts(0)
    assert 10 < sum(whole) < 70
    assert all(verdicts(start) == whole[start:] for start in range(80) if not whole[start])
    monkeypatch.setattr(stillness._Cells, "band", lambda *_: np.zeros((1, 1), np.uint8))
    assert verdicts(0) == whole


def test_a_picture_smaller_than_a_cell_is_always_detected():
    judge, picture = StillFrames(), Picture(np.zeros((2, 30, 3), np.uint8), "bgr")
    assert [judge.is_still(picture, 0), judge.is_still(picture, 0.1)] == [False, False]


@pytest.mark.parametrize("batch_size", [1, 5])
def test_still_frames_have_their_own_copy_of_the_earlier_detections(batch_size):
    paths = [
        write_clip(f"{first}.mp4", [squares(red=[box_of(first + x // 15)[:2]]) for x in range(45)])
        for first in (0, 7)
    ]
    detector, detected = fastdet.load("squares.cfg", precision="fp32"), []
    with counting_frames() as staged:
        for frame in detector.video(paths, skip_still=True, batch_size=batch_size, workers=2):
            expected = box_of(int(frame.source.stem) + frame.index // 15)
            assert frame.detections.boxes.round().tolist() == [expected]
            assert frame.image.shape == (64, 96, 3)
            frame.detections.boxes[:] = 0
            detected += [frame.index] * (not frame.still)
    assert sorted(detected) == sorted([0, 15, 20, 30, 40] * 2)
    assert len(staged) == 10
    assert not any(frame.still for frame in detector.video(paths))
