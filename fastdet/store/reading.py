"""`fastdet.read`, which gives saved results back as `Detections`."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fastdet.detections import Detections
from fastdet.files import StrPath
from fastdet.store.saved_results import SavedResults


@dataclass(frozen=True)
class SavedFrame:
    source: Path | str
    """The path that the job was given. A stream's address stays a string."""
    index: int
    """The frame's number in its video, or the page's in its image, from 0."""
    time: float | None
    """Seconds from the video's start, or None for an image."""
    detections: Detections
    still: bool = False
    """Nothing moved, so the detections were carried over from an earlier frame."""


def read(path: StrPath) -> Iterator[SavedFrame]:
    """Each saved frame of an output folder or a JSON Lines file, lazily, source by source.

    After the last frame, a warning names each source whose results are incomplete.
    """
    return _frames(SavedResults(Path(path)))


def _frames(results: SavedResults) -> Iterator[SavedFrame]:
    for source in results.sources():
        path = source.label if "://" in source.label else Path(source.label)
        for record in source.records:
            names, size = results.names, (record["height"], record["width"])
            found = Detections.from_json(record["detections"], names, size)
            yield SavedFrame(
                path, record["frame"], record["time"], found, bool(record.get("still"))
            )
    for name, problem in results.problems.items():
        warnings.warn(f"{name}: {problem}", stacklevel=2)
