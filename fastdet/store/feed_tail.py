"""Reading a camera's records while its job writes them, from file to file and from job to job."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from fastdet.files import naming
from fastdet.store.paths import unfinished
from fastdet.store.records import Record, is_whole_line, parse_record
from fastdet_kernels.errors import FastdetError


def record_stamps(feed_folder: Path) -> list[str]:
    """The names of a feed's files of records, without `.jsonl`, from the oldest on."""
    files = feed_folder.glob("[!.]*.jsonl*")
    return sorted({x.name.partition(".jsonl")[0] for x in files})


class FeedTail:
    """Gives each record once."""

    def __init__(self, feed_folder: Path, skipped: set[str]) -> None:
        """The files with the `skipped` stamps are not read."""
        self._folder, self._done = feed_folder, skipped
        self._waiting: list[str] = []
        self._offset = self._lines = 0

    def new_records(self) -> Iterator[tuple[str, Record]]:
        """The records that have been added since the last call, each with its file's stamp."""
        while stamp := self._current():
            path = self._folder / f"{stamp}.jsonl"
            # This is asked first, since the job may add lines and then rename the file.
            is_growing = not path.exists() and unfinished(path).exists()
            with naming(path), suppress(FileNotFoundError):
                for record in self._read(unfinished(path) if is_growing else path):
                    yield stamp, record
            if is_growing and len(self._waiting) == 1:
                return
            if not (is_growing and path.exists()):  # Or it was renamed just now, and has more.
                self._done.add(self._waiting.pop(0))
                self._offset = self._lines = 0

    def _current(self) -> str | None:
        if not self._waiting:
            self._waiting = [x for x in record_stamps(self._folder) if x not in self._done]
        return self._waiting[0] if self._waiting else None

    def _read(self, path: Path) -> Iterator[Record]:
        with path.open("rb") as file:
            file.seek(self._offset)
            for line in takewhile(is_whole_line, file):
                self._offset, self._lines = self._offset + len(line), self._lines + 1
                try:
                    yield parse_record(path, self._lines, line)
                except FastdetError as error:
                    warnings.warn(str(error), stacklevel=1)
