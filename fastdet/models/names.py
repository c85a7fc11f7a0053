"""Class names."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from fastdet import catalogue
from fastdet.files import StrPath, check_not_stand_in, read_lines
from fastdet.models import data_files
from fastdet_kernels.errors import FastdetError

Names = StrPath | Sequence[str] | Mapping[int, str] | None

UNUSED = "N/A"
COCO_IDS = 91  # They run from 1 to 90, with gaps.
UNCOUNTED = 1000  # So many numbers name the classes of a model that does not show how many it has.


def class_names(
    names: Names, count: int | None, model: StrPath, background: bool = False
) -> tuple[str, ...]:
    """The `count` names from a file, a built-in list or a sequence; or else the class numbers.

    The file has a name on each line, or is a Darknet .data file or an Ultralytics data.yaml.
    With `background`, the list may begin with a name for that too. Without a `count`, the model
    does not say how many classes it has, and any number of names will do.
    """
    if names is None:
        return tuple(map(str, range(count or 0)))
    if names == "coco" and count == COCO_IDS:
        return UNUSED, *coco_names(with_gaps=True)
    if isinstance(names, str | PathLike):
        path = catalogue.FOLDER / f"{names}.names" if names in catalogue.NAME_LISTS else Path(names)
        if path.suffix.lower() == ".data":
            path = data_files.darknet_names_file(path)
        origin, listed = str(path), read_names(path, count or 0)
    elif (stored := stored_names(names)) is not None:
        origin, listed = "names", stored
    else:
        raise FastdetError(f"names: expected a path or a list, got {type(names).__name__}")
    count = max(1, len(listed)) if count is None else count
    if background and len(listed) == count + 1 and listed[0].strip("_").lower() == "background":
        del listed[0]
    if len(listed) != count:
        raise FastdetError(
            f"{origin}: expected {count} names, one for each class of {model}, got {len(listed)}"
        )
    return tuple(listed)


def names_hint(names: Sequence[str]) -> str | None:
    """What to tell a user whose model has no names, and may have COCO's classes."""
    if len(names) in (80, COCO_IDS, UNCOUNTED) and all(x == str(i) for i, x in enumerate(names)):
        return "the classes have no names, so if they are COCO's, add --names coco"
    return None


def stored_names(stored: object) -> list[str] | None:
    """The names in a list, or in a dict by number as Ultralytics has them. Else None."""
    if isinstance(stored, Mapping) and set(stored) == set(range(len(stored))):
        stored = [stored[class_id] for class_id in range(len(stored))]
    is_list = isinstance(stored, Sequence) and not isinstance(stored, str | bytes)
    return list(map(str, stored)) if is_list else None  # type: ignore[call-overload]


def coco_names(with_gaps: bool) -> list[str]:
    """In COCO's own spelling. `with_gaps` keeps a place for each id that COCO does not use."""
    listed = read_names(catalogue.FOLDER / "coco.names", 80)
    names = [catalogue.COCO_SPELLINGS.get(name, name) for name in listed]
    for unused in catalogue.UNUSED_COCO_IDS if with_gaps else ():
        names.insert(unused - 1, UNUSED)
    return names


def read_names(path: Path, count: int) -> list[str]:
    """The names in a file, however many. The model has `count` classes."""
    if path.suffix.lower() in data_files.YAML_SUFFIXES:
        return data_files.ultralytics_names(path, data_files.read_ultralytics_settings(path))
    check_not_stand_in(path)
    lines = read_lines(path, max_mib=16)
    named = [line for line in lines if line]
    # Darknet counts a blank line as a class. The model's count says whether this file does.
    if len(named) < count <= len(lines) and lines[count - 1] and not any(lines[count:]):
        return [line or str(class_id) for class_id, line in enumerate(lines[:count])]
    return named
