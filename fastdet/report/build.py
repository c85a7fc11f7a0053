"""The work of `fastdet report`: one pass over the records for each thing that is asked for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from fastdet.report import events, pictures
from fastdet.report.destination import ReportFolder, writing_alone
from fastdet.report.page import Page
from fastdet.report.safe_names import distinct_names
from fastdet.report.selection import Points, Selection
from fastdet.report.tracks import Crossing, Track, find_tracks


class Progress(Protocol):
    def progress(self) -> AbstractContextManager[None]: ...
    def update(self, done: int, total: int | None) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    gap: float = 1.0
    lines: Sequence[Points] = ()
    tracks: bool = False
    thumbnails: bool = True
    clips: bool = False
    crops: bool = False


def build_report(selection: Selection, out: Path, options: ReportOptions, bar: Progress) -> Page:
    with writing_alone(out):
        return _build(selection, ReportFolder(out), options, bar)


def _build(
    selection: Selection, folder: ReportFolder, options: ReportOptions, bar: Progress
) -> Page:
    results = selection.results
    for name in "index.html", "events.csv":
        folder.check_free(Path(name))
    tracks, uncounted = None, dict[Path, str]()
    if options.tracks or options.lines:
        tracks, uncounted = find_tracks(selection, options.lines)
    index, page = folder.claim(Path("index.html")), Page(selection, options.lines, tracks)
    replaces_cuts = (options.clips or options.crops) and folder.has_earlier("clips", "crops")
    with bar.progress():
        for_clips, gone = [], set[Path]()
        with folder.table("events.csv", events.COLUMNS) as write:
            for source in selection.sources():
                timeline = events.find_events(source, options.gap)
                write(timeline.rows())
                page.add(timeline)
                if options.clips and source.is_video and timeline.events:
                    for_clips.append(timeline.events)
                if replaces_cuts and pictures.why_no_pictures(results, source):
                    gone.add(source.name)
                bar.update(page.frames + page.photos, None)
        if tracks is not None:
            _write_tracks(tracks, folder, has_lines=bool(options.lines))
        file_names = distinct_names({*results.names, *page.totals})
        for_thumbnails = page.events_by_source() if options.thumbnails else []
        done, total = 0, sum(map(len, (*for_thumbnails, *for_clips)))
        for group in for_thumbnails:
            page.thumbnails |= pictures.make_thumbnails(results, group, folder)
            bar.update(done := done + len(group), total)
        for group in for_clips:
            page.clips |= pictures.make_clips(results, group, folder, file_names)
            bar.update(done := done + len(group), total)
        for source in selection.sources() if options.crops else ():
            pictures.make_crops(results, source, folder, file_names)
        failed = {x for x, why in results.problems.items() if f"{x}: {why}" in results.failures}
        for video, problem in uncounted.items():
            both = dict.fromkeys((problem, results.problems.get(video, problem)))
            results.fail(video, ". Also, ".join(both))
        if options.thumbnails:
            pictures.explain_failures(results)
        page.write(index)
    folder.remove_stale(partial(_is_kept, options, gone | failed))
    return page


def _is_kept(options: ReportOptions, not_remade: set[Path], file: Path) -> bool:
    """Whether an earlier report's file stays. A picture may outlast its source."""
    kind = file.parts[0] if file.parts else ""
    if kind == "thumbnails":  # Their names do not tell their sources.
        return not options.thumbnails or bool(not_remade)
    if kind in ("clips", "crops"):
        is_asked_for = options.clips if kind == "clips" else options.crops
        return not is_asked_for or pictures.is_cut_from(file, not_remade)
    return kind == "origins.csv"  # A dataset's.


def _write_tracks(tracks: list[Track], folder: ReportFolder, has_lines: bool) -> None:
    with folder.table("tracks.csv", (*events.COLUMNS[:5], "track")) as write:
        write((x.source.label, x.start, x.end, x.name, x.score, x.number) for x in tracks)
    if has_lines:
        with folder.table("crossings.csv", ("source", *Crossing._fields, "track")) as write:
            for source, group in groupby(tracks, attrgetter("source")):
                rows = (
                    (source.label, *x, track.number) for track in group for x in track.crossings
                )
                write(sorted(rows))
