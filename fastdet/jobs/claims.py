"""A job's claims on an output folder: which files each source may write, keep or replace."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fastdet.files import absolute, naming, remove
from fastdet.jobs.settings import of_detection
from fastdet.jobs.sources import JobSource, check_not_input
from fastdet.jobs.stored_names import under_stored_names
from fastdet.options import Format
from fastdet.store import ledger, paths
from fastdet.store.fingerprint import Fingerprint
from fastdet.store.formats import export_table, with_file_name
from fastdet.store.inventory import StoredSource, owned_files, page_files, stored_in, superseded
from fastdet.store.ledger import FolderEntry, SourceEntry
from fastdet.store.locks import locked, reserved
from fastdet.store.records import Record, read_records
from fastdet_kernels.errors import FastdetError

_WAYS_ON = "Choose another --out, or add --overwrite"


class Leftovers(NamedTuple):
    """Counts of the stored results that a job leaves in its folder, and its user may not expect."""

    of_other_settings: int = 0
    without_source: int = 0
    renamed: int = 0
    """How many of the results without a source are of a renamed file that has new results."""


@dataclass(frozen=True)
class OutputFolder:
    """An output folder, as one job uses it."""

    path: Path
    settings: dict[str, Any]
    """Every setting that the records depend on, as JSON."""
    names: Sequence[str]
    format: Format
    draw: bool
    overwrite: bool
    inputs: frozenset[Path]
    job_started: int = field(default_factory=time.time_ns)

    def kinds(self, source: JobSource) -> list[str]:
        """The kinds of file that this job makes for a source. All are made from its JSON Lines."""
        kinds = ["jsonl", *["drawn"] * self.draw]
        if self.format == "yolo":  # Trainers look for a.txt beside a.jpg.
            kinds.append("yolo" if source.is_video or source.shares_stem else "short-yolo")
        elif self.format in paths.TABLE_SUFFIXES and source.is_video:
            kinds.append(self.format)
        return kinds

    def entry_path(self, source: JobSource) -> Path:
        return ledger.source_entry_path(self.path, source.name)

    def parts_folder(self, source: JobSource) -> Path:
        return ledger.parts_folder(self.path, source.name)

    @property
    def skips_still(self) -> bool:
        return bool(self.settings.get("skip-still"))

    def export(self, records: Iterable[Record], kind: Format, path: Path) -> None:
        export_table(records, kind, self.names, path, self.skips_still)

    def is_open(self) -> bool:
        return self._own_entry.exists()

    @contextmanager
    def open(self, sources: Sequence[JobSource]) -> Iterator[list[JobSource]]:
        """Reserve the folder for a job's sources, which come back with the names they have here."""
        with naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as reservation:
            with locked(self._own_entry):
                entry = ledger.read_entry(self._own_entry, FolderEntry)
                stored = list(stored_in(self.path))
                is_live = any(source.is_live for source in sources)
                named = list(sources) if is_live else under_stored_names(sources, stored)
                wanted = [str(path) for x in named for path in (x.name, absolute(x.path))]
                digests = [ledger.digest_of(of_detection(self.settings))]
                digests += [] if is_live else [self._digest]
                reservation.enter_context(reserved(self.path, digests, wanted))
                entry = self._for_these_settings(
                    entry or FolderEntry(self.settings), stored, is_live
                )
                is_new = self.format in paths.TABLE_SUFFIXES and self.format not in entry.tables
                if is_new and not all(source.is_video for source in sources):
                    self._take(paths.images_table(self.path, self.format))
                    entry.tables.append(self.format)
                ledger.write_entry(self._own_entry, entry)
                ledger.write_names(self.path, self.names)
            del stored, wanted  # A job is long, and these can be large.
            yield named

    def claim(self, source: JobSource) -> SourceEntry:
        """Enter in the ledger that the source owns its output files, and return its entry.

        Files that are in the way, or come from other settings or content, are refused or removed.
        """
        now = Fingerprint(source.path)
        before = ledger.read_entry(self.entry_path(source), SourceEntry)
        if before and self._keeps_results(source, before, now):
            entry = replace(before, identity=now.identity)
        else:
            entry = SourceEntry(self._digest, now.identity, source.is_video)
            entry.job_started = self.job_started
        entry.content = entry.content or now.content
        entry.name, entry.location = source.name.as_posix(), self._location(source)
        # A rerun on one file, or on a subfolder, does not change where the others start from.
        entry.path_below = max(source.path_below, entry.path_below or "", key=len)
        if added := [kind for kind in self.kinds(source) if kind not in entry.outputs]:
            owned = set(owned_files(self.path, source.name, entry))
            entry.outputs = [*entry.outputs, *added]
            for path in owned_files(self.path, source.name, entry):
                if path not in owned:
                    self._take(path)
        if entry != before:
            self.save_entry(source, entry)
        return entry

    def claim_next_page(self, source: JobSource, entry: SourceEntry) -> None:
        for path in page_files(self.path / source.name, entry, entry.pages):
            self._take(path)
        entry.pages += 1
        self.save_entry(source, entry)

    def save_entry(self, source: JobSource, entry: SourceEntry) -> None:
        ledger.write_entry(self.entry_path(source), entry)

    def finish(self, has_images: bool) -> Leftovers:
        """Rewrite the files that hold all of the folder's finished images, if the job had any."""
        with locked(self._own_entry):
            entry = ledger.read_entry(self._own_entry, FolderEntry)
            tables = entry.tables if entry and has_images else []
            stored = list(stored_in(self.path, needs_all=bool(tables)))
            current = [x for x in stored if x.entry.settings == self._digest]
            repeats = superseded(current)
            images = [x for x in current if not x.entry.is_video and x not in repeats]
            for kind in tables:
                check_not_input(table := paths.images_table(self.path, kind), self.inputs)
                self.export(_records(images, kind), kind, table)
        orphans = [x for x in current if not x.has_source]
        gone = {x.location for x in orphans}
        renamed = gone - {x.location for x in orphans if x not in repeats}
        return Leftovers(len(stored) - len(current), len(gone), len(renamed))

    @cached_property
    def _digest(self) -> str:
        return ledger.digest_of(self.settings)

    @cached_property
    def _real_path(self) -> Path:
        return self.path.resolve()

    @property
    def _own_entry(self) -> Path:
        return ledger.folder_entry_path(self.path)

    def _location(self, source: JobSource) -> str:
        try:
            return os.path.relpath(source.path, self._real_path).replace(os.sep, "/")
        except ValueError:  # It is on another Windows drive.
            return str(absolute(source.path))

    def _for_these_settings(
        self, entry: FolderEntry, stored: list[StoredSource], is_live: bool
    ) -> FolderEntry:
        """The folder's entry for this job. Raises if the stored results have other settings.

        A feed is never read twice, so its job may differ in the settings that only choose frames.
        """
        keys = self.settings | entry.settings
        changed = {key: 1 for key in keys if entry.settings.get(key) != self.settings.get(key)}
        changed = of_detection(changed) if is_live else changed
        if not changed:
            return entry
        if not any(x.entry.settings != self._digest for x in stored):
            has_feeds = any(self.path.glob(f"*{paths.FEED_FOLDER}/*.jsonl*"))
            changed = of_detection(changed) if has_feeds else {}
        if changed and not self.overwrite:
            raise FastdetError(
                f"{self.path}: its results come from other settings "
                f"({', '.join(changed)}). {_WAYS_ON}"
            )
        for kind in entry.tables:
            self._remove(paths.images_table(self.path, kind))
        return FolderEntry(self.settings)

    def _keeps_results(self, source: JobSource, entry: SourceEntry, now: Fingerprint) -> bool:
        """Whether a source's stored results still hold. Stale ones are removed, or this raises."""
        if entry.is_video == source.is_video and now.matches(entry.identity, entry.content):
            if entry.settings == self._digest:
                return True
            cause = "other settings"
        elif now.resembles(entry.identity) and not entry.content:
            cause = "a file with another modification time, whose content was not stored to compare"
        else:
            cause = "another file, or from this one before it changed"
        stale = list(filter(os.path.lexists, owned_files(self.path, source.name, entry)))
        if stale and not self.overwrite:
            raise FastdetError(f"{source.path}: {stale[0]} comes from {cause}. {_WAYS_ON}")
        for path in reversed(stale):
            self._remove(path)
        return False

    def _take(self, path: Path) -> None:
        """Clear the way for a new result. A file that is there raises, unless --overwrite."""
        if os.path.lexists(path):
            check_not_input(path, self.inputs)
            if not self.overwrite:
                raise FastdetError(f"{path}: this exists, and is not from this job. {_WAYS_ON}")
            self._remove(path)

    def _remove(self, path: Path) -> None:
        check_not_input(path, self.inputs)
        with naming(path):
            remove(path)


def _records(images: list[StoredSource], kind: Format) -> Iterator[Record]:
    for image in images:
        path_below = image.entry.path_below or image.name.as_posix()
        for record in read_records(image.records):
            yield with_file_name(record, kind, path_below)
