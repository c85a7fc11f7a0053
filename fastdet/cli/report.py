"""`fastdet report` and `fastdet convert`, which work on saved results."""

import math
import re
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from fastdet.cli import flags
from fastdet.options import Format
from fastdet.wording import counted

if TYPE_CHECKING:
    from fastdet.cli.console import Reporter
    from fastdet.report.page import Page
    from fastdet.report.selection import Points, Selection

_MOST_NAMED = 20
_LEAST_RATE, _MOST_RATE = 0.0001, 1000
_POINTS = "x,y x,y ..., in pixels or as fractions of the picture"

Results = Annotated[Path, Argument(help="The --out folder of `fastdet detect`, or a .jsonl file.")]
Conf = Annotated[float | None, Option(min=0, max=1, help="Keep scores above this.")]
Zones = Annotated[
    list[str] | None,
    Option(metavar="POINTS", help=f"Keep boxes whose centre is in this polygon: {_POINTS}."),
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
    conf: Conf = None,
    classes: flags.Classes = None,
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
    """Turn saved results into events.csv and a page to look at. No model is loaded."""
    lines = [_line(text) for text in line or ()]

    from fastdet.cli.console import Reporter, print_result

    with Reporter() as reporter:
        from fastdet.report.build import ReportOptions, build_report

        selection = _select(reporter, results, sources, conf, classes, zone, exclude_zone, rate)
        options = ReportOptions(
            gap=gap, lines=lines, tracks=tracks, thumbnails=thumbnails, clips=clips, crops=crops
        )
        out = out or selection.results.folder / "report"
        page = build_report(selection, out, options, reporter)
        _warn_of_problems(reporter, selection)
        reporter.say(_summary(page, bool(lines)))
        for (number, name, direction), count in sorted(page.crossings.items()):
            reporter.say(f"Line {number}: {count:,} {name} {direction}")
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
    draw: Annotated[bool, Option("--draw", help="Save annotated copies.")] = False,
    labels: flags.Labels = True,
    conf: Conf = None,
    classes: flags.Classes = None,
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

    from fastdet.cli.console import Reporter

    with Reporter() as reporter:
        from fastdet.report.convert import Converter, check_has_pictures
        from fastdet.report.destination import writing_alone
        from fastdet.store.formats import check_installed

        check_installed(format or "jsonl")
        selection = _select(reporter, results, sources, conf, classes, zone, exclude_zone, rate)
        if dataset or (draw and not format):
            check_has_pictures(selection.results, "--dataset" if dataset else "--draw")
        with writing_alone(out):
            converter = Converter(selection, out, fps, reporter.update)
            with reporter.progress():
                if format or not draw:
                    (converter.export_dataset if dataset else converter.export)(format or "jsonl")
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
    conf: float | None,
    classes: list[str] | None,
    zones: list[str] | None,
    excluded_zones: list[str] | None,
    rate: float | None,
) -> "Selection":
    from fastdet.report.selection import Selection
    from fastdet.store.saved_results import SavedResults

    inside = [_polygon(text, "--zone") for text in zones or ()]
    outside = [_polygon(text, "--exclude-zone") for text in excluded_zones or ()]
    if conf is not None and math.isnan(conf):
        raise BadParameter("expected a number from 0 to 1", param_hint="--conf")
    if rate is not None and not _LEAST_RATE <= rate <= _MOST_RATE:
        expected = f"expected a number from {_LEAST_RATE:g} to {_MOST_RATE:g}, got {rate:g}"
        raise BadParameter(expected, param_hint="--rate")
    results = SavedResults(path, reporter.fail, moved_to)
    if classes and not results.knows_all_names and re.search(r"[,\d]", "".join(classes)):
        results.learn_all_names()  # Only they tell whether this is one name, a list or a number.
    chosen = flags.parse_classes(classes, results.names)
    return Selection(results, conf, chosen, inside, outside, rate)


def _summary(page: "Page", has_lines: bool) -> str:
    places = [counted(len(page.videos), "video")] if page.videos else []
    if page.photos:
        places.append(f"{counted(page.photos, 'photo')} ({page.empty_photos:,} empty)")
    parts = [f"{counted(page.event_count, 'event')} in {' and '.join(places) or 'no source'}"]
    if page.tracks is not None:
        parts.append(counted(page.tracks.total(), "track"))
    if has_lines:
        parts.append(counted(page.crossings.total(), "crossing"))
    return "; ".join(parts)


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


def _polygon(text: str, flag: str) -> "Points":
    points = _points(text, flag)
    if len(points) == 2:  # The opposite corners of a rectangle.
        (x1, y1), (x2, y2) = points
        points = (x1, y1), (x2, y1), (x2, y2), (x1, y2)
    (x0, y0), pairs = points[0], pairwise(points)
    if not any((a[0] - x0) * (b[1] - y0) != (a[1] - y0) * (b[0] - x0) for a, b in pairs):
        raise BadParameter(f"expected corners around an area, got {text!r}", param_hint=flag)
    return points
