"""The records in an output folder or a JSON Lines file, source by source. Nothing here writes."""

import json
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

from fastdet import catalogue
from fastdet.addresses import is_address
from fastdet.files import OnFailure, SourceError, naming, read_lines, read_text
from fastdet.media.choice import FrameChoice
from fastdet.store import ledger
from fastdet.store.feed_folders import has_only_names
from fastdet.store.fingerprint import Fingerprint
from fastdet.store.inventory import StoredSource, stored_in, superseded
from fastdet.store.kept_pictures import KeptPictures
from fastdet.store.paths import FEED_FOLDER, FEED_MARK, OWN_FILES, damage_note, with_ending
from fastdet.store.records import Record, is_whole_line, parse_record, read_records
from fastdet_kernels.errors import FastdetError

_RUN_AGAIN = "Run `fastdet detect` on it again"
_LONGER_THAN_ANY_VIDEO = 1e9  # Seconds. Unix time passed this in 2001.


@dataclass(eq=False)
class SavedSource:
    """One image, video, camera or run of a pipe, with its saved records."""

    label: str
    """The source's path as its records have it."""
    name: Path
    """A relative path for the files that are made from it."""
    is_video: bool
    records: Iterator[Record]
    """The records can be read once, and only until the next source is asked for."""
    entry: ledger.SourceEntry | None
    is_feed: bool = False
    """The source was a camera or a pipe, which leaves no file to decode."""
    is_camera: bool = False
    """Its records hold Unix times."""
    pictures: KeptPictures | None = None
    """The frames that a camera's job has kept."""
    given_rate: float | None = None
    """The frame rate from which the records' times were made anew, for a video that states none."""


