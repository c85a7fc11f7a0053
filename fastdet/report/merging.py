"""`--merge`: several of a model's classes as one, such as cars and trucks as vehicles."""

from collections.abc import Mapping, Sequence

from fastdet.plain_data import Detection
from fastdet.report.objects import one_box_each
from fastdet.store.records import Record
from fastdet_kernels.errors import FastdetError

MergedClass = tuple[int, str]
"""An id and a name."""


def merged_classes(names: Sequence[str], members: Mapping[str, set[int]]) -> dict[str, MergedClass]:
    """What each member's name becomes, given the ids that each new name stands for.

    A merged class takes the id of the model's class of that name, or else its first member's.
    """
    merged: dict[str, MergedClass] = {}
    for name, ids in members.items():
        namesakes = [number for number, x in enumerate(names) if x == name]
        for member in sorted({names[x] for x in (*ids, *namesakes)}):
            if member in merged:
                raise FastdetError(f"--merge: {member!r} is in two merged classes")
            merged[member] = min(namesakes or ids), name
    return merged


def merge_in(record: Record, merged: Mapping[str, MergedClass]) -> Record:
    """Rename a record's detections. A pickup that is found as a car and a truck is one vehicle."""
    groups: dict[MergedClass, list[Detection]] = {}
    for found in record["detections"]:
        if found["name"] in merged:
            groups.setdefault(merged[found["name"]], []).append(found)
    for (class_id, name), group in groups.items():
        if len(kept := one_box_each(group)) < len(group):
            repeats = set(map(id, group)) - set(map(id, kept))
            record["detections"] = [x for x in record["detections"] if id(x) not in repeats]
        for found in kept:
            found["class_id"], found["name"] = class_id, name
    return record
