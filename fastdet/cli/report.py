"""`fastdet report` and `fastdet convert`, which work on saved results."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from fastdet.cli import flags
from fastdet.options import Format
from fastdet.wording import counted

if TYPE_CHECKING:
    from fastdet.cli.console import Reporter
    from fastdet.report.findings import Findings
    from fastdet.report.selection import Points, Selection, Zone

_MOST_NAMED = 20
_VALIDATION = 0.2
_LEAST_RATE, _MOST_RATE = 0.0001, 1000
_SECONDS_IN = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_POINTS = "x,y x,y ..., in pixels or as fractions of the picture"

Results = Annotated[Path, Argument(help="The --out folder of `fastdet detect`, or a .jsonl file.")]
Conf = Annotated[
    str | None, Option(help="Keep scores above this. For each class its own: person=0.5,0.25.")
]
Zones = Annotated[
    list[str] | None,
    Option(
        metavar="POINTS",
        help=f"Keep boxes whose centre is in this polygon: {_POINTS}. NAME= before them names it.",
    ),
]
Merges = Annotated[
    list[str] | None,
    Option(metavar="NAME=CLASSES", help="Take classes as one, as in vehicle=car,truck,bus."),
]
ExcludedZones = Annotated[
    list[str] | None, Option(metavar="POINTS", help="Drop boxes whose centre is in this polygon.")
]
Sources = Annotated[
    Path | None,
    Option(exists=True, file_okay=False, help="The folder to which the sources have moved."),
]
Rate = Annotated[
    float | None,
    Option(help="The frames a second of videos that state none, such as MJPEG captures."),
]


def report(
    results: Results,
    arrivals: Annotated[
        bool, Option("--arrivals", help="List each object that comes, or that enters a zone.")
    ] = False,
    every: Annotated[
        str | None,
        Option(metavar="PERIOD", help="Total arrivals and crossings for each 15m, 1h, 1d or such."),
    ] = None,
    clock: Annotated[
        str | None,
        Option(metavar="FORMAT", help="How names tell the time, such as %d-%m-%Y_%H.%M.%S."),
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Print cameras' arrivals as JSON as they come, until Ctrl-C.")
    ] = False,
    conf: Conf = None,
    classes: flags.Classes = None,
    merge: Merges = None,
    zone: Zones = None,
    exclude_zone: ExcludedZones = None,
    gap: Annotated[
        float, Option(min=0, help="An event goes on over an absence of up to so many seconds.")
    ] = 1.0,
    line: Annotated[
        list[str] | None,
        Option(metavar="POINTS", help="Count what crosses this line, by direction: x,y x,y."),
    ] = None,
    tracks: Annotated[bool, Option("--tracks", help="Follow each object, for tracks.csv.")] = False,
    thumbnails: Annotated[bool, Option(help="Show each event's best frame on the page.")] = True,
    clips: Annotated[bool, Option("--clips", help="Cut a video of each event.")] = False,
    crops: Annotated[bool, Option("--crops", help="Cut out each detection.")] = False,
    rate: Rate = None,
    sources: Sources = None,
    out: Annotated[Path | None, Option(help="By default, `report` in the results' folder.")] = None,
) -> None:
    """Turn saved results into tables and a page to look at. No model is loaded."""
    lines, seconds = (
        [_line(text) for text in line or ()],
        _seconds(every) if every is not None else None,
    )
    if follow and (every or lines or tracks or clips or crops):
        raise BadParameter(
            "it only prints arrivals. Run a report of its own for counts, tracks, clips or crops",
            param_hint="--follow",
        )

    from fastdet.cli.console import Reporter, print_result

    with Reporter() as reporter:
        from fastdet.report.announcing import announce_arrivals
        from fastdet.report.build import ReportOptions, build_report

        if follow:
            _wait_for_a_camera(reporter, results)
        selection = _select(
            reporter, results, sources, conf, classes, merge, zone, exclude_zone, rate
        )
        out = out or selection.results.folder / "report"
        if follow:
            reporter.say(f"Following the cameras in {results}. Ctrl-C stops")
            announce_arrivals(selection, out, print_result)
        options = ReportOptions(
            gap=gap, lines=lines, tracks=tracks, arrivals=arrivals or bool(seconds and not lines),
            every=seconds, clock=clock, thumbnails=thumbnails, clips=clips, crops=crops,
        )  # fmt: skip
        found = build_report(selection, out, options, reporter)
        _warn_of_problems(reporter, selection)
        for sentence in _summary(found):
            reporter.say(sentence)
        print_result(f"{out / 'index.html'}\n")


def convert(
    results: Results,
    out: Annotated[Path, Option(help="A new or empty folder.")],
    format: Annotated[
        Format | None, Option(help="By default JSON Lines, or with --draw none.")
    ] = None,
    dataset: Annotated[
        bool, Option("--dataset", help="With coco or yolo, write the pictures too, for labelling.")
    ] = False,
    val: Annotated[
        float | None,
        Option(min=0, max=0.5, help="A dataset's share for validation. By default 0.2."),
    ] = None,
    draw: Annotated[bool, Option("--draw", help="Save annotated copies.")] = False,
    labels: flags.Labels = True,
    conf: Conf = None,
    classes: flags.Classes = None,
    merge: Merges = None,
    zone: Zones = None,
    exclude_zone: ExcludedZones = None,
    fps: Annotated[float | None, Option(help="Keep only so many frames a second.")] = None,
    rate: Rate = None,
    sources: Sources = None,
) -> None:
    """Export or draw saved results, at a higher threshold or for fewer classes."""
    if format == "table":
        raise BadParameter("a table is only printed, not saved", param_hint="--format")
    if dataset and format not in ("coco", "yolo"):
        raise BadParameter("it needs --format coco or --format yolo", param_hint="--dataset")
    if val is not None and (math.isnan(val) or not dataset):
        raise BadParameter("expected a number, together with --dataset", param_hint="--val")

    from fastdet.cli.console import Reporter

    with Reporter() as reporter:
        from fastdet.report.convert import Converter, check_has_pictures
        from fastdet.report.destination import writing_alone
        from fastdet.store.formats import check_installed

        check_installed(format or "jsonl")
        selection = _select(
            reporter, results, sources, conf, classes, merge, zone, exclude_zone, rate
        )
        if dataset or (draw and not format):
            check_has_pictures(selection.results, "--dataset" if dataset else "--draw")
        with writing_alone(out):
            converter = Converter(selection, out, fps, reporter.update)
            with reporter.progress():
                if format and dataset:
                    sizes = converter.export_dataset(format, _VALIDATION if val is None else val)
                    reporter.say(f"Pictures: {sizes['train']:,} in train, {sizes['val']:,} in val")
                elif format or not draw:
                    converter.export(format or "jsonl")
                if draw:
                    converter.draw(labels)
        _warn_of_problems(reporter, selection)
        failed = len(set(reporter.failed))
        but = f", apart from the {counted(failed, 'source')} named above" if failed else ""
        reporter.say(f"Saved in {out}{but}")


def _select(
    reporter: "Reporter",
    path: Path,
    moved_to: Path | None,
    conf: str | None,
    classes: list[str] | None,
    merges: list[str] | None,
    zones: list[str] | None,
    excluded_zones: list[str] | None,
    rate: float | None,
) -> "Selection":
    from fastdet.report.selection import Selection
    from fastdet.store.saved_results import SavedResults

    inside = [_zone(text, number) for number, text in enumerate(zones or (), 1)]
    if len({zone.name for zone in inside}) < len(inside):
        raise BadParameter("expected a name of its own for each zone", param_hint="--zone")
    outside = [_polygon(text, "--exclude-zone") for text in excluded_zones or ()]
    thresholds = None if conf is None else flags.parse_conf(conf)
    if rate is not None and not _LEAST_RATE <= rate <= _MOST_RATE:
        expected = f"expected a number from {_LEAST_RATE:g} to {_MOST_RATE:g}, got {rate:g}"
        raise BadParameter(expected, param_hint="--rate")
    results = SavedResults(path, reporter.fail, moved_to)
    if merges or isinstance(thresholds, dict) or re.search(r"[,\d]", "".join(classes or ())):
        results.learn_all_names()  # Only they tell whether this is one name, a list or a number.
    merged: dict[str, list[int | str]] = {}
    for text in merges or ():
        name, _, members = (x.strip() for x in text.partition("="))
        if not name or not members:
            raise BadParameter(f"expected NAME=CLASS,CLASS, got {text!r}", param_hint="--merge")
        merged.setdefault(name, []).extend(flags.parse_classes([members], results.names) or ())
    names = *results.names, *merged
    chosen = flags.parse_classes(classes, names)
    least = None if thresholds is None else flags.numbered(thresholds, names)
    return Selection(results, least, chosen, inside, outside, rate, merged)


def _wait_for_a_camera(reporter: "Reporter", path: Path) -> None:
    """A job that is started at the same moment has first to load its model."""
    from fastdet.report.announcing import SECONDS_BETWEEN_LOOKS
    from fastdet.store.saved_results import feed_folders_in

    if path.is_file():
        raise BadParameter("it needs the --out folder of a camera's job", param_hint="--follow")
    if not feed_folders_in(path):
        reporter.say(f"Waiting for a camera's job to save in {path}")
    while not feed_folders_in(path):
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _summary(found: "Findings") -> Iterator[str]:
    from fastdet.report.clocks import KINDS

    places = [counted(len(found.videos), "video")] if found.videos else []
    if found.photos:
        others = found.photos_of_other_things
        rest = f", {len(others):,} of other things" * bool(others)
        places.append(f"{counted(found.photos, 'photo')} ({len(found.empty_photos):,} empty{rest})")
    events = counted(found.event_totals.total(), "event")
    parts = [] if found.arrivals is None else [counted(len(found.arrivals), "arrival")]
    parts.append(f"{events} in {' and '.join(places) or 'no source'}")
    if found.tracks is not None:
        parts.append(counted(len(found.tracks), "track"))
    crossings = Counter((x.line, x.name, x.direction) for _, x in found.crossings())
    if found.lines:
        parts.append(counted(crossings.total(), "crossing"))
    yield "; ".join(parts)
    for (number, name, direction), count in sorted(crossings.items()):
        yield f"Line {number}: {count:,} {name} {direction}"
    if found.arrivals is not None and not found.videos:
        yield "warning: arrivals are found in videos and cameras, and these results have none"
    for kind, count in found.clock_kinds.items():
        if kind:
            yield f"Clock of {counted(count, 'source')}: {KINDS[kind]}"
        elif found.counts or found.arrivals or len(found.clock_kinds) > 1:
            yield f"No clock for {counted(count, 'source')}. If names tell the time, see --clock"
    if found.linked:
        lacking = " and ".join(counted(count, kind) for kind, count in found.linked.items())
        yield f"index.html alone lacks {lacking}. To share the report, send its whole folder"


def _warn_of_problems(reporter: "Reporter", selection: "Selection") -> None:
    results = selection.results
    messages = (f"{name}: {problem}" for name, problem in results.problems.items())
    unsaid = [message for message in messages if message not in results.failures]
    for message in unsaid[:_MOST_NAMED]:
        reporter.say(f"warning: {message}")
    if rest := len(unsaid[_MOST_NAMED:]):
        reporter.say(f"warning: {rest:,} more sources have problems")


def _points(text: str, flag: str) -> "Points":
    try:
        numbers = [float(word) for word in re.findall(r"[^\s,;()\[\]]+", text)]
        points = tuple(zip(numbers[::2], numbers[1::2], strict=True))
    except ValueError:
        numbers = []
    if not numbers or not all(abs(number) < 2**24 for number in numbers):
        raise BadParameter(f"expected {_POINTS}, got {text!r}", param_hint=flag)
    return points


def _line(text: str) -> "Points":
    ends = _points(text, "--line")
    if len(ends) != 2 or math.dist(*ends) < 1e-3:
        raise BadParameter(f"expected two different points, got {text!r}", param_hint="--line")
    return ends


def _zone(text: str, number: int) -> "Zone":
    from fastdet.report.selection import Zone

    name, _, points = text.rpartition("=")
    return Zone(name.strip() or str(number), _polygon(points, "--zone"))


def _seconds(period: str) -> int:
    match = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?([a-z]+)", period.strip())
    seconds = float(match[1]) * _SECONDS_IN.get(match[2], 0) if match else 0.0
    if not seconds or not seconds.is_integer():
        raise BadParameter(
            f"expected a period such as 30s, 15m, 1h or 1d, got {period!r}", param_hint="--every"
        )
    return int(seconds)


def _polygon(text: str, flag: str) -> "Points":
    points = _points(text, flag)
    if len(points) == 2:  # The opposite corners of a rectangle.
        (x1, y1), (x2, y2) = points
        points = (x1, y1), (x2, y1), (x2, y2), (x1, y2)
    (x0, y0), pairs = points[0], pairwise(points)
    if not any((a[0] - x0) * (b[1] - y0) != (a[1] - y0) * (b[0] - x0) for a, b in pairs):
        raise BadParameter(f"expected corners around an area, got {text!r}", param_hint=flag)
    return points
