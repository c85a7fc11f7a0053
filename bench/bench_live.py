"""The delay from a camera frame's decoding to its result, on a real RTSP server.

FASTDET_OVERLOAD_SECONDS sets how long the overloaded camera runs.
"""

import os
import time
from functools import partial

import numpy as np
import psutil

import fastdet
from bench.inputs import TRAINED
from bench.videos import street_frames
from tests.streams.cameras import RtspCamera, needs_mediamtx

pytestmark = needs_mediamtx
SECONDS = float(os.environ.get("FASTDET_OVERLOAD_SECONDS", 15))
SIZE = 736  # Slow enough on a CPU for a camera to outrun it.


def watched(folder, load, seconds):
    """One inference's milliseconds, and each result's delay and memory, from a camera whose rate
    is `load` times the model's.
    """
    picture = next(street_frames(1)).reformat(640, 360).to_ndarray(format="bgr24")
    detector, stamps = fastdet.load(TRAINED, size=SIZE), []
    for _ in range(20):
        detector(picture)
        stamps.append(time.perf_counter())
    inference, memory = float(np.median(np.diff(stamps))), psutil.Process().memory_info
    with RtspCamera(folder, picture, min(200, round(load / inference))) as camera:
        frames = detector.video(camera.url, end=seconds + 3)
        rows = [(1000 * (time.time() - x.time), memory().rss / 2**20) for x in frames]
    return 1000 * inference, np.array(rows[20:])


def test_a_model_that_keeps_up(note, tmp_path):
    inference, rows = watched(tmp_path, 0.4, 6)
    entry = partial(note, "delay of a camera's frames, in ms", "the model keeps up")
    entry("median", np.median(rows[:, 0]))
    entry("95th percentile", np.percentile(rows[:, 0], 95))
    entry("one inference", inference)


def test_twice_the_models_capacity(note, tmp_path):
    tenths = np.array_split(watched(tmp_path, 2, SECONDS)[1], 10)
    for name, rows in ("first tenth", tenths[0]), ("last tenth", tenths[-1]):
        table = f"a camera at twice the model's capacity for {SECONDS:g} s"
        note(table, "median delay, in ms", name, np.median(rows[:, 0]))
        note(table, "peak memory, in MiB", name, rows[:, 1].max())
