"""Which sources have results in an output folder, and which files belong to each."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from fastdet.files import absolute
from fastdet.interrupts import stop_if_interrupted
from fastdet.store import ledger, paths
from fastdet.store.drawings import pieces_of
from fastdet.store.fingerprint import size_and_ends
from fastdet.store.records import read_records
from fastdet_kernels.errors import FastdetError


@dataclass(eq=False)
class StoredSource:
    """One source's records in an output folder, finished or not."""

    real_folder: Path
    name: Path
    records: Path
    entry: ledger.SourceEntry

    @cached_property
    def label(self) -> Path:
        """The source's path as its records have it, which is as it was typed."""
        with suppress(FastdetError, StopIteration), closing(read_records(self.records)) as records:
            return Path(next(records)["source"])
        return self.name

    @cached_property
    def location(self) -> Path:
        """Where the source was when a job last met it."""
        stated = self.entry.location
        return absolute(self.real_folder / stated if stated else self.label)

    @cached_property
    def size_now(self) -> int | None:
        """The size of the file that is at the source's `location` now, or None without one."""
        with suppress(OSError):
            return self.location.stat().st_size
        return None

    @property
    def has_source(self) -> bool:
        return self.size_now is not None or os.path.exists(self.label)  # noqa: PTH110


def stored_in(folder: Path, needs_all: bool = False) -> Iterator[StoredSource]:
    """Each source that has records in `folder`. A damaged entry raises only with `needs_all`."""
    real_folder = folder.resolve()
    for path, file_name in ledger.source_entries(folder):
        stop_if_interrupted()
        entry = None
        with nullcontext() if needs_all else suppress(FastdetError):
            entry = ledger.read_entry(path, ledger.SourceEntry)
        if entry:
            name = Path(entry.name or file_name)
            records = paths.output_path(folder / name, "jsonl", entry.is_video)
            if present := next(filter(os.path.exists, (records, paths.unfinished(records))), None):
                yield StoredSource(real_folder, name, present, entry)


def owned_files(folder: Path, name: Path, entry: ledger.SourceEntry) -> list[Path]:
    """The files that a source's entry says it owns, whether or not they are written yet."""
    base = folder / name
    files = [paths.output_path(base, kind, entry.is_video) for kind in entry.outputs]
    for page in range(1, entry.pages):
        files += page_files(base, entry, page)
    if entry.is_video and "jsonl" in entry.outputs:
        files.append(paths.unfinished(paths.output_path(base, "jsonl", True)))
    if entry.cuts:
        files.append(ledger.parts_folder(folder, name))
    if entry.is_video and "drawn" in entry.outputs:
        files += [*pieces_of(base), *(paths.piece_path(base, x) for x in entry.pieces)]
    return files


def page_files(base: Path, entry: ledger.SourceEntry, page: int) -> Iterator[Path]:
    """The files that a page after the first adds to an image's results."""
    if "drawn" in entry.outputs:
        yield paths.page_drawing(base, page)
    if page == 1 and {"yolo", "short-yolo"} & set(entry.outputs):
        yield paths.labels_folder(base)


def superseded(stored: Sequence[StoredSource]) -> set[StoredSource]:
    """The results that newer ones replace, as their file was renamed or done under two names."""
    alike = defaultdict[object, list[StoredSource]](list)
    for each in stored:
        alike[size_and_ends(each.entry.identity)].append(each)
    return {x for group in alike.values() if len(group) > 1 for x in _superseded_among(group)}


def _superseded_among(alike: list[StoredSource]) -> Iterator[StoredSource]:
    """Among the results of files with the same size and ends, those that newer results replace.

    Equal files that exist together are copies, and each counts. A file that is gone was renamed if
    an equal one was first met later.
    """
    by_location: dict[Path, StoredSource] = {}
    for each in sorted(alike, key=lambda x: x.entry.location is None):
        if by_location.setdefault(each.location, each) is not each:
            yield each
    here = {x for x in by_location.values() if x.size_now == x.entry.identity[0]}
    identities_here = {tuple(x.entry.identity) for x in here}

    def kept_its_time(each: StoredSource) -> bool:  # A renamed file keeps its time.
        return each not in here and tuple(each.entry.identity) in identities_here

    def arrival(each: StoredSource) -> int:  # Format version 1 stored no time of arrival.
        return each.entry.job_started or -kept_its_time(each)

    # The content digests of files that came later. Each can be the new name of one missing file.
    newcomers: list[str | None] = []
    for _, group in groupby(sorted(by_location.values(), key=arrival, reverse=True), arrival):
        peers = sorted(group, key=kept_its_time, reverse=True)
        for each in (x for x in peers if x not in here):
            content = each.entry.content
            if content in newcomers or (content is None and newcomers):
                newcomers.remove(content if content in newcomers else newcomers[0])
                yield each
        newcomers += (x.entry.content for x in peers)
