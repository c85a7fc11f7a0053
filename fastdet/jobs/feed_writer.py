"""Cameras and pipes as a job's sources, and saving their results in an output folder."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastdet.files import write_whole
from fastdet.interrupts import stop_if_interrupted
from fastdet.jobs.claims import OutputFolder
from fastdet.jobs.picture_keeper import PictureKeeper
from fastdet.jobs.sources import JobSource
from fastdet.jobs.writers import Writer
from fastdet.media.choice import Position
from fastdet.store import feed_folders, paths
from fastdet.store.journal import Journal
from fastdet.store.records import Record
from fastdet.streams.feeds import Feed
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.media.video.writer import Piece


@dataclass(frozen=True, kw_only=True)
class LiveSource(JobSource):
    """A camera or a pipe. Its `name` is that of the folder for its results."""

    feed: Feed = field(compare=False)
    roll: float
    """The seconds of a camera that one file covers."""
    keeps_pictures: bool
    is_live = is_video = True
    video_bytes = 0

    @property
    def label(self) -> str:
        return self.feed.name


def live_sources(
    feeds: Sequence[Feed], out: Path | None, roll: float, pictures: bool
) -> list[JobSource]:
    names = feed_folders.folder_names([feed.name for feed in feeds], out)
    return [
        LiveSource(
            Path(feed.name),
            Path(name),
            name,
            feed=feed,
            roll=roll,
            keeps_pictures=pictures and feed.is_camera,
        )
        for feed, name in zip(feeds, names, strict=True)
    ]


class FeedWriter(Writer):
    """Saves a feed's records, drawn video and pictures, in files that are named by their time.

    A camera begins a new file for each stretch of the clock, and its files are finished however
    the job ends. A pipe has one file for each run, which is finished only if its video ends.
    """

    def __init__(self, folder: OutputFolder, source: LiveSource) -> None:
        super().__init__(source)
        self._path, self._names, self.draws = folder.path / source.name, folder.names, folder.draw
        self._is_camera, self._seconds, self._stretch = source.feed.is_camera, source.roll, 0.0
        self._piece: Piece | None = None
        self._base, self._has_noted_damage = self._path, False
        self.keeps_pictures, self._keeper = source.keeps_pictures, PictureKeeper(self._path)

    def open(self) -> None:
        if self._is_camera:
            feed_folders.finish_leftovers(self._path)
        earlier = sorted(self._path.glob("*.jsonl*"))
        feed_folders.mark(self._path, self._names, has_records=bool(earlier))
        last = next((x for x in map(Journal, reversed(earlier)) if x.count), None)
        if last and self._is_camera:
            self.after = Position(last.last_frame(), 0)
        elif last:
            stated = re.search(r" \(run (\d+)\)$", last.record(1)["source"])
            self.label += f" (run {1 + max(len(earlier), int(stated[1]) if stated else 0)})"

    def offer_picture(self, record: Record, bgr: Callable[[], np.ndarray]) -> None:
        self._keeper.offer(record, bgr)

    def write(self, record: Record, drawn: np.ndarray | None) -> None:
        if self._journal is None:
            now = datetime.now(UTC)
            self._stretch = now.timestamp() // self._seconds
            self._base = self._path / paths.stamp_of(now)
            self._journal = Journal(paths.output_path(self._base, "jsonl", is_video=True))
        self._journal.append(record)
        if drawn is not None:
            from fastdet.media.video.writer import Piece

            self._journal.flush()  # The drawing must never be ahead of the records.
            if self._piece is None:
                path, (rate, _, aspect) = paths.piece_path(self._base, 0), self.info
                self._piece = Piece(path, drawn.shape[:2], rate, aspect, live=True)
            self._piece.write(drawn, record["time"] or 0)

    def flush(self) -> None:
        if self._journal is None:
            return
        self._journal.flush()
        if self.damage and not self._has_noted_damage:
            write_whole(paths.damage_note(self._journal.path), self.damage.encode())
            self._has_noted_damage = True
        if self._is_camera and time.time() // self._seconds != self._stretch:
            self.finish()

    def finish(self) -> None:
        stop_if_interrupted()  # Ctrl-C stops a pipe's writer too, which looks like its video's end.
        self._end_piece()
        if self._journal:
            feed_folders.finish_files(self._base, self._journal)
            self._journal = None

    def close(self) -> None:
        journal, self._journal = self._journal, None
        with suppress(FastdetError):  # What did reach the disk still plays.
            self._end_piece()
        if journal:
            journal.close()
        if journal and self._is_camera:
            with suppress(FastdetError):  # Otherwise the next job does it.
                feed_folders.finish_leftovers(self._path)

    def _end_piece(self) -> None:
        piece, self._piece = self._piece, None
        if piece:
            piece.close()
