"""A feed's records and drawn video, in files that are finished as time goes by."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

import filelock
import numpy as np

from fastdet.files import naming
from fastdet.jobs.journal import Journal
from fastdet.jobs.ledger import digest_of
from fastdet.jobs.paths import FEED_FOLDER, FEED_MARK, output_path, piece_path
from fastdet.jobs.records import Record
from fastdet.media.video.writer import Piece
from fastdet_kernels.errors import FastdetError

_NOMINAL_RATE = Fraction(25)  # The drawn frames keep their own times.
_LONGEST_NAME = 80


def feed_folder(out: Path, label: str) -> Path:
    """Named after the feed. A digest keeps apart the feeds whose readable names are alike."""
    words = re.sub(r"[^A-Za-z0-9.]+", "-", label.partition("://")[2] or label).strip("-.")
    return out / f"{words[:_LONGEST_NAME] or 'stdin'}-{digest_of(label)[:6]}{FEED_FOLDER}"


class RollingFiles:
    """Each file covers one stretch of `seconds` on the clock, and is named by when it began.

    Attributes:
        next_frame: The number that follows the last frame which earlier jobs saved.
    """

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds, self._stretch = folder, seconds, 0.0
        self.next_frame = 0
        self._journal: Journal | None = None
        self._piece: Piece | None = None

    @contextmanager
    def open(self) -> Iterator["RollingFiles"]:
        """Reserve the folder, and finish the files that a killed job left."""
        with naming(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / FEED_MARK).touch()
            try:
                lock = filelock.FileLock(self._folder / ".lock").acquire(blocking=False)
            except filelock.Timeout:
                raise FastdetError(f"{self._folder}: another job is writing here") from None
        with lock:
            for left in sorted(self._folder.glob("*.jsonl.partial")):
                self._begin(left.with_suffix("").with_suffix(""))
                self._finish()
            for latest in sorted(self._folder.glob("*.jsonl"))[::-1]:
                if (journal := Journal(latest)).count:
                    self.next_frame = journal.last_frame() + 1
                    break
            try:
                yield self
            finally:
                self._finish()

    def write(self, record: Record, drawn: np.ndarray | None) -> None:
        self.roll_if_due()
        if self._journal is None:
            now = datetime.now(UTC)
            self._stretch = now.timestamp() // self._seconds
            self._begin(self._folder / f"{now:%Y%m%dT%H%M%S}.{now.microsecond // 1000:03}Z")
        assert self._journal
        self._journal.append(record)
        self._journal.flush()
        if drawn is not None:
            self._piece = self._piece or Piece(
                piece_path(self._base, 0), drawn.shape[:2], _NOMINAL_RATE, Fraction(1), live=True
            )
            self._piece.write(drawn, record["time"] or 0)

    def roll_if_due(self) -> None:
        if self._journal and time.time() // self._seconds != self._stretch:
            self._finish()

    def _begin(self, base: Path) -> None:
        self._base, self._journal = base, Journal(output_path(base, "jsonl", is_video=True))

    def _finish(self) -> None:
        journal, piece, self._journal, self._piece = self._journal, self._piece, None, None
        if piece:
            piece.close()
        if journal:
            # The records are renamed last, since they tell a later job what is unfinished.
            if os.path.lexists(drawn := piece_path(self._base, 0)):
                with naming(drawn):
                    drawn.replace(output_path(self._base, "drawn", is_video=True))
            journal.finish()
