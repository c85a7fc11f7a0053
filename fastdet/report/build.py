"""The work of `fastdet report`: one pass over the records for each thing that is asked for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from fastdet.report import events, pictures
from fastdet.report.folder import ReportFolder
from fastdet.report.page import Page
from fastdet.report.selection import Points, Selection
from fastdet.report.tracks import Crossing, Track, find_tracks


class Progress(Protocol):
    def progress(self, total: int | None) -> AbstractContextManager[None]: ...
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
    results, folder = selection.results, ReportFolder(out)
    for name in "index.html", "events.csv":
        folder.check_free(Path(name))
    tracks, uncounted = None, dict[Path, str]()
    if options.tracks or options.lines:
        tracks, uncounted = find_tracks(selection, options.lines)
    for video, problem in uncounted.items():
        results.fail(video, problem)
    index, page = folder.claim(Path("index.html")), Page(selection, options.lines, tracks)
    with bar.progress(None):
        for_clips = []
        with folder.table("events.csv", events.COLUMNS) as write:
            for source in selection.sources():
                timeline = events.find_events(source, options.gap)
                write(timeline.rows())
                page.add(timeline)
                if options.clips and source.is_video and timeline.events:
                    for_clips.append(timeline.events)
                bar.update(page.frames + page.photos, None)
        if tracks is not None:
            _write_tracks(tracks, folder, has_lines=bool(options.lines))
        for_thumbnails = page.events_by_source() if options.thumbnails else []
        done, total = 0, sum(map(len, (*for_thumbnails, *for_clips)))
        for make, groups, made in (
            (pictures.make_thumbnails, for_thumbnails, page.thumbnails),
            (pictures.make_clips, for_clips, page.clips),
        ):
            for group in groups:
                made.update(make(results, group, folder))
                bar.update(done := done + len(group), total)
        for source in selection.sources() if options.crops else ():
            pictures.make_crops(results, source, folder)
        if options.thumbnails:
            pictures.explain_failures(results)
        page.write(index)
    # A clip or a crop may outlast its source, so it goes only when all of its kind are made anew.
    remade = {"thumbnails": options.thumbnails, "clips": options.clips, "crops": options.crops}
    folder.remove_stale(kind for kind, asked in remade.items() if not asked or results.failures)
    return page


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
