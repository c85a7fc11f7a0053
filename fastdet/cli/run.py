"""The work of `fastdet detect`: setting up the job, and running it in the right place."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastdet.backends import int16_problem
from fastdet.cli import flags
from fastdet.cli.console import Reporter, print_result
from fastdet.cli.summary import so_far, summary
from fastdet.detector import Detector
from fastdet.inference.engine.devices import choose_precision, listed_device
from fastdet.interrupts import deferred_signals
from fastdet.jobs import cluster
from fastdet.jobs.claims import Leftovers, OutputFolder
from fastdet.jobs.devices import run_on_devices
from fastdet.jobs.feed_writer import live_sources
from fastdet.jobs.file_writers import folder_writer
from fastdet.jobs.parts import cut_videos, with_long_videos_cut
from fastdet.jobs.runner import Runner, RunOptions
from fastdet.jobs.settings import as_begun, settings_of
from fastdet.jobs.shares import Job
from fastdet.jobs.sources import JobSource, find_sources, inputs_at_risk
from fastdet.jobs.tally import Tally
from fastdet.jobs.writers import DrawingWriter, MakeWriter, Writer
from fastdet.loading import load
from fastdet.media.choice import FrameChoice
from fastdet.models.names import names_hint
from fastdet.options import DEFAULT_CONF, DEFAULT_IOU, DEFAULT_ROLL, DetectOptions, Format
from fastdet.store.formats import as_text, check_installed, with_file_name
from fastdet.store.ledger import LEDGER
from fastdet.streams.feeds import Feed, is_feed, open_feeds
from fastdet.threads.cores import usable_cores
from fastdet_kernels.errors import FastdetError

_DRAWINGS = Path("fastdet-out")
_INT16_HINT = "--precision int16 runs the model faster"


@dataclass(frozen=True, kw_only=True)
class Request:
    sources: list[str]
    model: dict[str, Any]
    """The arguments of `load`, apart from the device."""
    devices: list[str]
    conf: float | dict[str, float] = DEFAULT_CONF
    iou: float = DEFAULT_IOU
    agnostic: bool = False
    max_det: int | None = None
    classes: list[str] | None = None
    tile: int | None = None
    reduce_jpeg: bool = False
    choice: FrameChoice = field(default_factory=FrameChoice)
    skip_still: bool = False
    ray: str | None = None
    batch_size: int | None = None
    workers: int | None = None
    out: Path | None = None
    format: Format = "jsonl"
    draw: bool = False
    labels: bool = True
    overwrite: bool = False
    roll: float = DEFAULT_ROLL
    pictures: bool = True

    def options_for(self, detector: Detector) -> DetectOptions:
        classes = flags.parse_classes(self.classes, detector.names)
        conf = flags.numbered(self.conf, detector.names)
        return detector.options(
            conf, self.iou, self.max_det, classes, self.tile, self.reduce_jpeg, self.agnostic
        )

    @property
    def is_shared(self) -> bool:
        return bool(self.ray) or len(self.devices) > 1


def run_detection(
    request: Request, reporter: Reporter, detector: Detector | None = None
) -> tuple[int, float]:
    """The images and frames done, and their seconds. A `detector` spares loading the model."""
    feeds = _feeds(request, reporter)
    check_installed(request.format)
    with ExitStack() as stack:
        # Where others do the work, this process only checks the model.
        checking: dict[str, Any] = {"device": "cpu", "backend": "auto"}
        place = checking if request.is_shared else {"device": request.devices[0]}
        detector = detector or load(**request.model | place)
        model = request.model
        if request.out and not request.overwrite:
            model = model | (settled := as_begun(request.out, detector.model, model))
            if settled not in ({}, {"precision": detector.precision}):
                detector = load(**model | place)
        options = request.options_for(detector)
        if request.ray:
            stack.enter_context(cluster.connected(request.ray))
        kind = _device_kind(request, detector)
        precision = choose_precision(model.get("precision", "auto"), kind, detector.model.precision)
        model = model | {"precision": precision}

        if feeds:
            sources, left_out = (
                live_sources(feeds, request.out, request.roll, request.pictures),
                None,
            )
        else:
            sources, left_out = find_sources(request.sources, reporter.fail)
        named = (*request.sources, *detector.model.files, model.get("names") or "")
        inputs = inputs_at_risk([*map(Path, named), *(source.path for source in sources)])
        images = sum(not source.is_video for source in sources)
        folder = None
        stack.enter_context(deferred_signals(may_insist=True))  # After Ray has set its handlers.
        if request.out and (feeds or any(source.path.exists() for source in sources)):
            folder = OutputFolder(
                request.out,
                settings_of(detector.model, model, options, request.choice, request.skip_still),
                detector.names, request.format, request.draw, request.overwrite, inputs,
            )  # fmt: skip
            sources = stack.enter_context(folder.open(sources))
        run_options = RunOptions(
            request.choice, _make_writer(request, folder, inputs), request.workers,
            in_order=folder is None, draws=request.draw, skips_still=request.skip_still,
            draws_labels=request.labels,
        )  # fmt: skip
        video_bytes, tally = sum(source.video_bytes for source in sources), Tally()

        def update(latest: Tally) -> None:
            nonlocal tally
            tally = latest
            total = None if feeds else tally.total(images, video_bytes)
            reporter.update(tally.done, total, so_far(tally, 0 if feeds else len(sources)))

        def summarise(leftovers: Leftovers | None = None) -> float:
            saved_in = request.out or (_DRAWINGS if request.draw else None)
            seconds = time.perf_counter() - started
            # Where the job is shared, this process's detector has not done the work.
            way = detector.model.not_lowered if request.is_shared else detector.runs_in
            hints = [None if model.get("names") else names_hint(detector.names)]
            is_fp32_on_cpu = (kind, precision) == ("cpu", "fp32")
            if is_fp32_on_cpu and not int16_problem(detector.model.network, detector.device):
                hints.append(_INT16_HINT if tally.limit == "the model" else None)
            reporter.say(
                summary(tally, seconds, saved_in, reporter.failed, left_out, leftovers, way, hints)
            )
            return seconds

        started = time.perf_counter()
        # Ctrl-C is how a camera's job usually ends.
        with _on_error(summarise) if feeds else nullcontext(), reporter.progress():
            if folder and request.is_shared:
                job = Job(tuple(model.items()), options, request.batch_size, run_options, folder)
                if request.ray:
                    cluster.run_on_cluster(job, sources, kind, reporter.fail, update)
                else:
                    run_on_devices(job, sources, request.devices, reporter.fail, update)
            else:
                predictor = detector.predictor(options, request.batch_size)
                runner = Runner(predictor, run_options, reporter.fail, update)
                if folder:
                    # More decoders would not help a drawn video, whose limit is its one encoder.
                    useful = run_options.decoders(usable_cores(), kind == "cuda")
                    _save(runner, sources, folder, request.choice, 1 if request.draw else useful)
                else:
                    _print(runner, sources, request, detector)
            leftovers = (
                folder.finish(has_images=images > 0) if folder and not feeds else Leftovers()
            )
        if folder and request.overwrite and (others := leftovers.of_other_settings):
            reporter.say(f"warning: {folder.path} still holds {others:,} results of other settings")
        return tally.done, summarise(leftovers)


def _feeds(request: Request, reporter: Reporter) -> list[Feed]:
    """The request's cameras and pipes, or none if it is for files."""
    if not any(map(is_feed, request.sources)):
        return []
    if request.is_shared:
        raise FastdetError("cameras and pipes run on one device. Start a job for each device")
    if request.draw and not request.out:
        raise FastdetError("--draw needs --out, for cameras and pipes")
    if request.format not in (("jsonl",) if request.out else ("table", "jsonl", "csv")):
        raise FastdetError(
            "cameras and pipes print a table, jsonl or csv, and save jsonl. "
            "`fastdet convert` makes other formats of what is saved"
        )
    return open_feeds(request.sources, request.choice, reporter.say)


