"""Jobs on long videos: taking few frames, skipping still ones, and sharing among decoders."""

from functools import partial

import av
import numpy as np
import pytest

import fastdet
from bench.inputs import DEVICE, TRAINED
from bench.models import model_file
from bench.scratch import made_once
from bench.videos import command, decode_only, encode, street_frames
from fastdet.store.records import read_records

FULL_HD, FPS = (1920, 1080), 25
GROUP = 47  # Frames between keyframes: just under 2 s, and out of step with the frames taken.
GROUPS = 160 if DEVICE.type == "cuda" else 32
SECONDS = GROUP * GROUPS // FPS
CAMERA_FRAMES, VISIT = 250, range(110, 135)
NOISE = 3  # Its standard deviation, in levels of 255.
SKIPPING = {"fastdet": ["--skip-still"], "the same job on every frame": []}


def write_repeated(path, frames, times, size=FULL_HD):
    """Repeating the packets of a short clip is much quicker than encoding a long one."""
    clip = path.with_stem("once")
    encode(clip, frames, size, FPS, g=str(GROUP))
    with av.open(clip) as first, av.open(path, "w") as long:
        stream = long.add_stream_from_template(first.streams[0])
        duration = first.streams[0].duration
        for turn in range(times):
            with av.open(clip) as source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.pts += turn * duration
                    packet.dts += turn * duration
                    packet.stream = stream
                    long.mux(packet)


@pytest.mark.parametrize("contender", ["fastdet", "decoding every frame"])
def test_one_frame_in_ten_seconds(race, model_folder, contender):
    write = partial(write_repeated, frames=street_frames(GROUP), times=GROUPS)
    path = made_once(model_folder, "long.mp4", write)
    call = partial(decode_only, [path])
    if contender == "fastdet":
        detector = fastdet.load(TRAINED)
        call = lambda: [frame.time for frame in detector.video(path, fps=0.1)]  # noqa: E731
        assert call() == pytest.approx(range(0, SECONDS + 1, 10))
    race("one frame every 10 s", f"{SECONDS} s of 1080p", contender, call, rounds=3)


def noisy_camera(size):
    """A street with a sensor's noise, which a distant person crosses during `VISIT`."""
    street = next(street_frames(1)).reformat(*size).to_ndarray(format="bgr24")
    rng, (width, height) = np.random.default_rng(0), size
    grain = rng.normal(0, NOISE, (2 * height, width, 1)).round().astype(np.int16)
    for index in range(CAMERA_FRAMES):
        picture = street.copy()
        if index in VISIT:
            left, top = width // 2 + 3 * (index - VISIT.start), height // 2
            picture[top : top + height // 40, left : left + height // 100] //= 2
        noisy = picture + grain[rng.integers(height) :][:height]
        yield av.VideoFrame.from_ndarray(noisy.clip(0, 255).astype(np.uint8), "bgr24")


def job(race, table, case, contender, path, out, *options, model=TRAINED, rounds=2):
    """Times `fastdet detect` on one video. Returns the records."""
    call = partial(command, [path], out, *options, model=model)
    call("--end", 1)
    race(table, case, contender, call, rounds=rounds, warm=True)
    return list(read_records(out / f"{path.name}.jsonl"))


@pytest.mark.parametrize("contender", [*SKIPPING, "decoding alone"])
@pytest.mark.parametrize("size", [(640, 360), FULL_HD], ids=str)
@pytest.mark.parametrize("name", [TRAINED.stem, "yolov4-tiny"])
def test_still_camera(race, model_folder, tmp_path, name, size, contender):
    write = partial(write_repeated, frames=noisy_camera(size), times=GROUPS // 5, size=size)
    path = made_once(model_folder, f"still-{size[1]}.mp4", write)
    row = "camera that is still nine tenths of the time", f"{name}, {size[1]}p, noisy", contender
    if contender not in SKIPPING:
        return race(*row, partial(decode_only, [path]), rounds=3, warm=True)
    model, options = model_file(name, model_folder), SKIPPING[contender]
    records = job(race, *row, path, tmp_path, *options, model=model, rounds=3 if options else 1)
    assert not any("still" in x for x in records if x["frame"] % CAMERA_FRAMES in VISIT)


@pytest.mark.parametrize("contender", SKIPPING)
def test_busy_camera(race, model_folder, tmp_path, contender):
    write = partial(write_repeated, frames=street_frames(GROUP), times=GROUPS // 4)
    path, options = made_once(model_folder, "busy.mp4", write), SKIPPING[contender]
    records = job(race, "camera that is never still", "1080p", contender, path, tmp_path, *options)
    assert not any("still" in x for x in records)


@pytest.mark.parametrize(("contender", "workers"), [("fastdet", 4), ("one decoder", 1)])
def test_one_long_video(race, model_folder, tmp_path, contender, workers):
    write = partial(write_repeated, frames=noisy_camera(FULL_HD), times=GROUPS // 3)
    path, case = made_once(model_folder, "day.mp4", write), "1080p, --skip-still, four decoders"
    options = "--skip-still", "--workers", workers
    records = job(race, "one long video", case, contender, path, tmp_path, *options, rounds=1)
    assert [x["frame"] for x in records] == list(range(GROUPS // 3 * CAMERA_FRAMES))
