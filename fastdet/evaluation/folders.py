"""The usual folders of a dataset, and the files in them."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from fastdet.store.paths import DRAWING
from fastdet_kernels.errors import FastdetError

IMAGE_FOLDERS = ("JPEGImages", "images")

_VALIDATION = ("val", "valid", "validation")
_SPLIT_FOLDER = re.compile(r"(train|val|valid|validation|test)(\d{4})?")


def split_spellings(split: str | None) -> tuple[str, ...]:
    """The names that a split may go by. None stands for the validation split."""
    if split is None:
        return _VALIDATION
    return (split, *_VALIDATION) if split.lower() in _VALIDATION else (split,)


def split_folder(parent: Path, split: str | None) -> Path | None:
    """A split's folder, such as `val` or `val2017`. None if `parent` is not divided into splits."""
    folders = {x.name.lower(): x for x in sorted(parent.iterdir()) if x.is_dir()}
    for name in map(str.lower, split_spellings(split)):
        dated = [x for key, x in folders.items() if re.fullmatch(rf"{re.escape(name)}\d{{4}}", key)]
        if name in folders or len(dated) == 1:
            return folders.get(name) or dated[0]
    # Scoring the training images along with the others would flatter the model.
    if others := [x.name for key, x in folders.items() if _SPLIT_FOLDER.fullmatch(key)]:
        raise FastdetError(
            f"{parent}: there is no split named {split or 'val'}. Choose one with --split: "
            + ", ".join(others)
        )
    return None


def first_child(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of these files or folders that `folder` has, in any letter case."""
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    for name in names:
        if alike := [child for child in children if child.name.lower() == name.lower()]:
            return folder / name if folder / name in alike else alike[0]
    return None


def scan(folder: Path, suffixes: Collection[str], recursive: bool = True) -> list[Path]:
    """The files with these suffixes, in order.

    Hidden files, such as macOS's `._a.jpg`, and the drawings of `fastdet detect` are left out.
    """

    def fail(error: OSError) -> None:
        raise error

    found, visited = [], set()
    for parent, children, files in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(x for x in children if recursive and not x.startswith("."))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        found += [
            x for x in paths if x.suffix.lower() in suffixes and not DRAWING.fullmatch(x.name)
        ]
    return found