@contextmanager
def _on_error(action: Callable[[], object]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        action()
        raise


def _device_kind(request: Request, detector: Detector) -> str:
    """Of the devices that will do the work: "cpu" or "cuda"."""
    if request.ray:
        return cluster.cluster_device(",".join(request.devices))
    return listed_device(request.devices) if request.is_shared else detector.device.type


def _save(
    runner: Runner,
    sources: list[JobSource],
    folder: OutputFolder,
    choice: FrameChoice,
    decoders: int,
) -> None:
    if not sources[0].is_live:
        sources = with_long_videos_cut(folder, choice, sources, decoders)
    for files in filter(None, (sources, cut_videos(sources))):
        with closing(runner.run(files)) as records:
            deque(records, maxlen=0)


def _print(runner: Runner, sources: list[JobSource], request: Request, detector: Detector) -> None:
    with closing(runner.run(sources)) as records:
        if request.out:  # None of the sources exists, and each has to be reported.
            deque(records, maxlen=0)
        else:
            below = {source.label: source.path_below for source in sources}
            named = (with_file_name(x, request.format, below[x["source"]]) for x in records)
            for text in as_text(named, request.format, detector.names, request.skip_still):
                print_result(text)


def _make_writer(
    request: Request, folder: OutputFolder | None, inputs: frozenset[Path]
) -> MakeWriter:
    if folder:
        return partial(folder_writer, folder, request.choice)
    if not request.draw:
        return Writer
    if (_DRAWINGS / LEDGER).exists():
        raise FastdetError(f"{_DRAWINGS}: it holds a job's results. Name a folder with --out")
    return partial(DrawingWriter, _DRAWINGS, inputs, request.choice)
