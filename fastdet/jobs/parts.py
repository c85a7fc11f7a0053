"""Cutting a long video into parts for several workers, and joining the parts' records.

Each part has a journal of its own, and the first uses the video's. A part ends with the frame that
the next one begins with, so a join can check that both counted the frames alike. After its parts,
the video runs as any other: it takes the records that join up, resumes from where they end, and is
drawn and exported. So a part that fails only leaves more to do in that last step.
"""

import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from fastdet.files import naming, remove
from fastdet.interrupts import stop_if_interrupted
from fastdet.jobs.claims import OutputFolder
from fastdet.jobs.sources import JobSource
from fastdet.jobs.tally import RecordCounts
from fastdet.media.choice import FrameChoice, Position
from fastdet.store.journal import Journal
from fastdet.store.ledger import SourceEntry
from fastdet.store.locks import SECONDS_FOR_WORKERS_TO_LEAVE, locked
from fastdet.store.paths import output_path
from fastdet.store.records import Record
from fastdet.streams.pipeline import default_workers
from fastdet.streams.stillness import WINDOW_SECONDS
from fastdet_kernels.cpu.threads import in_parallel

# The fewest chosen frames in a part. A shorter one does not repay counting the packets before it.
_FEWEST_FRAMES = 600
_identity = itemgetter("frame", "time", "width", "height")


@dataclass(frozen=True, kw_only=True)
class CutVideo(JobSource):
    """A video that is to run after its parts."""

    earlier_records: tuple[int, ...]
    """For each part, how many records of earlier jobs it keeps."""


@dataclass(frozen=True, kw_only=True)
class Part(JobSource):
    """The frames of the `whole` video that follow `after`, up to the first one past `until`."""

    whole: CutVideo
    after: Position | None
    until: Position | None
    siblings: int
    """The number of the video's parts, including this one."""
    records: Path
    stored_label: str
    """The video's name in its records, which an earlier run may have spelled differently."""

    @property
    def video_bytes(self) -> int:
        return self.whole.video_bytes // self.siblings


def with_long_videos_cut(
    folder: OutputFolder, choice: FrameChoice, sources: Sequence[JobSource], decoders: int
) -> list[JobSource]:
    """The sources, with parts in place of each video that is worth several of the `decoders`.

    A video that an earlier run cut keeps those cuts.
    """
    videos = [x for x in sources if x.video_bytes and (folder.overwrite or not _is_done(folder, x))]
    total = sum(video.video_bytes for video in videos)
    counts = {video: round(decoders * video.video_bytes / total) for video in videos}
    cut_before = {x for x in videos if os.path.exists(folder.parts_folder(x))}  # noqa: PTH110
    videos = [x for x in videos if counts[x] > 1 or x in cut_before]

    def parts(video: JobSource) -> list[Part]:
        with suppress(Exception):  # Whatever is wrong with a file is reported when it is run whole.
            if video in cut_before or _expected_frames(video, choice) >= 2 * _FEWEST_FRAMES:
                return _parts(folder, choice, video, counts[video])
        return []

    cut = dict(zip(videos, in_parallel(parts, videos, default_workers()), strict=True))
    return [*chain(*cut.values()), *(x for x in sources if not (x.is_video and cut.get(x)))]


def cut_videos(sources: Iterable[JobSource]) -> list[JobSource]:
    """The videos that have parts among `sources`. Each has to be run after its parts."""
    return list(dict.fromkeys(x.whole for x in sources if isinstance(x, Part)))


class Joined(NamedTuple):
    """What came of joining a video's parts."""

    last_frame: int
    """The last frame in the video's journal after the join, or -1 if it is empty."""
    discarded: Counter[RecordCounts]
    """The records that this job's parts counted, and that did not join up."""


def join_parts(folder: OutputFolder, video: JobSource, entry: SourceEntry) -> Joined:
    """Move the parts' records to the video's journal, as far as each continues the one before."""
    first, *others = _journal_paths(folder, video, entry)
    parts = list(map(Journal, others))
    with closing(Journal(first)) as journal:
        for part in parts:
            stop_if_interrupted()
            if journal.count and part.count and not journal.finished:
                _continue_with(journal, part)
    last_frame, discarded = journal.last_frame(), Counter[RecordCounts]()
    if isinstance(video, CutVideo) and not journal.finished:
        discarded.update(map(RecordCounts.of, _unjoined_records(video, entry, last_frame, parts)))
    entry.cuts = []
    folder.save_entry(video, entry)
    _remove_parts(folder, video)
    return Joined(last_frame, discarded)


def _unjoined_records(
    video: CutVideo, entry: SourceEntry, last_frame: int, parts: Sequence[Journal]
) -> Iterator[Record]:
    """What this job's parts recorded after `last_frame`, without the frames that they share."""
    ends = [*(frame for frame, _ in entry.cuts[1:]), math.inf]
    for part, earlier, end in zip(parts, video.earlier_records[1:], ends, strict=False):
        if part.count and end > last_frame:
            yield from (x for x in part.records(earlier) if last_frame < x["frame"] <= end)


