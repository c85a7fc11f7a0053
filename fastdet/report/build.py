"""The work of `fastdet report`. Events and arrivals share one pass over the records."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from fastdet.report import arrivals, counts, events, pictures
from fastdet.report.clocks import Clocks, clock_cells
from fastdet.report.counts import Counted, Counts
from fastdet.report.destination import ReportFolder, writing_alone
from fastdet.report.events import ClassEvent
from fastdet.report.findings import Findings
from fastdet.report.page import write_page
from fastdet.report.safe_names import distinct_names
from fastdet.report.selection import Points, Selection
from fastdet.report.tracks import Crossing, Track, find_tracks
from fastdet.store.saved_results import SavedSource


class Progress(Protocol):
    def progress(self) -> AbstractContextManager[None]: ...
    def update(self, done: int, total: int | None) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    gap: float = 1.0
    lines: Sequence[Points] = ()
    tracks: bool = False
    arrivals: bool = False
    every: int | None = None
    """The seconds in each period of the counts."""
    clock: str | None = None
    """The format of the times in files' names."""
    thumbnails: bool = True
    clips: bool = False
    crops: bool = False


def build_report(
    selection: Selection, out: Path, options: ReportOptions, bar: Progress
) -> Findings:
    with writing_alone(out):
        return _build(selection, ReportFolder(out), options, bar)


def _build(
    selection: Selection, folder: ReportFolder, options: ReportOptions, bar: Progress
) -> Findings:
    results, clocks = selection.results, Clocks(selection, options.clock)
    wanted = {"arrivals.csv": options.arrivals, "counts.csv": options.every}
    for name in "index.html", "events.csv", *filter(wanted.get, wanted):
        folder.check_free(Path(name))
    found = Findings(selection, clocks, options.lines)
    found.counts = Counts(options.every, clocks) if options.every else None
    uncounted: dict[Path, str] = {}
    if options.tracks or options.lines:
        found.tracks, uncounted = find_tracks(selection, options.lines)
    index = folder.claim(Path("index.html"))
    with bar.progress():
        for_clips, gone = _read_records(found, folder, options, bar)
        if found.tracks is not None:
            _write_tracks(found.tracks, folder, clocks, has_lines=bool(options.lines))
        if found.counts:
            _write_counts(found.counts, found, folder)
        _make_pictures(found, for_clips, folder, options, bar)
        failed = {x for x, why in results.problems.items() if f"{x}: {why}" in results.failures}
        for video, problem in uncounted.items():
            both = dict.fromkeys((problem, results.problems.get(video, problem)))
            results.fail(video, ". Also, ".join(both))
        if options.thumbnails:
            pictures.explain_failures(results)
        write_page(found, index)
    clocks.warn_of_doubts()
    folder.remove_stale(partial(_is_kept, options, gone | failed))
    return found


def _read_records(
    found: Findings, folder: ReportFolder, options: ReportOptions, bar: Progress
) -> tuple[Sequence[ClassEvent], set[Path]]:
    """Write the events and the arrivals. Returns those to cut clips of, and the missing sources."""
    selection, clocks = found.selection, found.clocks
    replaces_cuts = (options.clips or options.crops) and folder.has_earlier("clips", "crops")
    timelines = arrivals.Timelines(selection, clocks) if options.arrivals else None
    sources = selection.unselected(timelines.order if timelines else None)
    for_clips, gone = list[ClassEvent](), set[Path]()
    with folder.table("events.csv", events.COLUMNS) as write:
        for source in map(timelines.watching, sources) if timelines else sources:
            timeline = events.find_events(selection.narrowed(source), options.gap)
            pages, others = timeline.pages_without_events, selection.with_other_things
            empty_pages = [x for x in pages if (source.label, x) not in others]
            write(timeline.rows(clocks.of(source), empty_pages))
            found.add(timeline, is_empty=len(empty_pages) == len(pages))
            if options.clips and source.is_video and not timelines:
                for_clips += timeline.events
            if replaces_cuts and pictures.why_no_pictures(selection.results, source):
                gone.add(source.name)
            bar.update(found.frames + found.photos, None)
    if timelines:
        found.arrivals = timelines.arrivals()
        with folder.table("arrivals.csv", arrivals.COLUMNS) as write:
            write(x.row(clocks.of(x.source)) for x in found.arrivals)
    return found.arrivals if options.clips and found.arrivals else for_clips, gone


def _make_pictures(
    found: Findings,
    for_clips: Sequence[ClassEvent],
    folder: ReportFolder,
    options: ReportOptions,
    bar: Progress,
) -> None:
    results = found.selection.results
    file_names = distinct_names({*found.selection.names, *found.event_totals})
    shown = [*found.shown_arrivals(), *found.shown_events()] if options.thumbnails else []
    done, total = 0, len(shown) + len(for_clips)
    for group in _by_source(shown):
        found.thumbnails |= pictures.make_thumbnails(results, group, folder)
        bar.update(done := done + len(group), total)
    for group in _by_source(for_clips):
        found.clips |= pictures.make_clips(results, group, folder, file_names)
        bar.update(done := done + len(group), total)
    for source in found.selection.sources() if options.crops else ():
        pictures.make_crops(results, source, folder, file_names)


def _by_source(everything: Iterable[ClassEvent]) -> Iterable[list[ClassEvent]]:
    groups: dict[SavedSource, list[ClassEvent]] = {}
    for event in everything:
        groups.setdefault(event.source, []).append(event)
    return groups.values()


def _is_kept(options: ReportOptions, not_remade: set[Path], file: Path) -> bool:
    """Whether an earlier report's file stays. A picture may outlast its source."""
    kind = file.parts[0] if file.parts else ""
    if kind == "thumbnails":  # Their names do not tell their sources.
        return not options.thumbnails or bool(not_remade)
    if kind in ("clips", "crops"):
        is_asked_for = options.clips if kind == "clips" else options.crops
        return not is_asked_for or pictures.is_cut_from(file, not_remade)
    return kind == "origins.csv"  # A dataset's.


def _write_tracks(
    tracks: list[Track], folder: ReportFolder, clocks: Clocks, has_lines: bool
) -> None:
    def clock(source: SavedSource, time: float) -> str | None:
        return clock_cells(clocks.of(source), time, None)[0]

    with folder.table("tracks.csv", (*events.COLUMNS[:5], "track", "clock")) as write:
        write(
            (x.source.label, x.start, x.end, x.name, x.score, x.number, clock(x.source, x.start))
            for x in tracks
        )
    if has_lines:
        with folder.table(
            "crossings.csv", ("source", *Crossing._fields, "track", "clock")
        ) as write:
            for source, group in groupby(tracks, attrgetter("source")):
                rows = sorted((*x, track.number) for track in group for x in track.crossings)
                write((source.label, *row, clock(source, row[0])) for row in rows)


def _write_counts(totals: Counts, found: Findings, folder: ReportFolder) -> None:
    for source, stretches in found.videos.items():
        for start, end in stretches:
            totals.watch(source, start, end)
    for arrival in found.arrivals or ():
        totals.add(
            arrival.source, arrival.start or 0, Counted(arrival.name, "arrival", arrival.zone)
        )
    for track, x in found.crossings():
        totals.add(track.source, x.time, Counted(x.name, "crossing", None, x.line, x.direction))
    with folder.table("counts.csv", counts.COLUMNS) as write:
        write(totals.rows())
