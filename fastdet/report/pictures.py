"""Pixels from the sources: thumbnails, crops and clips. Decoding imports PyTorch, so it is lazy."""

import math
import os
import re
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate, tee
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from fastdet.files import is_disk_full, naming, replacing
from fastdet.media.choice import Position
from fastdet.media.jpeg_files import save_jpeg, shrunk
from fastdet.report.destination import ReportFolder
from fastdet.report.events import ClassEvent
from fastdet.report.safe_names import distinct_names
from fastdet.store.kept_pictures import KeptPictures
from fastdet.store.ledger import digest_of
from fastdet.store.paths import with_ending
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedResults, SavedSource
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.media.video.seeking import Seeker

_THUMBNAIL_SIDE, _CLOSE_UP_SIDE = 480, 720
_CLIP_MARGIN = 1.0  # Seconds before and after the event.
_SAME_TIME = 1e-3
_CROP_ENDING = re.compile(r"_\d+_\d+\.jpg$")


class Thumbnail(NamedTuple):
    whole: Path
    close_up: Path | None
    """The event's `close_up_region` in more detail, if the picture has more."""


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


def _kept(kept: KeptPictures, positions: Iterable[Position]) -> Iterator[np.ndarray | None]:
    for path in (kept.path(x.time) for x in positions):
        with naming(path.name):
            data = np.frombuffer(path.read_bytes(), np.uint8)
        # A power cut can leave an empty file, which must not cost the later ones.
        yield cv2.imdecode(data, cv2.IMREAD_COLOR) if len(data) else None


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


def close_up_region(event: ClassEvent) -> tuple[int, int, int, int]:
    """The corners of the part of an event's picture that has its best box, and some more."""
    scores = event.boxes[4::5]
    x1, y1, x2, y2 = event.boxes[5 * scores.index(max(scores)) :][:4]
    margin = max(x2 - x1, y2 - y1, 16) / 2
    left, top = (
        min(max(x1 - margin, 0), event.width - 1),
        min(max(y1 - margin, 0), event.height - 1),
    )
    right, bottom = min(x2 + margin, event.width), min(y2 + margin, event.height)
    return int(left), int(top), math.ceil(max(right, left + 1)), math.ceil(max(bottom, top + 1))


def make_thumbnails(
    results: SavedResults, events: Sequence[ClassEvent], folder: ReportFolder
) -> dict[ClassEvent, Thumbnail]:
    """The pictures of one source's events. They have no boxes, so later reports reuse them."""
    source, entry = events[0].source, events[0].source.entry
    version: object = (
        [entry.identity, entry.content, entry.settings] if entry else os.urandom(16).hex()
    )

    def claim(*what: object) -> Path:
        # With this ending, `fastdet detect` does not take it for a source.
        digest = digest_of([str(source.name), None if source.is_feed else version, *what])
        return folder.claim(Path("thumbnails", f"{digest[:20]}.drawn.jpg"))

    made, lacking = {}, dict[Position, list[ClassEvent]]()
    for event in (x for x in events if x.kept_at or not source.is_feed):
        frame = event.kept_at or event.frame
        is_shrunk = max(event.width, event.height) > _THUMBNAIL_SIDE
        close_up = claim(frame, close_up_region(event)) if is_shrunk else None
        made[event] = Thumbnail(claim(frame), close_up)
        if not all(path.exists() for path in made[event] if path):
            position = (
                Position(0, event.kept_at)
                if event.kept_at
                else Position(event.frame, event.time or 0)
            )
            lacking.setdefault(position, []).append(event)
    with failing_alone(results, source, needed=False):
        positions, kept = sorted(lacking), source.pictures
        pixels = _kept(kept, positions) if kept else pictures(results, source, positions)
        for position, bgr in zip(positions, pixels, strict=False):
            if bgr is None:
                continue
            first = lacking[position][0]
            if not source.is_feed:
                _check_size(bgr, first.height, first.width)
            save_jpeg(shrunk(bgr, _THUMBNAIL_SIDE), made[first].whole, 75)
            for event in lacking[position]:
                if path := made[event].close_up:
                    x1, y1, x2, y2 = (x * len(bgr) / event.height for x in close_up_region(event))
                    part = bgr[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
                    save_jpeg(shrunk(part, _CLOSE_UP_SIDE), path, 80)
    return {
        event: Thumbnail(whole, close_up if close_up and close_up.exists() else None)
        for event, (whole, close_up) in made.items()
        if whole.exists()
    }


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
        start, end = event.clip_span()
        name = f"{start:09.3f}-{end:09.3f}_{file_names[event.name]}.mp4"
        paths[event] = folder.claim(Path("clips", source.name, name))
    with failing_alone(results, source):
        seeker = seeker_of(results, source)
        # One pass for each class, so that few encoders are open at once.
        for name in dict.fromkeys(x.name for x in events):
            _cut(seeker, sorted({(_span(x), paths[x]) for x in events if x.name == name}))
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
    start, end = event.clip_span()
    return start - _CLIP_MARGIN, end + _CLIP_MARGIN


def _cut(seeker: "Seeker", clips: list[tuple[tuple[float, float], Path]]) -> None:
    from fastdet.media.video.writer import Piece

    waiting, rate, aspect = deque(clips), seeker.info.rate, seeker.info.pixel_aspect
    begun: list[tuple[float, Piece, ExitStack]] = []
    # One arrival's clip may lie within another's, and the seeker needs ends that rise.
    ends = accumulate((end for (_, end), _ in clips), max)
    spans = [(start, end) for ((start, _), _), end in zip(clips, ends, strict=True)]
    last = -math.inf
    with ExitStack() as everything:
        for frame in everything.enter_context(closing(seeker.within(spans))):
            for ended in [x for x in begun if x[0] < frame.time]:
                begun.remove(ended)
                ended[2].close()
            bgr = frame.bgr()
            while waiting and waiting[0][0][0] <= frame.time:
                (_, end), path = waiting.popleft()
                own = everything.enter_context(ExitStack())
                piece = Piece(own.enter_context(replacing(path)), bgr.shape[:2], rate, aspect)
                begun.append((end, own.enter_context(closing(piece)), own))
            for _, piece, _ in begun:
                piece.write(bgr, frame.time)
            last = frame.time
        if waiting or last < spans[-1][1] - _CLIP_MARGIN - _SAME_TIME:
            raise FastdetError("it ends before its records do, so they come from another file")
