"""Saving a file's results in an output folder: of an image, a video, or a part of a video."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from fastdet.files import naming, remove, write_whole
from fastdet.jobs.claims import OutputFolder
from fastdet.jobs.feed_writer import FeedWriter, LiveSource
from fastdet.jobs.parts import Part, is_complete, join_parts
from fastdet.jobs.sources import JobSource
from fastdet.jobs.writers import Writer
from fastdet.media.choice import FrameChoice, Position
from fastdet.store import paths
from fastdet.store.drawings import DrawnVideo, pieces_of, remove_pieces, save_drawn_image
from fastdet.store.formats import export_frame_labels, with_file_name, yolo_labels
from fastdet.store.journal import Journal
from fastdet.store.ledger import SourceEntry
from fastdet.store.locks import SECONDS_FOR_WORKERS_TO_LEAVE, Busy, locked
from fastdet.store.records import Record, json_line, read_records
from fastdet_kernels.errors import FastdetError


class _FileWriter(Writer):
    """Claims a file's entry in the ledger, and finds which of its outputs are missing."""

    def __init__(self, folder: OutputFolder, source: JobSource) -> None:
        super().__init__(source)
        self._folder, self._base = folder, folder.path / source.name
        self._records = paths.output_path(self._base, "jsonl", source.is_video)

    def open(self) -> None:
        self._entry = self._claim()
        wanted = {
            kind: paths.output_path(self._base, kind, self.source.is_video)
            for kind in self._folder.kinds(self.source)
        }
        with naming(self._records):
            if self._records.exists() and not self._records.stat().st_size:  # After a power cut.
                self._records.unlink()
            self._missing = {kind: path for kind, path in wanted.items() if not path.exists()}
        self.draws = "drawn" in self._missing
        self.needs_frames = self.draws or "jsonl" in self._missing

    def _claim(self) -> SourceEntry:
        return self._folder.claim(self.source)

    def _save_entry(self) -> None:
        self._folder.save_entry(self.source, self._entry)


class _ImageWriter(_FileWriter):
    """Saves an image's results. Its records are written together, after its last page."""

    def open(self) -> None:
        super().open()
        further_pages, self._has_new_pages = range(1, self._entry.pages), False
        self.needs_frames |= self._entry.may_lack_pages or any(map(self.draws_page, further_pages))
        self._pages: list[Record] = []
        if self.needs_frames and "jsonl" not in self._missing:
            self._pages = list(read_records(self._records))
            self.stored = iter(self._pages.copy())
            self.label = self._pages[0]["source"]

    def draws_page(self, page: int) -> bool:
        is_drawn = page < self._entry.pages and os.path.exists(paths.page_drawing(self._base, page))  # noqa: PTH110
        return self._folder.draw and not is_drawn

    def write(self, record: Record, drawn: np.ndarray | None) -> None:
        page = record["frame"]
        if page == self._entry.pages:
            self._folder.claim_next_page(self.source, self._entry)
        if page == len(self._pages):
            self._pages.append(record)
            self._has_new_pages = True
        if drawn is not None:
            save_drawn_image(drawn, paths.page_drawing(self._base, page))

    def finish(self) -> None:
        labels = paths.labels_folder(self._base)
        if self.damage:  # So that each run tries the rest again, and says what is wrong.
            self._note_lacking_pages(True)
        if self._has_new_pages:
            if len(self._pages) > 1 and {"yolo", "short-yolo"} & set(self._entry.outputs):
                with naming(labels):
                    remove(labels)
            write_whole(self._records, "".join(map(json_line, self._pages)).encode())
        self._note_lacking_pages(bool(self.damage))
        if path := self._missing.get("yolo") or self._missing.get("short-yolo"):
            # A trainer that opens the image gets its first page.
            first_page = list(read_records(self._records))[:1]
            write_whole(path, "".join(map(yolo_labels, first_page)).encode())
        if self._folder.format == "yolo" and self._entry.pages > 1 and not os.path.exists(labels):  # noqa: PTH110
            export_frame_labels(read_records(self._records), self.source.name.stem, labels)

    def _note_lacking_pages(self, may_lack_pages: bool) -> None:
        if self._entry.may_lack_pages != may_lack_pages:
            self._entry.may_lack_pages = may_lack_pages
            self._save_entry()


