"""Pixels from the sources: thumbnails, crops and clips. Decoding imports PyTorch, so it is lazy."""

import math
import os
import re
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from fastdet.files import is_disk_full, replacing, write_whole
from fastdet.media.choice import Position
from fastdet.report.destination import ReportFolder
from fastdet.report.events import ClassEvent
from fastdet.report.safe_names import distinct_names
from fastdet.store.ledger import digest_of
from fastdet.store.paths import with_ending
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedResults, SavedSource
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.media.video.seeking import Seeker

_THUMBNAIL_SIDE = 480
_CLIP_MARGIN = 1.0  # Seconds before and after the event.
_SAME_TIME = 1e-3
_CROP_ENDING = re.compile(r"_\d+_\d+\.jpg$")


def save_jpeg(bgr: np.ndarray, path: Path, quality: int = 95) -> None:
    # Full chroma keeps the edges of small coloured objects.
    chroma = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
    is_encoded, data = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, quality, *chroma))
    if not is_encoded:
        raise FastdetError("the picture is too large for a JPEG file")
    write_whole(path, data.tobytes())


@contextmanager
def failing_alone(
    results: SavedResults, source: SavedSource, needed: bool = True
) -> Iterator[None]:
    """Keep one source's failure from ending the rest. It is only noted if it is not `needed`."""
    try:
        yield
    except FastdetError as error:
        if is_disk_full(error):
            raise
        # A page is sent to others, so it does not tell where the file is.
        problem = str(error).rpartition(f"{source.name.name}: ")[2]
        if needed:
            results.fail(source.name, problem)
        else:
            results.problems.setdefault(source.name, problem)


def seeker_of(results: SavedResults, source: SavedSource) -> "Seeker":
    path = results.locate(source)
    from fastdet.media.video.seeking import Seeker

    is_damaged = bool(source.entry and source.entry.damage)
    return Seeker(path, results.choice, is_damaged, source.given_rate)


def why_no_pictures(results: SavedResults, source: SavedSource) -> str | None:
    """Why the source's file cannot be had, or None if it can."""
    try:
        results.locate(source)
    except FastdetError as error:
        return str(error)
    return None


def pictures(
    results: SavedResults, source: SavedSource, positions: Iterable[Position]
) -> Generator[np.ndarray, None, None]:
    """The upright BGR pixels of frames or pages, which are in order and without repeats."""
    if source.is_video:
        with closing(seeker_of(results, source).at(positions)) as frames:
            yield from (frame.bgr() for frame in frames)
        return
    path = results.locate(source)
    from fastdet.media.images import read_pages

    pages = enumerate(read_pages(path, results.choice.value_range))
    for position in positions:
        if (bgr := next((x for page, x in pages if page == position.frame), None)) is None:
            raise FastdetError(f"there is no page {position.frame}")
        yield bgr


def with_pictures(
    results: SavedResults, source: SavedSource, records: Iterable[Record]
) -> Iterator[tuple[Record, np.ndarray]]:
    records, ahead = tee(records)
    positions = (Position(x["frame"], x["time"] or 0) for x in ahead)
    with closing(pictures(results, source, positions)) as pixels:
        for record, bgr in zip(records, pixels, strict=False):
            _check_size(bgr, record["height"], record["width"])
            yield record, bgr


def _check_size(bgr: np.ndarray, height: int, width: int) -> None:
    if bgr.shape[:2] != (height, width):
        raise FastdetError("its size differs from its records', so they come from another file")


def explain_failures(results: SavedResults) -> None:
    """Find why sources have no results. A job stores no cause, so each file is read again."""
    for source in results.without_records:
        general = results.problems.pop(source.name)
        with failing_alone(results, source, needed=False):
            list(pictures(results, source, [Position(0, 0.0)]))
        cause = results.problems.get(source.name)
        results.problems[source.name] = f"no results: {cause}" if cause else general


