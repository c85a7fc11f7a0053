"""The work of `fastdet convert`: saved results in another format, drawn, or as a dataset."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import yaml

from fastdet.files import naming, write_whole
from fastdet.media.choice import FrameChoice
from fastdet.options import Format
from fastdet.report.destination import LOCK, ReportFolder
from fastdet.report.pictures import (
    failing_alone,
    save_jpeg,
    seeker_of,
    why_no_pictures,
    with_pictures,
)
from fastdet.report.safe_names import safe_name
from fastdet.report.selection import Selection
from fastdet.store import paths
from fastdet.store.drawings import DrawnVideo, draw_record, save_drawn_image
from fastdet.store.formats import (
    COLUMNS,
    export_frame_labels,
    export_table,
    with_file_name,
    yolo_labels,
)
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedResults, SavedSource
from fastdet.written_paths import comparable
from fastdet_kernels.errors import FastdetError


def check_has_pictures(results: SavedResults, flag: str) -> None:
    """Raise if no source can give the pictures that `flag` needs."""
    first = None
    for source in results.sources():
        if not (problem := why_no_pictures(results, source)):
            return
        advice = ". Record the video, and run `fastdet detect` on that file" * source.is_feed
        first = first or f"{source.name}: {problem}{advice}"
    if first:
        raise FastdetError(f"{flag} needs pictures, and no source has any. {first}")


class Converter:
    """Writes into a new folder, so that labels which someone has corrected are never replaced."""

    def __init__(
        self,
        selection: Selection,
        out: Path,
        fps: float | None,
        update: Callable[[int, None], None],
    ) -> None:
        """`fps` thins a video's records. `update` is told how many records have been read."""
        with naming(out):
            if out.exists() and any(x.name != LOCK for x in out.iterdir()):
                raise FastdetError(f"{out}: this folder is not empty. Choose another --out")
        self._selection, self._results, self._out = selection, selection.results, out
        self._choice, self._update, self._count = FrameChoice(fps=fps), update, count(1)
        self._results.learn_all_names()  # COCO's file begins with them.
        write_whole(out / paths.OWN_FILES, b"")

    def export(self, kind: Format) -> None:
        if kind == "yolo":
            stems = Counter(_stem(x) for x in self._results.sources() if not x.is_video)
            for source in self._sources():
                self._write_labels(source, shares_stem=stems[_stem(source)] > 1)
            return
        records = (
            with_file_name(record, kind, _path_below(source))
            for source in self._sources()
            for record in source.records
        )
        path = self._out / f"detections{paths.TABLE_SUFFIXES.get(kind, '.jsonl')}"
        has_stills = bool(self._results.settings.get("skip-still"))
        export_table(records, kind, self._results.names, path, has_stills)

    def export_dataset(self, kind: Format) -> None:
        """Write pictures and labels as one split, `train`, in the layout of COCO or of YOLO."""
        names = self._results.names
        if kind == "coco":
            path = self._out / "annotations" / "instances_train.json"
            export_table(self._saved_as_images(), kind, names, path)
            return
        for record in self._saved_as_images():
            path = Path(self._out, "labels", "train", record["source"]).with_suffix(".txt")
            write_whole(path, yolo_labels(record).encode())
        settings = {"train": "images/train", "val": "images/train", "names": dict(enumerate(names))}
        text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
        write_whole(self._out / "data.yaml", text.encode())

    def draw(self, labels: bool) -> None:
        for source in self._sources():
            with failing_alone(self._results, source):
                self._draw(source, labels)

    def _sources(self, as_objects: bool = False) -> Iterator[SavedSource]:
        for source in self._selection.objects() if as_objects else self._selection.sources():
            yield replace(source, records=self._thinned(source.records))

    def _thinned(self, records: Iterable[Record]) -> Iterator[Record]:
        previous = None  # It stays so for an image, whose pages are then all wanted.
        for record in records:
            self._update(next(self._count), None)
            if self._choice.wants(record["frame"], record["time"] or 0, previous):
                yield record
            previous = record["time"]

    def _write_labels(self, source: SavedSource, shares_stem: bool) -> None:
        """Write a source's YOLO labels, under the names that `fastdet detect` gives them."""
        base, records = self._out / source.name, source.records
        if not source.is_video:
            pages = list(records)
            kind = "yolo" if shares_stem else "short-yolo"
            write_whole(paths.output_path(base, kind, False), yolo_labels(pages[0]).encode())
            if len(pages) == 1:
                return
            records = iter(pages)
        export_frame_labels(records, source.name.stem, paths.labels_folder(base))

    def _saved_as_images(self) -> Iterator[Record]:
        """Save each record's picture under a unique name, and yield the record of that photo."""
        taken: set[str] = set()
        with ReportFolder(self._out).table("origins.csv", ("file", *COLUMNS[:3])) as write:
            for source in self._sources(as_objects=True):
                # A still frame repeats an earlier one, and its boxes were not found in it.
                records = (x for x in source.records if not x.get("still"))
                with failing_alone(self._results, source):
                    for record, bgr in with_pictures(self._results, source, records):
                        name = _unique_name(source, record["frame"], taken)
                        save_jpeg(bgr, self._out / "images" / "train" / name)
                        write([(name, record["source"], record["frame"], record["time"])])
                        yield record | {"source": name, "frame": 0, "time": None}

    def _draw(self, source: SavedSource, labels: bool) -> None:
        results, base = self._results, self._out / source.name
        pairs = with_pictures(results, source, source.records)
        drawings = (
            (record, draw_record(record, results.names, bgr, labels)) for record, bgr in pairs
        )
        if not source.is_video:
            for record, bgr in drawings:
                save_drawn_image(bgr, paths.page_drawing(base, record["frame"]))
            return
        info = seeker_of(results, source).info
        sampling = results.settings.get("stride", 1), results.settings.get("fps")
        choice = self._choice if self._choice.fps else FrameChoice(*sampling)
        with closing(DrawnVideo(base, 0, choice)) as video:
            for record, bgr in drawings:
                video.write(bgr, record["time"] or 0, info)
            video.finish(info)


def _unique_name(source: SavedSource, frame: int, taken: set[str]) -> str:
    """A picture's name in a dataset. Datumaro needs distinct stems, and some disks ignore case."""
    stem = safe_name(source.name.with_suffix("").as_posix())
    stem += f"_{frame:06}" if source.is_video or frame else ""
    stem += f"~{len(taken)}" if comparable(stem) in taken else ""
    taken.add(comparable(stem))
    return f"{stem}.jpg"


def _stem(source: SavedSource) -> str:
    return str(source.name.with_suffix("")).casefold()


def _path_below(source: SavedSource) -> str:
    return (source.entry and source.entry.path_below) or source.name.as_posix()
