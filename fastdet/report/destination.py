"""The folder of a report, in which only the files of earlier reports are replaced or removed."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fastdet.files import naming, replacing, write_whole
from fastdet.store.formats import write_csv_rows
from fastdet.store.locks import Busy, locked
from fastdet.store.own_files import read_listing
from fastdet.store.paths import OWN_FILES
from fastdet_kernels.errors import FastdetError

WriteRows = Callable[[Iterable[Sequence[Any]]], None]
LOCK = f"{OWN_FILES}.lock"


@contextmanager
def writing_alone(folder: Path) -> Iterator[None]:
    """Keep other reports and conversions out of `folder`. This leaves no file or folder behind."""
    with naming(folder):
        new_folders = [x for x in (folder, *folder.parents) if not x.exists()]
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / OWN_FILES, seconds=0))
        except Busy:
            raise FastdetError(
                f"{folder}: another report is being written here. Wait, or choose another --out"
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # A lock's file that stays does no harm.
                (folder / LOCK).unlink()
                for made in new_folders:
                    made.rmdir()


class ReportFolder:
    """Where a report is written. Its `OWN_FILES` lists the files that reports have made there."""

    def __init__(self, path: Path) -> None:
        self.path, self._listing = path, path / OWN_FILES
        self._claimed: set[str] = set()
        with naming(self._listing):
            self._earlier = read_listing(path)

    def check_free(self, name: Path) -> None:
        if name.as_posix() not in self._earlier and os.path.lexists(self.path / name):
            raise FastdetError(
                f"{self.path / name}: this is not from a report. Choose another --out"
            )

    def claim(self, name: Path) -> Path:
        """The place for a file of this report. It may hold the same file of an earlier one."""
        path, key = self.path / name, name.as_posix()
        if key not in self._earlier and key not in self._claimed:
            self.check_free(name)
            with naming(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                with self._listing.open("a", encoding="ascii") as listing:
                    listing.write(f"\n{json.dumps(key)}")
        self._claimed.add(key)
        return path

    @contextmanager
    def table(self, name: str, columns: Sequence[str]) -> Iterator[WriteRows]:
        """A CSV file in the form of `fastdet detect`'s, in which text is never a formula."""
        with (
            replacing(self.claim(Path(name))) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            file.write(",".join(columns) + "\n")
            yield lambda rows: write_csv_rows(file, rows)

    def has_earlier(self, *folders: str) -> bool:
        """Whether an earlier report left a file in any of these folders."""
        return any(key.partition("/")[0] in folders for key in self._earlier)

    def remove_stale(self, is_kept: Callable[[Path], bool]) -> None:
        """Remove the earlier reports' files that this one has not claimed, unless they are kept."""
        root = self.path.resolve()
        stale = {x for x in self._earlier - self._claimed if not is_kept(Path(x))}
        for path in (self.path / key for key in stale):
            if path.resolve().is_relative_to(root):
                with suppress(OSError):
                    path.unlink()
                    os.removedirs(path.parent)
        left = sorted((self._earlier | self._claimed) - stale)
        write_whole(self._listing, "\n".join(map(json.dumps, left)).encode())