class SavedResults:
    """An output folder, any other folder of JSON Lines files, or one such file.

    Where records of several models are mixed, each class name gets one id, which is its place in
    `names`.

    Attributes:
        settings: The job's settings. They are empty if the folder has no ledger.
        knows_all_names: `names` is complete. If not, a class is a number until a record names it.
        without_records: The sources that a job began and saved nothing for.
        problems: By a source's name, why its results or its pictures are incomplete.
        failures: The messages that have been reported.
    """

    def __init__(
        self, path: Path, on_failure: OnFailure | None = None, moved_to: Path | None = None
    ):
        """Without `on_failure`, a failure raises. `moved_to` is where the sources are now."""
        with naming(path):
            path.stat()
        self.path, self._on_failure, self._moved_to = path, on_failure, moved_to
        self.folder = path if path.is_dir() else path.parent
        self.problems: dict[Path, str] = {}
        self.without_records: list[SavedSource] = []
        self.failures: set[str] = set()
        self._stored: list[StoredSource] = []
        self._loose: list[Path] = []
        settings = ledger.stored_settings(path)
        self.settings = settings or {}
        self._feeds = feed_folders_in(path)
        if settings is not None:
            self._list_stored()
        elif path not in self._feeds:
            self._loose = list(_record_files(path)) if path.is_dir() else [path]
            if not self._loose and not self._feeds:
                raise FastdetError(f"{path}: no results here. `fastdet detect --out` saves them")
        self.names = self._stated_names()
        self._ids = {name: number for number, name in reversed(list(enumerate(self.names)))}
        self._taken_ids = set(range(len(self.names)))
        has_one_model = all(has_only_names(feed, self.names) for feed in self._feeds)
        self.knows_all_names = bool(self.names) and has_one_model

    @property
    def choice(self) -> FrameChoice:
        """Every frame, decoded as the job decoded it."""
        return FrameChoice(track=self.settings.get("track"), value_range=self.settings.get("range"))

    def sources(self, order: Callable[[Path], Any] | None = None) -> Iterator[SavedSource]:
        """`order` is a key that sorts files by their sources' names. Feeds come last."""
        files = self._files()
        for each in sorted(files, key=lambda x: order(x[1])) if order else files:
            yield from self._sources_in(*each)
        for folder in self._feeds:
            yield from self._runs_in(folder)

    def first_sources(self) -> Iterator[SavedSource]:
        """The first source in each file, without feeds. Only its first record is read for this."""
        for each in self._files():
            yield from islice(self._sources_in(*each), 1)

    def learn_all_names(self) -> None:
        """Complete `names` by reading every record, unless the ledger has given them all."""
        for source in () if self.knows_all_names else self.sources():
            deque(source.records, maxlen=0)

    def locate(self, source: SavedSource) -> Path:
        """Find the file that a source's records came from. Raises if it is gone or has changed."""
        if source.is_feed:
            raise FastdetError("a camera or a pipe leaves no file to take pictures from")
        entry, label = source.entry, Path(source.label)
        places = [self.folder.resolve() / entry.location] if entry and entry.location else []
        places += [label, self.folder.resolve().parent / label, self.folder / source.name]
        if self._moved_to:
            tails = (Path(*label.parts[start:]) for start in range(len(label.parts)))
            places[:0] = [self._moved_to / x for x in (*tails, source.name) if not x.anchor]
        files = list(filter(os.path.isfile, places))
        for file in files:
            if entry is None or _is_unchanged(file, entry):
                return file
        if files:
            raise FastdetError("the file has changed since its detection, so it gives no pictures")
        raise FastdetError("the file is not where it was. --sources names the folder that has it")

    def fail(self, name: Path, problem: str) -> None:
        """Report, once, that something asked for cannot be done for one source."""
        if self._on_failure is None:
            raise FastdetError(f"{name}: {problem}")
        if (message := f"{name}: {problem}") not in self.failures:
            self.failures.add(message)
            self.problems[name] = problem
            self._on_failure(SourceError(message, name))

    def _files(self) -> Iterator[tuple[Path, Path, ledger.SourceEntry | None]]:
        """Each file of records that is no feed's, with its source's name and entry."""
        yield from ((x.records, x.name, x.entry) for x in self._stored)
        for file in self._loose:
            name = re.sub(r"\.jsonl(\.partial)?$", "", str(file.relative_to(self.folder)))
            yield file, Path(name), None

    def _list_stored(self) -> None:
        everything, digest = list(stored_in(self.path)), ledger.digest_of(self.settings)
        current = [x for x in everything if x.entry.settings == digest]
        repeats = superseded(current)
        self._stored = [x for x in current if x not in repeats]
        for stored in everything:
            if stored.entry.settings != digest:
                self.problems[stored.name] = f"left out: it had other settings. {_RUN_AGAIN}"
        listed = {ledger.source_entry_path(self.path, x.name) for x in everything}
        for file, name in (x for x in ledger.source_entries(self.path) if x[0] not in listed):
            try:
                self._note_no_records(name, ledger.read_entry(file, ledger.SourceEntry))
            except FastdetError as error:
                self.fail(name, str(error).removeprefix(f"{file}: "))

    def _note_no_records(self, name: Path, entry: ledger.SourceEntry | None) -> None:
        if name not in self.problems and entry:
            self.without_records.append(
                SavedSource(str(name), name, entry.is_video, iter(()), entry)
            )
        self.problems.setdefault(name, f"no results: it failed, or the job stopped. {_RUN_AGAIN}")

    def _sources_in(
        self, file: Path, name: Path, entry: ledger.SourceEntry | None
    ) -> Iterator[SavedSource]:
        if problem := _shortfall(file, entry):
            self.problems.setdefault(name, problem)
        label = None
        for label, records in groupby(self._records(file, name, bool(entry)), itemgetter("source")):
            first = next(records)
            # A file of printed records holds many sources, and is named after none of them.
            own_name = name if entry or Path(label).name == name.name else Path(label)
            is_video, whole = first["time"] is not None, chain([first], records)  # noqa: B031
            is_camera = is_from_camera(first)
            yield SavedSource(
                label, _relative(own_name), is_video, whole, entry, is_camera, is_camera
            )
        if label is None:
            self._note_no_records(name, entry)

    def _runs_in(self, folder: Path) -> Iterator[SavedSource]:
        """Each run of a pipe is a source. A camera's files are one, until its time goes back."""
        stem, runs, last = Path(folder.stem), 0, -math.inf

        def name_of_run() -> Path:
            return with_ending(stem, f"-{runs}" * (runs > 1) + FEED_FOLDER)

        def in_runs() -> Iterator[tuple[Path, Record]]:
            nonlocal runs, last
            for file in _record_files(folder):
                for number, record in enumerate(self._records(file, stem, is_feed=True)):
                    is_new_pipe = not number and not is_address(record["source"])
                    time = record["time"] or 0
                    if is_new_pipe or time < last or not runs:
                        runs += 1
                        name = name_of_run()
                    if is_new_pipe and (problem := _shortfall_of_pipe(file)):
                        self.problems.setdefault(name, problem)
                    last = time
                    yield name, record

        for name, pairs in groupby(in_runs(), itemgetter(0)):
            records = map(itemgetter(1), pairs)
            first = next(records)
            source = SavedSource(first["source"], name, True, chain([first], records), None, True)
            if is_from_camera(first):
                source.is_camera, source.pictures = True, KeptPictures(folder)
            yield source

    def _records(
        self, file: Path, name: Path, keeps_ids: bool = False, is_feed: bool = False
    ) -> Iterator[Record]:
        """A file's records, with ids that fit `names`. `keeps_ids` lets two ids share a name."""
        is_unfinished = file.suffix == ".partial"
        try:
            records = _unfinished_records(file) if is_unfinished else read_records(file, is_feed)
            for record in records:
                for found in () if keeps_ids and self.knows_all_names else record["detections"]:
                    if self._ids.get(found["name"]) != found["class_id"]:
                        found["class_id"] = self._id_of(found["name"], found["class_id"], keeps_ids)
                yield record
        except FastdetError as error:
            if self._on_failure is None:
                raise
            self.fail(name, str(error).replace(str(file), file.name))

    def _id_of(self, name: str, stored_id: int, keeps_id: bool) -> int:
        """The id in `names` of a stored class: its stored id, unless another class has that."""
        names, is_taken = self.names, stored_id in self._taken_ids
        if is_taken and names[stored_id] == name:
            return stored_id
        if name in self._ids and (is_taken or not keeps_id):
            return self._ids[name]
        new_id = len(names) if is_taken else stored_id
        unmet = map(str, range(len(names), new_id))
        self.names = (*names[:new_id], *unmet, name, *names[new_id + 1 :])
        self._ids.setdefault(name, new_id)
        self._taken_ids.add(new_id)
        return new_id

    def _stated_names(self) -> tuple[str, ...]:
        """The folder's own list of names, or a bundled one, if it fits the settings' digest."""
        lists = [read_lines(x, max_mib=1) for x in catalogue.FOLDER.glob("*.names")]
        lists = [list(filter(None, names)) for names in lists]
        with suppress(FastdetError, ValueError):
            lists.append(json.loads(read_text(ledger.names_path(self.path), 64)))
        digest = self.settings.get("names")
        return next((tuple(x) for x in lists if ledger.digest_of(x) == digest), ())


