"""What the video benchmarks share: their H.264 files, decoding alone, and the command."""

import shutil
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import islice

import av
from typer.testing import CliRunner

from bench.inputs import STREET, TRAINED, need_reference_data
from fastdet.cli import app
from fastdet.streams.pipeline import decoder_threads, default_workers


def street_frames(count):
    need_reference_data()
    with av.open(STREET) as source:
        yield from islice(source.decode(video=0), count)


def encode(path, frames, size, fps=10, **options):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"preset": "veryfast", **options})
        codec = stream.codec_context
        (codec.width, codec.height), codec.thread_type = size, "AUTO"
        for index, frame in enumerate(frames):
            # The encoder would otherwise copy the source's choice of keyframes.
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, fps), 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def decode_only(paths):
    workers = min(default_workers(), len(paths))

    def decode(path):
        with av.open(path) as container:
            codec = container.streams.video[0].codec_context
            codec.thread_type, codec.thread_count = "AUTO", decoder_threads(workers)
            deque(container.decode(video=0), maxlen=0)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(decode, paths))


def command(paths, out, *options, model=TRAINED):
    """`fastdet detect` in this process, from the start. Returns what it printed."""
    shutil.rmtree(out, ignore_errors=True)
    words = ["detect", *paths, "--model", model, "--out", out, *options]
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
