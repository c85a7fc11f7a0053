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
from fastdet.media.jpeg_files import save_jpeg
from fastdet.options import Format
from fastdet.report.clocks import Clocks
from fastdet.report.destination import LOCK, ReportFolder, WriteRows
from fastdet.report.pictures import (
    failing_alone,
    seeker_of,
    why_no_pictures,
    with_pictures,
)
from fastdet.report.safe_names import safe_name
from fastdet.report.selection import Selection
from fastdet.report.splitting import validation_pictures
from fastdet.store import paths
from fastdet.store.drawings import DrawnVideo, draw_record, save_drawn_image
from fastdet.store.formats import (
    COLUMNS,
    export_frame_labels,
    export_table,
    with_file_name,
    yolo_labels,
)
from fastdet.store.own_files import SPLITS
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
        export_table(records, kind, self._selection.names, path, has_stills)

    def export_dataset(self, kind: Format, validation_share: float) -> Counter[str]:
        """Write pictures and labels in the layout of COCO or of YOLO. Returns each split's size."""
        ids, every_name = self._selection.class_ids(), self._selection.names
        names, numbers = [every_name[x] for x in ids], {x: new for new, x in enumerate(ids)}
        usable = (x for x in self._for_dataset() if not why_no_pictures(self._results, x))
        validation = validation_pictures(usable, Clocks(self._selection), validation_share)
        splits, sizes, taken = SPLITS[: 1 + bool(validation)], Counter[str](), set[str]()

        def saved_as_images(split: str, write_origins: WriteRows) -> Iterator[Record]:
            """Save each picture under a unique name, and yield the record of that photo."""
            for source in self._for_dataset():
                own = (
                    x
                    for x in source.records
                    if ((x["source"], x["frame"]) in validation) == (split == "val")
                )
                with failing_alone(self._results, source):
                    for record, bgr in with_pictures(self._results, source, own):
                        name = _unique_name(source, record["frame"], taken)
                        save_jpeg(bgr, self._out / "images" / split / name)
                        write_origins(
                            [(name, record["source"], record["frame"], record["time"], split)]
                        )
                        sizes[split] += 1
                        found = [x for x in record["detections"] if x["class_id"] in numbers]
                        found = [x | {"class_id": numbers[x["class_id"]]} for x in found]
                        yield record | {
                            "source": name,
                            "frame": 0,
                            "time": None,
                            "detections": found,
                        }

        with ReportFolder(self._out).table("origins.csv", ("file", *COLUMNS[:3], "split")) as write:
            for split in splits:
                records = saved_as_images(split, write)
                if kind == "coco":
                    path = self._out / "annotations" / f"instances_{split}.json"
                    export_table(records, kind, names, path)
                    continue
                for record in records:
                    path = Path(self._out, "labels", split, record["source"]).with_suffix(".txt")
                    write_whole(path, yolo_labels(record).encode())
        if kind == "yolo":
            settings = {**{x: f"images/{x}" for x in splits}, "names": dict(enumerate(names))}
            text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
            write_whole(self._out / "data.yaml", text.encode())
        return sizes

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

    def _for_dataset(self) -> Iterator[SavedSource]:
        for source in self._sources(as_objects=True):
            # A still frame repeats an earlier one, and its boxes were not found in it.
            yield replace(source, records=(x for x in source.records if not x.get("still")))

    def _draw(self, source: SavedSource, labels: bool) -> None:
        results, base = self._results, self._out / source.name
        pairs = with_pictures(results, source, source.records)
        names = self._selection.names
        drawings = ((record, draw_record(record, names, bgr, labels)) for record, bgr in pairs)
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