def feed_folders_in(path: Path) -> list[Path]:
    """The folders of cameras and pipes in an output folder, or `path` itself if it is one."""
    inside = [path] if path.name.endswith(FEED_FOLDER) else path.glob(f"*{FEED_FOLDER}")
    return sorted(x for x in inside if x.is_dir() and (x / FEED_MARK).exists())


def is_from_camera(record: Record) -> bool:
    return (record["time"] or 0) > _LONGER_THAN_ANY_VIDEO


def _record_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        is_top = Path(parent) == folder
        feeds = {x for x in folders if is_top and Path(parent, x, FEED_MARK).exists()}
        folders[:] = sorted(x for x in folders if not x.startswith(".") and x not in feeds)
        for name in sorted(files):
            is_converted = name == "detections.jsonl" and OWN_FILES in files and not is_top
            is_records = name.endswith((".jsonl", ".jsonl.partial")) and not name.startswith(".")
            if is_records and not is_converted:
                yield Path(parent, name)


def _unfinished_records(file: Path) -> Iterator[Record]:
    """The whole lines of a file that a job may still be writing, or may have just renamed."""
    with naming(file), (file if file.exists() else file.with_suffix("")).open("rb") as lines:
        for number, line in enumerate(takewhile(is_whole_line, lines), 1):
            yield parse_record(file, number, line)


def _shortfall(file: Path, entry: ledger.SourceEntry | None) -> str | None:
    if file.suffix == ".partial":
        return f"unfinished: only its first frames have results. {_RUN_AGAIN}"
    if entry and entry.damage:
        return f"damaged: {entry.damage}"
    # Version 1, which stored no location, is unsure of every image that is not a JPEG file.
    often_has_pages = file.stem.lower().endswith((".tif", ".tiff", ".gif"))
    if entry and entry.may_lack_pages and (entry.location or often_has_pages):
        return f"its later pages may have no results. {_RUN_AGAIN}"
    return None


def _shortfall_of_pipe(file: Path) -> str | None:
    if file.suffix == ".partial":
        return "unfinished: this run of the pipe has not reached the end of its video"
    with suppress(OSError):
        return f"damaged: {damage_note(file).read_text(errors='replace')}"
    return None


def _is_unchanged(file: Path, entry: ledger.SourceEntry) -> bool:
    now = Fingerprint(file)
    if entry.is_video or not entry.content:  # A copied video is not read in full for a thumbnail.
        return now.resembles(entry.identity)
    return now.matches(entry.identity, entry.content)


def _relative(name: Path) -> Path:
    """`name` without the parts that would lead out of a folder."""
    parts = [x for x in name.parts if x not in (name.anchor, "..")]
    return Path(*parts or "_")
