"""A video's JSON Lines, which grow a batch at a time and get their real name only when whole."""

import os
import shutil
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO

from fastdet.files import naming
from fastdet.store.paths import unfinished
from fastdet.store.records import Record, is_whole_line, json_line, parse_record
from fastdet_kernels.errors import FastdetError

_STILL_ENDING = b'"still": true}\n'


class Journal:
    """A file of records to append to. Opening it drops the broken lines that a crash left.

    Attributes:
        count: The number of records, including those that wait for `flush`.
        before_last_detected: The number of records before the last one that is not still, as
            the file was when it was opened.
    """

    def __init__(self, path: Path) -> None:
        self.before_last_detected = self._size_before_last_detected = 0
        self._final, self.count = path, 0
        self._file: BinaryIO | None = None
        self._unwritten: list[Record] = []
        with naming(path):
            self.path = path if path.exists() else unfinished(path)
            if not self.path.exists():
                return
            with self.path.open("rb") as file:
                size = 0
                for line in takewhile(is_whole_line, file):
                    if not line.endswith(_STILL_ENDING):
                        self.before_last_detected = self.count
                        self._size_before_last_detected = size
                    self.count, size = self.count + 1, size + len(line)
            if self.path != path:
                os.truncate(self.path, size)

    @property
    def finished(self) -> bool:
        return self.path == self._final

    def last_frame(self) -> int:
        """The frame number of the last record, or -1 if there is none."""
        return self.record(self.count)["frame"] if self.count else -1

    def record(self, number: int) -> Record:
        """The record on the line of this number, counting from 1."""
        with naming(self.path), self.path.open("rb") as file:
            return parse_record(self.path, number, next(islice(file, number - 1, None)))

    def records(self, skipped: int) -> Generator[Record, None, None]:
        """The records after the first `skipped`, without any appended once reading has begun."""
        with naming(self.path), self.path.open("rb") as file:
            for number, line in islice(enumerate(file, 1), skipped, self.count):
                yield parse_record(self.path, number, line)

    def drop_from_last_detected(self) -> None:
        """Remove the last record that is not still, and all after it. Call this before appending.

        `--skip-still` compares later frames with that record's frame, so it has to be read again.
        """
        if self.count and not self.finished:
            self.count = self.before_last_detected
            with naming(self.path):
                os.truncate(self.path, self._size_before_last_detected)

    def copy_from(self, other: "Journal", skipped: int) -> None:
        """Append the other journal's records, apart from the first `skipped`."""
        with naming(self.path), other.path.open("rb") as lines:
            deque(islice(lines, skipped), maxlen=0)
            shutil.copyfileobj(lines, file := self._opened())
            file.flush()
        self.count += other.count - skipped

    def append(self, record: Record) -> None:
        """Add a record. It reaches the file at the next `flush`."""
        self._unwritten.append(record)
        self.count += 1

    def flush(self) -> None:
        records, self._unwritten = self._unwritten, []
        if not records:
            return
        with naming(self.path):
            file = self._opened()
            file.write("".join(map(json_line, records)).encode())
            file.flush()

    def finish(self) -> None:
        self.flush()
        with naming(self.path):
            if self._file or (self.count and not self.finished):
                os.fsync(self._opened().fileno())
            self.close()
            self.path = self.path.replace(self._final)

    def close(self) -> None:
        # Only a job that is stopping has records left. Any that are lost here are made again.
        with suppress(FastdetError):
            self.flush()
        with suppress(OSError):
            if self._file:
                self._file.close()
        self._file = None

    def _opened(self) -> BinaryIO:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("ab")
        return self._file