def is_complete(journal: Journal, until: Position | None) -> bool:
    """Whether a part's journal has the first frame past `until`, or else the video's last one."""
    return journal.finished or bool(until and journal.last_frame() > until.frame)


def _continue_with(journal: Journal, part: Journal) -> None:
    last = journal.record(journal.count)
    with closing(part.records(0)) as records:  # The shared frame is first, unless a join stopped.
        later = (x for x in enumerate(records, 1) if x[1]["frame"] >= last["frame"])
        number, record = next(later, (0, last))
    if number and _identity(record) == _identity(last):
        journal.copy_from(part, number)
        if part.finished:
            journal.finish()


def _parts(folder: OutputFolder, choice: FrameChoice, video: JobSource, count: int) -> list[Part]:
    with locked(folder.entry_path(video), SECONDS_FOR_WORKERS_TO_LEAVE):
        entry = folder.claim(video)
        if _is_done(folder, video) or entry.damage:
            return []
        journals = list(map(Journal, _journal_paths(folder, video, entry)))
        last = next((x.record(x.count) for x in journals if x.count), None)
        if not entry.cuts and count > 1:
            _remove_parts(folder, video)
            entry.cuts = [*_cuts(video, choice, last, count)]
            folder.save_entry(video, entry)
    if not entry.cuts:
        return []
    with naming(folder.parts_folder(video)):  # It tells a later run to look for the cuts.
        folder.parts_folder(video).mkdir(exist_ok=True)
    ends = [None, *(Position(*cut) for cut in entry.cuts), None]
    # With --skip-still, an unfinished part will redo its records from the last detected frame.
    kept = [
        x.before_last_detected if folder.skips_still and not is_complete(x, until) else x.count
        for x, until in zip(journals, ends[1:], strict=False)
    ]
    earlier = (*kept, *[0] * (len(ends) - 1 - len(kept)))
    whole = CutVideo(video.path, video.name, video.path_below, earlier_records=earlier)
    return [
        Part(
            video.path, video.name, video.path_below, whole=whole,
            after=ends[number], until=ends[number + 1], siblings=len(ends) - 1,
            records=records, stored_label=last["source"] if last else video.label,
        )
        for number, records in enumerate(_journal_paths(folder, video, entry))
    ]  # fmt: skip


def _cuts(video: JobSource, choice: FrameChoice, last: Record | None, count: int) -> list[Position]:
    """Up to `count` - 1 frames that evenly divide what is left of a video after the record `last`.

    Each closely follows a keyframe, so that little is decoded twice. It also ends one of the
    windows of `--skip-still`, where the choice of frames to detect starts afresh.
    """
    from fastdet.media.video.reader import frame_positions

    start = max(choice.start, (last["time"] or 0) if last else 0)
    places, chosen_before = list[Position](), list[int]()
    chosen, previous, met_keyframe = 0, None, False
    for position, is_keyframe in frame_positions(video.path, choice.track):
        stop_if_interrupted()
        if position.time >= (choice.end or math.inf):
            break
        if previous and previous.time // WINDOW_SECONDS != position.time // WINDOW_SECONDS:
            if met_keyframe and chosen:
                places.append(previous)
                chosen_before.append(chosen)
            met_keyframe = False
        if position.time > start:
            chosen += choice.wants(*position, previous.time if previous else None)
            met_keyframe |= is_keyframe
        previous = position
    count = min(count, chosen // _FEWEST_FRAMES)
    nearest = {bisect_left(chosen_before, chosen * x / count) for x in range(1, count)}
    return [places[x] for x in sorted(nearest) if x < len(places) and chosen_before[x] < chosen]


def _expected_frames(video: JobSource, choice: FrameChoice) -> int:
    """About how many frames are chosen from a video, going by its declared length."""
    from fastdet.media.video.packets import ignore
    from fastdet.media.video.reader import VideoInfo, read_video

    with closing(read_video(video.path, choice, 1, ignore)) as reading:
        info = next(x for x in reading if isinstance(x, VideoInfo))
    return choice.expected(info.rate, info.seconds)


def _records_path(folder: OutputFolder, video: JobSource) -> Path:
    return output_path(folder.path / video.name, "jsonl", is_video=True)


def _is_done(folder: OutputFolder, video: JobSource) -> bool:
    return os.path.exists(_records_path(folder, video))  # noqa: PTH110


def _journal_paths(folder: OutputFolder, video: JobSource, entry: SourceEntry) -> list[Path]:
    later = (folder.parts_folder(video) / f"{frame}.jsonl" for frame, _ in entry.cuts)
    return [_records_path(folder, video), *later]


def _remove_parts(folder: OutputFolder, video: JobSource) -> None:
    with naming(path := folder.parts_folder(video)):
        remove(path)
