"""The work of `fastdet detect` on cameras and pipes."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from fastdet.cli.console import Reporter, print_result
from fastdet.cli.run import Request
from fastdet.cli.summary import summary
from fastdet.jobs.drawn import draw_record
from fastdet.jobs.formats import as_text
from fastdet.jobs.interrupts import deferred_signals, stop_if_interrupted
from fastdet.jobs.records import Record, RecordCounts, make_records
from fastdet.jobs.rolling import RollingFiles, feed_folder
from fastdet.jobs.sources import SourceError
from fastdet.jobs.tally import Tally
from fastdet.loading import load
from fastdet.streams.feeds import open_feeds
from fastdet.streams.video_frames import VideoFrame, watch
from fastdet.wording import counted
from fastdet_kernels.errors import FastdetError


def run_live(request: Request, reporter: Reporter) -> None:
    _check(request)
    feeds = open_feeds(request.sources, request.choice, reporter.say)
    detector = load(**request.model, device=request.devices[0])
    predictor = detector.predictor(request.options_for(detector), request.batch_size)
    tally, files = Tally(videos=len(feeds)), dict[Path | str, RollingFiles]()
    first_frames: dict[Path | str, int] = {}

    def failed(source: Path | str, message: str) -> None:
        reporter.fail(SourceError(message, source))

    def records(frames: Iterator[VideoFrame | None]) -> Iterator[Record]:
        for frame in frames:
            stop_if_interrupted()
            for each in files.values():
                each.roll_if_due()
            if frame is None:
                continue
            index = frame.index + first_frames.get(frame.source, 0)
            (record,) = make_records([(str(frame.source), index, frame.time, frame.detections)])
            if frame.still:
                record["still"] = True
            if files:
                drawn = (
                    draw_record(record, detector.names, frame.image, request.labels)
                    if request.draw
                    else None
                )
                files[frame.source].write(record, drawn)
            tally.count(RecordCounts.of(record), predictor)
            reporter.update(tally.frames, None, counted(tally.objects, "object"))
            yield record

    with deferred_signals(may_insist=True), ExitStack() as stack:
        for feed in feeds if request.out else ():
            # A pipe's video has an end, so it stays in one file.
            seconds = request.roll if feed.is_camera else math.inf
            folder = feed_folder(request.out or Path(), feed.name)
            files[feed.name] = stack.enter_context(RollingFiles(folder, seconds).open())
            first_frames[feed.name] = files[feed.name].next_frame * feed.is_camera
        started = time.perf_counter()
        try:
            with (
                reporter.progress(None),
                closing(watch(predictor, feeds, request.skip_still, failed)) as frames,
            ):
                if files:
                    deque(records(frames), maxlen=0)
                else:
                    for text in as_text(
                        records(frames), request.format, detector.names, request.skip_still
                    ):
                        print_result(text)
        finally:  # Ctrl-C is how a camera's job usually ends.
            tally.dropped = sum(feed.dropped for feed in feeds)
            reporter.say(
                summary(tally, time.perf_counter() - started, request.out, reporter.failed)
            )


def _check(request: Request) -> None:
    if request.is_shared:
        raise FastdetError("cameras and pipes run on one device. Start a job for each device")
    if request.draw and not request.out:
        raise FastdetError("--draw needs --out, for cameras and pipes")
    if request.format not in (("jsonl",) if request.out else ("table", "jsonl", "csv")):
        raise FastdetError(
            "cameras and pipes print a table, jsonl or csv, and save jsonl. "
            "`fastdet convert` makes other formats of what is saved"
        )
