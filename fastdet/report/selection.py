"""Which saved detections count: by score, by class and by place."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from fastdet.models.class_choice import chosen_classes, own_spelling
from fastdet.report.merging import MergedClass, merge_in, merged_classes
from fastdet.report.objects import one_box_each
from fastdet.report.rates import ASK_FOR_RATE, checking_rate
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedResults, SavedSource
from fastdet_kernels.errors import FastdetError

Points = tuple[tuple[float, float], ...]
"""Each x and y, in pixels. If none is above 1, they are fractions of the width and the height."""
ClassList = Sequence[int | str]


class Zone(NamedTuple):
    name: str
    """What the user called it, or else its number from 1."""
    points: Points


@lru_cache(maxsize=256)
def in_pixels(points: Points, width: int, height: int) -> np.ndarray:
    array = np.array(points, np.float32)
    return array * np.array([width, height], np.float32) if array.max() <= 1 else array


def depth_in(polygon: Points, box: list[float], record: Record) -> float:
    """How many pixels the box's centre lies inside a polygon. Outside, it is negative."""
    centre = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return cv2.pointPolygonTest(in_pixels(polygon, record["width"], record["height"]), centre, True)


class Selection:
    """The detections of saved results that pass every test. A box is where its centre is.

    Attributes:
        conf: The score to pass, for the classes that have none in `class_conf`.
        lacking_rate: The names of the videos met so far whose times are a guess.
        with_other_things: The label and page of each photo met so far that is not empty, but has
            nothing of the chosen classes in the chosen zones.
    """

    def __init__(
        self,
        results: SavedResults,
        conf: float | Mapping[int | str, float] | None = None,
        classes: ClassList | None = None,
        zones: Sequence[Zone] = (),
        excluded_zones: Sequence[Points] = (),
        rate: float | None = None,
        merges: Mapping[str, ClassList] | None = None,
    ) -> None:
        """`rate` is the frames a second of the videos that state none.

        `merges` has the members of each merged class, which `results.names` must know by now.
        `classes` chooses after they are merged.
        """
        self.results, self.zones, self.excluded_zones = results, zones, excluded_zones
        self._rate, self._merges = rate, merges or {}
        self.lacking_rate: set[Path] = set()
        self.with_other_things: set[tuple[str, int]] = set()
        self._merged = self._merge_classes()
        self.classes = classes and [self._checked_choice(x, "--classes") for x in classes]
        thresholds = dict(conf) if isinstance(conf, Mapping) else {"*": conf}
        self.conf, self.class_conf = thresholds.pop("*", None), dict[str, float]()
        for wanted, value in thresholds.items():
            own = self._checked_choice(wanted, "--conf")
            is_known_number = isinstance(own, int) and own < len(self.names)
            self.class_conf[self.names[int(own)] if is_known_number else str(own)] = value or 0
        self._check_scores_were_saved()
        self._unmet, self._has_retimed = set(self.classes or ()), False

    @property
    def names(self) -> tuple[str, ...]:
        """Each class's name by its id, after merging."""
        new = dict(self._merged.values())
        return tuple(new.get(number, x) for number, x in enumerate(self.results.names))

    def class_ids(self) -> list[int]:
        """The ids that selected detections can have, in the order in which they were chosen."""
        saved = self.results.settings.get("classes") if self.results.knows_all_names else None
        before, names = self.results.names, self.names
        ids = [self._merged.get(before[x], (x,))[0] for x in saved or range(len(names))]
        if self.classes:
            ids = [x for wanted in self.classes for x in ids if wanted in (x, names[x])]
        return list(dict.fromkeys(ids))

    def sources(self) -> Iterator[SavedSource]:
        """The sources, with every record, and in each record only the selected detections."""
        return map(self.narrowed, self.unselected())

    def objects(self) -> Iterator[SavedSource]:
        """As `sources`, but an object has one box, and is selected by that box's class."""
        return (self.narrowed(x, as_objects=True) for x in self.unselected())

    def objects_to_track(self) -> Iterator[SavedSource]:
        """As `objects`, but of any score and class, and with every video's rate checked."""
        for source in self.unselected(checks_every_rate=True):
            source.records = map(partial(self._keep, True, True), source.records)
            yield source

    def unselected(
        self, order: Callable[[Path], Any] | None = None, checks_every_rate: bool = False
    ) -> Iterator[SavedSource]:
        """The sources with all their detections, merged. `order` is a key for their names."""
        for saved in self.results.sources(order):
            source, lacks_rate = checking_rate(self.results, saved, self._rate, checks_every_rate)
            self._has_retimed |= bool(source.given_rate)
            if lacks_rate:
                self.lacking_rate.add(source.name)
                self.results.problems.setdefault(source.name, ASK_FOR_RATE)
            if self._merges:
                source.records = map(self.merged, source.records)
            yield source
        if self._rate and not self._has_retimed:
            warnings.warn("--rate: no video lacks a rate, so no time is changed", stacklevel=1)
            self._rate = None
        if not self.results.knows_all_names:  # Only now can a misspelling be suspected.
            for wanted in sorted(self._unmet, key=str):
                warnings.warn(f"--classes: no saved detection is of class {wanted!r}", stacklevel=1)
        self._unmet.clear()

    def narrowed(self, source: SavedSource, as_objects: bool = False) -> SavedSource:
        """Make one of the `unselected` sources give only the selected detections."""
        if as_objects or any(
            (self.conf, self.class_conf, self.classes, self.zones, self.excluded_zones)
        ):
            source.records = map(partial(self._keep, as_objects, False), source.records)
        return source

    def merged(self, record: Record) -> Record:
        return merge_in(record, self._merged)

    def passes(self, name: str, score: float) -> bool:
        """Whether a score is high enough for its class."""
        return score > (self.class_conf.get(name, self.conf) or -1)

    def has_class(self, name: str) -> bool:
        """Whether a class that has been met is selected, by its name or by its number."""
        names = self.results.names
        return not self.classes or any(
            x == name or (isinstance(x, int) and names[x : x + 1] == (name,)) for x in self.classes
        )

    def _keep(self, as_objects: bool, for_tracks: bool, record: Record) -> Record:
        found, conf, classes = record["detections"], self.conf, self.classes
        if self._unmet:
            self._unmet -= {*(x["name"] for x in found), *(x["class_id"] for x in found)}
        if self.class_conf and not for_tracks:
            found = [x for x in found if self.passes(x["name"], x["score"])]
        elif conf and not for_tracks:
            found = [x for x in found if x["score"] > conf]
        is_photo_of_something = bool(found) and record["time"] is None
        if as_objects:
            found = one_box_each(found)
        if classes and not for_tracks:
            found = [x for x in found if x["name"] in classes or x["class_id"] in classes]
        if zones := self.zones:
            found = [x for x in found if any(depth_in(y, x["box"], record) >= 0 for _, y in zones)]
        if excluded := self.excluded_zones:
            found = [x for x in found if all(depth_in(y, x["box"], record) < 0 for y in excluded)]
        if is_photo_of_something and not found:
            self.with_other_things.add((record["source"], record["frame"]))
        record["detections"] = found
        return record

    def _check_scores_were_saved(self) -> None:
        settings, names = self.results.settings, self.results.names
        lowest = settings.get("conf", 0)
        for asked in self.conf, *self.class_conf.values():
            if asked is not None and asked < lowest:
                raise FastdetError(
                    f"--conf: only scores above {lowest:g} were saved. "
                    f"Run `fastdet detect` with --conf {asked:g} and another --out"
                )
        for name, saved in zip(names, settings.get("class-conf", ()), strict=False):
            shown = self._merged[name][1] if name in self._merged else name
            asked = self.class_conf.get(shown, self.conf)
            if asked is not None and asked < saved and self.has_class(shown):
                message = f"--conf: for {name!r}, only scores above {saved:g} were saved"
                warnings.warn(message, stacklevel=1)

    def _merge_classes(self) -> dict[str, MergedClass]:
        members: dict[str, set[int]] = {name: set() for name in self._merges}
        for name, member in ((x, y) for x, group in self._merges.items() for y in group):
            if not (ids := self._saved_ids(member, "--merge")):
                warnings.warn(f"--merge: no saved detection is of class {member!r}", stacklevel=1)
            members[name] |= ids
        return merged_classes(self.results.names, members)

    def _checked_choice(self, wanted: int | str, flag: str) -> int | str:
        """A class as the records spell it. Raises if they cannot have that class."""
        if wanted in self._merges:
            return wanted
        for number in self._saved_ids(wanted, flag):
            if merged := self._merged.get(self.results.names[number]):
                raise FastdetError(f"{flag}: {wanted!r} is merged into {merged[1]!r}. Choose that")
        return own_spelling(wanted, self.names) if isinstance(wanted, str) else wanted

    def _saved_ids(self, wanted: int | str, flag: str) -> set[int]:
        """The ids of a class, if they are known. Raises if the model or the job lacks it."""
        names, saved_ids = self.results.names, self.results.settings.get("classes")
        own = own_spelling(wanted, names) if isinstance(wanted, str) else wanted
        ids = {number for number, name in enumerate(names) if own in (number, name)}
        if self.results.knows_all_names and not ids:
            chosen_classes(wanted, names)  # This raises, with a guess at what was meant.
        if ids and saved_ids is not None and ids.isdisjoint(saved_ids):
            raise FastdetError(
                f"{flag}: the job left out {own!r}. Run `fastdet detect` for that class, "
                "with another --out"
            )
        return ids
