"""Choosing a dataset's validation pictures, so that few of them resemble a training picture."""

import math
import re
from collections.abc import Iterable, Iterator

from fastdet.report.clocks import Clocks
from fastdet.store.ledger import digest_of
from fastdet.store.saved_results import SavedSource

PictureKey = tuple[str, int]
"""A source's label and a frame's number."""

_SECONDS_IN_A_BURST = 60
_STRETCHES = 5


def validation_pictures(
    sources: Iterable[SavedSource], clocks: Clocks, share: float
) -> set[PictureKey]:
    """About `share` of the pictures, in whole groups. At most one group is cut, and only once."""
    groups = sorted(_groups(sources, clocks), key=lambda x: digest_of(x[0]))
    total = sum(map(len, groups))
    wanted = min(max(round(total * share), share > 0), total - 1)
    chosen, rest = set[PictureKey](), []
    for group in groups:
        if len(chosen) < wanted and len(chosen) + len(group) <= min(1.25 * wanted, total - 1):
            chosen.update(group)
        else:
            rest.append(group)
    if len(chosen) < wanted / 2:
        smallest = min(rest, key=len)
        is_small = len(chosen) + len(smallest) <= total / 2
        chosen.update(smallest if is_small else smallest[len(chosen) - wanted :])
    return chosen


def _groups(sources: Iterable[SavedSource], clocks: Clocks) -> Iterator[list[PictureKey]]:
    """Pictures that resemble each other: a video, a burst of photos, or a stretch of a series.

    Photos without a clock are a series if their names differ only in numbers.
    """
    timed: dict[str, list[tuple[float, list[PictureKey]]]] = {}
    series: dict[str, list[tuple[list[int], list[PictureKey]]]] = {}
    for source in sources:
        if not (pictures := [(source.label, x["frame"]) for x in source.records]):
            continue
        if source.is_video:
            yield pictures
        elif clock := clocks.of(source):
            timed.setdefault(str(source.name.parent), []).append((clock.origin, pictures))
        else:
            numbers = list(map(int, re.findall(r"\d+", source.name.name)))
            kind = source.name.with_name(re.sub(r"\d+", "0", source.name.name))
            series.setdefault(str(kind), []).append((numbers, pictures))
    for photos in timed.values():
        bursts, last = list[list[PictureKey]](), -math.inf
        for taken, pictures in sorted(photos):
            bursts += [[]] * (taken - last > _SECONDS_IN_A_BURST)
            bursts[-1] += pictures
            last = taken
        yield from bursts
    for members in map(sorted, series.values()):
        length = math.ceil(len(members) / _STRETCHES)
        for start in range(0, len(members), length):
            yield [x for _, pictures in members[start : start + length] for x in pictures]