def make_thumbnails(
    results: SavedResults, events: Sequence[ClassEvent], folder: ReportFolder
) -> dict[ClassEvent, Path]:
    """A thumbnail for each event of one source. It has no boxes, so later reports reuse it."""
    source, paths = events[0].source, {}
    if source.is_feed:
        return {}
    entry = source.entry
    version = [entry.identity, entry.content, entry.settings] if entry else os.urandom(16).hex()
    for event in events:
        # With this ending, `fastdet detect` does not take it for a source.
        name = f"{digest_of([str(source.name), version, event.frame])[:20]}.drawn.jpg"
        paths[event] = folder.claim(Path("thumbnails", name))
    lacking = {Position(x.frame, x.time or 0): x for x in events if not paths[x].exists()}
    with failing_alone(results, source, needed=False):
        positions = sorted(lacking)
        for position, bgr in zip(positions, pictures(results, source, positions), strict=False):
            event = lacking[position]
            _check_size(bgr, event.height, event.width)
            scale = min(1, _THUMBNAIL_SIDE / max(event.width, event.height))
            size = math.ceil(event.width * scale), math.ceil(event.height * scale)
            save_jpeg(cv2.resize(bgr, size, interpolation=cv2.INTER_AREA), paths[event], 75)
    return {event: path for event, path in paths.items() if path.exists()}


def make_crops(
    results: SavedResults, source: SavedSource, folder: ReportFolder, file_names: Mapping[str, str]
) -> None:
    """Save a picture of each detection, in a folder for its class. Still frames are left out."""

    def path_of(record: Record, number: int) -> Path:
        name = record["detections"][number]["name"]
        # A running job may have found a further class since `file_names` was made.
        base = Path("crops", file_names.get(name) or distinct_names([*file_names, name])[name])
        base /= source.name
        return folder.claim(with_ending(base, f"_{record['frame']:06}_{number}.jpg"))

    records = (x for x in source.records if x["detections"] and not x.get("still"))
    with failing_alone(results, source):
        for record, bgr in with_pictures(results, source, records):
            for number, found in enumerate(record["detections"]):
                x1, y1, x2, y2 = found["box"]
                top, left = min(int(y1), len(bgr) - 1), min(int(x1), bgr.shape[1] - 1)
                save_jpeg(bgr[top : math.ceil(y2), left : math.ceil(x2)], path_of(record, number))


def make_clips(
    results: SavedResults,
    events: Sequence[ClassEvent],
    folder: ReportFolder,
    file_names: Mapping[str, str],
) -> dict[ClassEvent, Path]:
    """A clip of each event of one video, with every frame, even those that were not detected on."""
    source, paths = events[0].source, {}
    for event in events:
        name = f"{event.start or 0:09.3f}-{event.end or 0:09.3f}_{file_names[event.name]}.mp4"
        paths[event] = folder.claim(Path("clips", source.name, name))
    with failing_alone(results, source):
        seeker = seeker_of(results, source)
        # One pass for each class, so that few encoders are open at once.
        for name in dict.fromkeys(x.name for x in events):
            _cut(seeker, [(_span(x), paths[x]) for x in events if x.name == name])
    return {event: path for event, path in paths.items() if path.exists()}


def is_cut_from(file: Path, sources: Collection[Path]) -> bool:
    """Whether a report's file is a clip or a crop of a source with one of these names."""
    if file.parts[0] == "clips":
        return Path(*file.parts[1:-1]) in sources
    if file.parts[0] != "crops" or not (ending := _CROP_ENDING.search(file.name)):
        return False
    below = Path(*file.parts[2:])
    if Path(str(below).removesuffix(ending[0])) in sources:
        return True
    # A long name is cut short, and marked so.
    return "~" in file.name and any(with_ending(x, ending[0]) == below for x in sources)


def _span(event: ClassEvent) -> tuple[float, float]:
    return (event.start or 0) - _CLIP_MARGIN, (event.end or 0) + _CLIP_MARGIN


def _cut(seeker: "Seeker", clips: list[tuple[tuple[float, float], Path]]) -> None:
    from fastdet.media.video.writer import Piece

    waiting, rate, aspect = deque(clips), seeker.info.rate, seeker.info.pixel_aspect
    begun: deque[tuple[float, Piece, ExitStack]] = deque()
    last = -math.inf
    with ExitStack() as everything:
        for frame in everything.enter_context(closing(seeker.within([x for x, _ in clips]))):
            while begun and begun[0][0] < frame.time:
                begun.popleft()[2].close()
            bgr = frame.bgr()
            while waiting and waiting[0][0][0] <= frame.time:
                (_, end), path = waiting.popleft()
                own = everything.enter_context(ExitStack())
                piece = Piece(own.enter_context(replacing(path)), bgr.shape[:2], rate, aspect)
                begun.append((end, own.enter_context(closing(piece)), own))
            for _, piece, _ in begun:
                piece.write(bgr, frame.time)
            last = frame.time
        if waiting or last < clips[-1][0][1] - _CLIP_MARGIN - _SAME_TIME:
            raise FastdetError("it ends before its records do, so they come from another file")