class _VideoWriter(_FileWriter):
    """Saves a video's results. Records are appended as they come, so a later run can resume."""

    def __init__(self, folder: OutputFolder, choice: FrameChoice, source: JobSource) -> None:
        super().__init__(folder, source)
        self._choice = choice
        self._video: DrawnVideo | None = None

    def open(self) -> None:
        _lock(self._held, self._folder.entry_path(self.source), self.source)
        super().open()
        self.damage = self._entry.damage
        if self._folder.draw:
            self._remove_useless_pieces()
        if not self.needs_frames:
            return
        self._journal = self._held.enter_context(closing(Journal(self._records)))
        if self._folder.skips_still:
            self._journal.drop_from_last_detected()
        self._count = recorded = self._journal.count
        if self.draws:
            self._video = DrawnVideo(self._base, recorded, self._choice)
            self._held.callback(self._video.close)
            self._count = self._video.frames
        if recorded:
            last = self._journal.record(max(1, self._count))
            self.label = last["source"]
            self.after = _position(last) if self._count else None
        if self._count < recorded:  # The drawing catches up first.
            self.stored = self._held.enter_context(closing(self._journal.records(self._count)))

    def note_damage(self, problem: str) -> None:
        if self.damage is None:
            self.damage = self._entry.damage = problem
            self._save_entry()

    def write(self, record: Record, drawn: np.ndarray | None) -> None:
        assert self._journal
        self._count += 1
        if self._count > self._journal.count:
            if self._journal.finished:
                raise FastdetError(f"{self._records}: frames are missing. Delete it to redo it")
            self._journal.append(record)
        if self._video and drawn is not None:
            self._journal.flush()  # The drawing must never be ahead of the records.
            self._video.write(drawn, record["time"] or 0, self.info)

    def finish(self) -> None:
        if self._journal:
            self._journal.finish()
        if self._video:
            self._video.finish(self.info, (x["time"] or 0 for x in read_records(self._records)))
        records, kind = read_records(self._records), self._folder.format
        if kind == "yolo" and kind in self._missing:
            export_frame_labels(records, self.source.name.stem, self._missing[kind])
        elif kind in paths.TABLE_SUFFIXES and kind in self._missing:
            named = (with_file_name(x, kind, self.source.path_below) for x in records)
            self._folder.export(named, kind, self._missing[kind])

    def _claim(self) -> SourceEntry:
        entry = super()._claim()
        if entry.cuts or os.path.exists(self._folder.parts_folder(self.source)):  # noqa: PTH110
            self.counted_until, self.discarded = join_parts(self._folder, self.source, entry)
        return entry

    def _remove_useless_pieces(self) -> None:
        if not self.draws:  # A kill came just after they were joined.
            remove_pieces(pieces_of(self._base))
        if self._entry.pieces:  # Version 1 cut them anywhere, and Ctrl-C could spoil them.
            remove_pieces([paths.piece_path(self._base, start) for start in self._entry.pieces])
            self._entry.pieces = []
            self._save_entry()


class _PartWriter(Writer):
    """Saves the records of one part of a video. Only the last part finishes its journal."""

    def __init__(self, folder: OutputFolder, part: Part) -> None:
        super().__init__(part)
        self._folder, self._part = folder, part
        self.label, self.after = part.stored_label, part.after
        self.until = part.until.frame if part.until else self.until

    def open(self) -> None:
        part = self._part
        _lock(self._held, part.records if part.after else self._folder.entry_path(part), part)
        journal = self._held.enter_context(closing(Journal(part.records)))
        self.needs_frames = not is_complete(journal, part.until)
        if self.needs_frames:
            self._journal = journal
            if self._folder.skips_still:
                journal.drop_from_last_detected()
            self.after = _position(journal.record(journal.count)) if journal.count else self.after

    def note_damage(self, problem: str) -> None:
        raise FastdetError(problem)  # The rest is left to one worker, which will report it.

    def write(self, record: Record, drawn: np.ndarray | None) -> None:
        assert self._journal
        self._journal.append(record)

    def finish(self) -> None:
        if self._journal and self._part.until is None:
            self._journal.finish()


def _lock(held: ExitStack, path: Path, video: JobSource) -> None:
    try:
        held.enter_context(locked(path, SECONDS_FOR_WORKERS_TO_LEAVE))
    except Busy:
        raise FastdetError(f"{video.path}: another run is working on it") from None


def _position(record: Record) -> Position:
    return Position(record["frame"], record["time"] or 0)


def folder_writer(folder: OutputFolder, choice: FrameChoice, source: JobSource) -> Writer:
    """The writer that saves this kind of source in an output folder."""
    if isinstance(source, LiveSource):
        return FeedWriter(folder, source)
    if isinstance(source, Part):
        return _PartWriter(folder, source)
    return _VideoWriter(folder, choice, source) if source.is_video else _ImageWriter(folder, source)
