"""Which saved detections count: by score, by class and by place."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np

from fastdet.models.class_choice import chosen_classes, own_spelling
from fastdet.report.objects import one_box_each
from fastdet.report.rates import ASK_FOR_RATE, checking_rate
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedResults, SavedSource
from fastdet_kernels.errors import FastdetError

Points = tuple[tuple[float, float], ...]
"""Each x and y, in pixels. If none is above 1, they are fractions of the width and the height."""


@lru_cache(maxsize=256)
def in_pixels(points: Points, width: int, height: int) -> np.ndarray:
    array = np.array(points, np.float32)
    return array * np.array([width, height], np.float32) if array.max() <= 1 else array


class Selection:
    """The detections of saved results that pass every test. A box is where its centre is.

    Attributes:
        lacking_rate: The names of the videos met so far whose times are a guess.
    """

    def __init__(
        self,
        results: SavedResults,
        conf: float | None = None,
        classes: Sequence[int | str] | None = None,
        zones: Sequence[Points] = (),
        excluded_zones: Sequence[Points] = (),
        rate: float | None = None,
    ) -> None:
        """`rate` is the frames a second of the videos that state none."""
        if classes:
            classes = [own_spelling(x, results.names) if isinstance(x, str) else x for x in classes]
        self.results, self.zones, self.excluded_zones = results, zones, excluded_zones
        self.conf, self.classes, self._rate = conf, classes, rate
        self.lacking_rate: set[Path] = set()
        self._unmet, self._has_retimed = set(classes or ()), False
        self._numbered_names: set[str] = set()
        saved_conf = results.settings.get("conf", 0)
        if conf is not None and conf < saved_conf:
            raise FastdetError(
                f"--conf: only scores above {saved_conf:g} were saved. "
                f"Run `fastdet detect` with --conf {conf:g} and another --out"
            )
        for wanted in classes or ():
            self._check_was_saved(wanted)

    def sources(self) -> Iterator[SavedSource]:
        """The sources, with every record, and in each record only the selected detections."""
        return self._sources(as_objects=False)

    def objects(self) -> Iterator[SavedSource]:
        """As `sources`, but an object has one box, and is selected by that box's class."""
        return self._sources(as_objects=True)

    def objects_to_track(self) -> Iterator[SavedSource]:
        """As `objects`, but of any score and class, and with every video's rate checked."""
        return self._sources(as_objects=True, for_tracks=True)

    def has_class(self, name: str) -> bool:
        """Whether a class that has been met is selected, by its name or by its number."""
        return not self.classes or name in self.classes or name in self._numbered_names

    def _sources(self, as_objects: bool, for_tracks: bool = False) -> Iterator[SavedSource]:
        keep = partial(self._keep, as_objects, for_tracks)
        has_tests = any((as_objects, self.conf, self.classes, self.zones, self.excluded_zones))
        for saved in self.results.sources():
            source, lacks_rate = checking_rate(self.results, saved, self._rate, for_tracks)
            self._has_retimed |= bool(source.given_rate)
            if lacks_rate:
                self.lacking_rate.add(source.name)
                self.results.problems.setdefault(source.name, ASK_FOR_RATE)
            yield replace(source, records=map(keep, source.records)) if has_tests else source
        if self._rate and not self._has_retimed:
            warnings.warn("--rate: no video lacks a rate, so no time is changed", stacklevel=1)
            self._rate = None
        if not self.results.knows_all_names:  # Only now can a misspelling be suspected.
            for wanted in sorted(self._unmet, key=str):
                warnings.warn(f"--classes: no saved detection is of class {wanted!r}", stacklevel=1)
        self._unmet.clear()

    def _keep(self, as_objects: bool, for_tracks: bool, record: Record) -> Record:
        found, conf, classes = record["detections"], self.conf, self.classes
        if self._unmet:
            self._unmet -= {*(x["name"] for x in found), *(x["class_id"] for x in found)}
        if conf and not for_tracks:
            found = [x for x in found if x["score"] > conf]
        if as_objects:
            found = one_box_each(found)
        if classes and for_tracks:
            self._numbered_names.update(x["name"] for x in found if x["class_id"] in classes)
        elif classes:
            found = [x for x in found if x["name"] in classes or x["class_id"] in classes]
        if self.zones:
            found = [x for x in found if _is_in(self.zones, x["box"], record)]
        if self.excluded_zones:
            found = [x for x in found if not _is_in(self.excluded_zones, x["box"], record)]
        record["detections"] = found
        return record

    def _check_was_saved(self, wanted: int | str) -> None:
        names, saved_ids = self.results.names, self.results.settings.get("classes")
        ids = {number for number, name in enumerate(names) if wanted in (number, name)}
        if self.results.knows_all_names and not ids:
            chosen_classes(wanted, names)  # This raises, with a guess at what was meant.
        if ids and saved_ids is not None and ids.isdisjoint(saved_ids):
            raise FastdetError(
                f"--classes: the job left out {wanted!r}. Run `fastdet detect` for that class, "
                "with another --out"
            )


def _is_in(zones: Sequence[Points], box: list[float], record: Record) -> bool:
    centre = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    for zone in zones:
        polygon = in_pixels(zone, record["width"], record["height"])
        if cv2.pointPolygonTest(polygon, centre, measureDist=False) >= 0:
            return True
    return False
