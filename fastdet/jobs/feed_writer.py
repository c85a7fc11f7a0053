"""Cameras and pipes as a job's sources, and their results in an output folder."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastdet.addresses import TAG, parse_address
from fastdet.files import naming, write_whole
from fastdet.interrupts import stop_if_interrupted
from fastdet.jobs.claims import OutputFolder
from fastdet.jobs.sources import JobSource
from fastdet.jobs.writers import Writer
from fastdet.media.choice import Position
from fastdet.store import paths
from fastdet.store.journal import Journal
from fastdet.store.ledger import digest_of
from fastdet.store.records import Record, read_records
from fastdet.streams.feeds import Feed
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.media.video.writer import Piece

_LONGEST_NAME = 80


@dataclass(frozen=True, kw_only=True)
class LiveSource(JobSource):
    """A camera or a pipe. Its `name` is that of the folder for its results."""

    feed: Feed = field(compare=False)
    roll: float
    """The seconds of a camera that one file covers."""
    is_live = is_video = True
    video_bytes = 0

    @property
    def label(self) -> str:
        return self.feed.name


def live_sources(feeds: Sequence[Feed], out: Path | None, roll: float) -> list[JobSource]:
    """A source for each feed. A camera that has a folder in `out` keeps it."""
    earlier = _camera_folders(out) if out else {}
    sources: list[JobSource] = []
    for feed in feeds:
        name = _folder_name(feed.name)
        if out and not os.path.exists(out / name):  # noqa: PTH110
            name = earlier.get(feed.name, name)
        sources.append(LiveSource(Path(feed.name), Path(name), name, feed=feed, roll=roll))
    return sources


def _folder_name(label: str) -> str:
    """A digest keeps apart the feeds whose readable names are alike."""
    words = re.sub(r"[^A-Za-z0-9.]+", "-", label.partition("://")[2] or label).strip("-.")
    return f"{words[:_LONGEST_NAME] or 'stdin'}-{digest_of(label)[:6]}{paths.FEED_FOLDER}"


def _camera_folders(out: Path) -> dict[str, str]:
    """The folders whose records give more of an address than a name now does, by that name."""
    folders = {}
    for folder in sorted(out.glob(f"*{paths.FEED_FOLDER}")):
        with suppress(FastdetError, StopIteration, ValueError):
            stored = next(read_records(min(folder.glob("*.jsonl*"))))["source"]
            label = parse_address(stored).label
            may_show_a_secret = TAG in label and "=" in stored
            if "://" in stored and TAG not in stored and not may_show_a_secret:
                folders[label] = folder.name
    return folders


class FeedWriter(Writer):
    """A feed's records and drawn video, in files that are named by when they began.

    A camera begins a new file for each stretch of the clock, and its files are finished however
    the job ends. A pipe has one file for each run, which is finished only if its video ends.
    """

    def __init__(self, folder: OutputFolder, source: LiveSource) -> None:
        super().__init__(source)
        self._path, self._names, self.draws = folder.path / source.name, folder.names, folder.draw
        self._is_camera, self._seconds, self._stretch = source.feed.is_camera, source.roll, 0.0
        self._journal: Journal | None = None
        self._piece: Piece | None = None
        self._base, self._has_noted_damage = self._path, False

    def open(self) -> None:
        if self._is_camera:
            self._finish_leftovers()
        earlier = sorted(self._path.glob("*.jsonl*"))
        self._mark(has_records=bool(earlier))
        last = next((x for x in map(Journal, reversed(earlier)) if x.count), None)
        if last and self._is_camera:
            self.after = Position(last.last_frame(), 0)
        elif last:
            stated = re.search(r" \(run (\d+)\)$", last.record(1)["source"])
            self.label += f" (run {1 + max(len(earlier), int(stated[1]) if stated else 0)})"

    def write(self, record: Record, drawn: np.ndarray | None) -> None:
        if self._journal is None:
            now = datetime.now(UTC)
            self._stretch = now.timestamp() // self._seconds
            self._base = self._path / f"{now:%Y%m%dT%H%M%S}.{now.microsecond // 1000:03}Z"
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
            _finish_files(self._base, self._journal)
            self._journal = None

    def close(self) -> None:
        journal, self._journal = self._journal, None
        with suppress(FastdetError):  # What did reach the disk still plays.
            self._end_piece()
        if journal:
            journal.close()
        if journal and self._is_camera:
            with suppress(FastdetError):  # Otherwise the next job does it.
                self._finish_leftovers()

    def _end_piece(self) -> None:
        piece, self._piece = self._piece, None
        if piece:
            piece.close()

    def _finish_leftovers(self) -> None:
        """Finish the files that a stop left, without the torn line of a kill or a full disk."""
        from fastdet.media.video.writer import measure_piece

        for left in sorted(self._path.glob("*.jsonl.partial")):
            journal, base = Journal(left.with_suffix("")), left.with_suffix("").with_suffix("")
            with naming(left):
                if not measure_piece(piece := paths.piece_path(base, 0))[0]:
                    piece.unlink(missing_ok=True)
                if journal.count:
                    _finish_files(base, journal)
                else:
                    left.unlink()

    def _mark(self, has_records: bool) -> None:
        mark, digest = self._path / paths.FEED_MARK, digest_of(self._names).encode()
        with naming(mark):
            if not (mark.exists() and mark.read_bytes() == digest):
                write_whole(mark, b"" if has_records else digest)


def _finish_files(base: Path, journal: Journal) -> None:
    # The records are renamed last, since they tell a later job what is unfinished.
    if os.path.lexists(drawn := paths.piece_path(base, 0)):
        with naming(drawn):
            drawn.replace(paths.output_path(base, "drawn", is_video=True))
    journal.finish()
